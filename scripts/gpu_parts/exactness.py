"""Every kernel against the reference, and the tiny models against their recorded tokens."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_kernels import Backend, choose_backend
from scripts.gpu_parts.compiling import only_buckets
from specstream_jax import SamplingParams
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.core.options import Options
from specstream_jax.diagnostics import kernels
from specstream_jax.diagnostics.findings import Finding, Skip, within
from specstream_jax.diagnostics.machine import first_device

TINY = Path(__file__).resolve().parents[2] / "tests/data/tiny"
_OFFLOADED = {"residency": "offload", "chunk_tokens": 16, "tail_tokens": 16, "host_kv_bytes": "64MiB"}
_REMEDY = "Report this with the JSON result."


def available_backend(name: str) -> Backend:
    platform = first_device().platform
    try:
        return choose_backend(name, platform)
    except ValueError as reason:
        if name != "triton":  # the only one that needs another package
            raise
        raise Skip(str(reason)) from None


def check_kernels(backend: str) -> Iterator[Finding]:
    chosen, on_gpu = available_backend(backend), first_device().platform == "gpu"
    for dtype in kernels.TOLERANCE if on_gpu else ["bfloat16"]:
        yield kernels.check_decoding(chosen, dtype)
        yield kernels.check_grouped_matmul(chosen, dtype)
        if on_gpu:  # an interpreter is too slow for it
            yield kernels.check_prefill(chosen, dtype)


def check_tokens(model: str, **given: Any) -> Iterator[Finding]:
    """Offloaded, in float32. The mixture of experts is also split over two devices, where there are two."""
    on_gpu = first_device().platform == "gpu"
    given |= {"tensor_parallel": 2} if model == "qwen3_moe" and jax.local_device_count() > 1 else {}
    name = ", ".join([f"tiny {model}", *(f"{option}={value}" for option, value in given.items())])
    options = Options(model=str(TINY / model), dtype="float32", max_num_seqs=1, **_OFFLOADED, **given)
    expected = json.loads((TINY / model / "expected.json").read_text())
    params = SamplingParams(max_tokens=len(expected["greedy_ids"]), temperature=0, logprobs=0, ignore_eos=True)
    with only_buckets(32, 256) if on_gpu else only_buckets(32), contextlib.closing(LLMEngine(options)) as llm_engine:
        if on_gpu:
            llm_engine.engine.warm_up()
        (request,) = llm_engine.run([llm_engine.requests.make(expected["prompt_ids"], params)])
        stats, layout = llm_engine.engine.stats(), llm_engine.plan.target.layout
    if request.error:
        raise request.error
    result, whole_chunks = (
        request.result(),
        stats.host_kv_cached_bytes % (layout.chunk_bytes * layout.devices.count) == 0,
    )
    faults = {
        f"other tokens than the reference's: {result.token_ids}": result.token_ids != expected["greedy_ids"],
        "no history was streamed": not stats.streamed_bytes,
        "no chunk was packed": options.pack_history and whole_chunks,
        "nothing drafted from a 4-bit copy was accepted": options.drafter == "self"
        and not (stats.draft_copy_bytes and stats.accepted_tokens),
    }
    if found := [fault for fault, present in faults.items() if present]:
        yield Finding(name, "failed", "; ".join(found), _REMEDY)
    else:
        error = np.abs(np.subtract(result.logprobs, expected["greedy_logprobs"])).max()
        yield within(f"{name}: same tokens, and log-probabilities", error, 1e-3, _REMEDY)
