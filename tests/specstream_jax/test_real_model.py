"""A real model on a real long prompt, through the command line, against transformers' recorded tokens."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny

ROOT = tiny.TINY.parents[2]


@pytest.mark.slow
def test_smollm2_with_a_draft_and_offloading_gives_transformers_tokens(test_data, tmp_path):
    expected = json.loads((tiny.TINY.parent / "smollm2_360m_long.json").read_text())
    requests = map(json.loads, (test_data / "workloads" / "long.jsonl").read_text().splitlines())
    request = next(request for request in requests if request["id"] == expected["id"])
    (tmp_path / "in").write_text(json.dumps(request | {"max_tokens": len(expected["greedy_ids"])}))
    flags = {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "draft_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dtype": "float32",
        "residency": "offload",
        "tail_tokens": 256,
        "chunk_tokens": 256,
        "widths": 4,
        "input": tmp_path / "in",
        "output": tmp_path / "out",
    }
    command = [sys.executable, "-m", "launch", "generate", *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out").read_text())["token_ids"] == expected["greedy_ids"]
    assert "GiB streamed" in done.stderr
    assert "accept length 1.0" not in done.stderr


def in_a_process(script, *arguments, **environment):
    """With the compiler's usual optimisation, and one device. Gives the JSON that it prints, and its stderr."""
    environment = os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"} | environment
    environment.pop("XLA_CLIENT_MEM_FRACTION", None)  # an engine in this process has set it
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


GRANITE = """
import json, pathlib, sys
from specstream_jax import SamplingParams
from tests import tiny

model, chats = json.loads(sys.argv[1])
sizes = {"chunk_tokens": 64, "tail_tokens": 64, "max_context": 1024, "host_kv_bytes": "256MiB"}
with tiny.load(model, residency="offload", **sizes) as llm:
    results = llm.chat(chats, SamplingParams(max_tokens=24, temperature=0, logprobs=0))
    answers = [(result.prompt_tokens, result.token_ids, result.logprobs) for result in results]
    print(json.dumps([answers, llm.stats().streamed_bytes]))
"""


@pytest.mark.slow
def test_granite_with_offloading_gives_transformers_tokens():
    recorded = json.loads((tiny.TINY.parent / "granite_350m.json").read_text())
    licence = (ROOT / "LICENSE").read_text()
    texts = [licence[: each["licence_characters"]] + each["question"] for each in recorded["answers"]]
    chats = [[{"role": "user", "content": text}] for text in texts]
    (answers, streamed_bytes), _ = in_a_process(GRANITE, json.dumps([recorded["model"], chats]))
    for (prompt_tokens, tokens, logprobs), expected in zip(answers, recorded["answers"], strict=True):
        assert (prompt_tokens, tokens) == (expected["prompt_tokens"], expected["greedy_ids"])
        np.testing.assert_allclose(logprobs, expected["greedy_logprobs"], atol=1e-3)
    assert streamed_bytes > 0


MAIN_JOB = """
import json, pathlib
from specstream_jax import SamplingParams
from specstream_jax.executor.program_set import GPU
from tests import tiny

model = "HuggingFaceTB/SmolLM2-135M-Instruct"
text = pathlib.Path("LICENSE").read_text()[:5600]
messages = [{"role": "user", "content": text + "\\n\\nWhat does this licence allow?"}]
params = SamplingParams(max_tokens=17, temperature=0, ignore_eos=True)
common = {"max_context": 1400, "max_num_seqs": 1}
with tiny.load(model, host_kv_bytes=0, **common) as llm:
    [plain] = llm.chat(messages, params)
as_on_a_gpu = {"attention_backend": "pallas", "residency": "offload", "pack_history": True, "drafter": "self"}
sizes = {"chunk_tokens": 128, "tail_tokens": 128, "widths": 16, "device_kv_bytes": "200MiB", "host_kv_bytes": "1GiB"}
with tiny.load(model, GPU, **as_on_a_gpu, **sizes, **common) as llm:
    [result] = llm.chat(messages, params)
    layout = tiny.engine_of(llm).executor.shape.layout
    found = vars(llm.stats()) | {"packed_bytes": layout.offloaded_bytes, "raw_bytes": layout.chunk_bytes}
print(json.dumps(found | {"plain": plain.token_ids, "tokens": result.token_ids, "prompt": result.prompt_tokens}))
"""


@pytest.mark.slow
def test_the_main_job_through_a_gpus_programs_and_kernel_gives_plain_decodings_tokens():
    found, _ = in_a_process(MAIN_JOB)
    assert found["prompt"] >= 1000 and found["tokens"] == found["plain"]
    chunks = (found["prompt"] - 128) // 128
    assert found["host_kv_cached_bytes"] < chunks * found["raw_bytes"]  # they were packed
    assert found["streamed_bytes"] >= found["rounds"] * chunks * found["packed_bytes"]
    assert found["accept_length"] > 4  # far more than suffixes alone give


REPEATS = """
import json, pathlib
from specstream_jax import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = pathlib.Path("LICENSE").read_text()[3000:6000]
results = [llm.generate(prompt, SamplingParams(max_tokens=48, seed=1, logprobs=0))[0] for _ in range(2)]
print(json.dumps([(result.token_ids, result.logprobs) for result in results]))
"""


@pytest.mark.slow
def test_loading_streams_starts_jax_as_the_options_say():
    script = """
import os
from specstream_jax import LLM
LLM("tests/data/tiny/qwen3", speculative_streams="tests/data/streams_v1", gpu_memory_utilization=0.5)
print(os.environ["XLA_CLIENT_MEM_FRACTION"])
"""
    assert in_a_process(script, JAX_PLATFORMS="") == (0.5, "")


@pytest.mark.slow
def test_by_default_a_call_repeats_bit_for_bit_and_loading_prints_nothing():
    (first, again), said = in_a_process(REPEATS, JAX_PLATFORMS="")
    (restarted, _), _ = in_a_process(REPEATS, JAX_PLATFORMS="")
    assert first == again == restarted
    assert said == ""
