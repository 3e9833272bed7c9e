"""Asks a small model about a chapter of Python's manual, with the history offloaded to host memory."""

import logging
from pydoc_data.topics import topics

from specstream_jax import LLM, SamplingParams

logging.basicConfig(format="%(message)s")
logging.getLogger("specstream").setLevel(logging.INFO)
logging.getLogger("specstream.progress").addFilter(lambda record: record.progress.unit == "token")

question = "What is the while statement used for?"
messages = [{"role": "user", "content": f"{topics['compound'][:7000]}\n\nAnswer in one sentence. {question}"}]

with LLM(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    residency="offload",
    tail_tokens=256,
    chunk_tokens=256,
    widths=4,
) as llm:
    answer = "".join(delta.text for delta in llm.stream(messages, SamplingParams(max_tokens=64, temperature=0)))
    stats = llm.stats()

print(f"\n{question}\n{answer}\n")
print(f"{stats.prefill_tokens} prompt tokens; {stats.accept_length:.2f} tokens committed in each round;")
print(f"{stats.streamed_bytes / 2**20:.0f} MiB of history streamed from host memory in {stats.rounds} rounds.")
