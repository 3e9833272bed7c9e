"""Times the first token of two questions on one document of 3,000 tokens, with the history offloaded."""

from pydoc_data.topics import topics

from specstream_jax import LLM, SamplingParams

QUESTIONS = ("What does a break statement do?", "When does the else clause of a try statement run?")


def ask(llm: LLM, document: str, question: str) -> str:
    [result] = llm.chat([{"role": "user", "content": f"{document}\n\n{question}"}], SamplingParams(max_tokens=1))
    return f"{result.prompt_tokens} tokens, {result.cached_tokens} cached: {result.first_token_seconds:.2f} s"


with LLM(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    residency="offload",
    tail_tokens=256,
    chunk_tokens=256,
) as llm:
    llm.warm_up()
    for question in QUESTIONS:
        print(ask(llm, topics["compound"][:12000], question))
