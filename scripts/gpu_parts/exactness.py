"""Every kernel against the reference, and the tiny models against their recorded tokens."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offload import KVLayout
from pallas_kernels import Backend, choose_backend
from scripts.gpu_parts import program_sets
from specstream_jax import SamplingParams
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.core.options import Options
from specstream_jax.core.results import Stats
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
    chosen = available_backend(backend)
    on_gpu = first_device().platform == "gpu"
    for dtype in kernels.TOLERANCE if on_gpu else ["bfloat16"]:
        yield kernels.check_decoding(chosen, dtype)
        yield kernels.check_grouped_matmul(chosen, dtype)
        if on_gpu:  # an interpreter is too slow for it
            yield kernels.check_prefill(chosen, dtype)


def check_tokens(model: str, **given: Any) -> Iterator[Finding]:
    """Offloaded, in float32. The mixture of experts is also split over two devices, where there are two."""
    program_set = None if first_device().platform == "gpu" else program_sets.SMALL  # None is the set that ships
    if model == "qwen3_moe" and jax.local_device_count() > 1:
        given["tensor_parallel"] = 2
    name = ", ".join([f"tiny {model}", *(f"{option}={value}" for option, value in given.items())])
    options = Options(model=str(TINY / model), dtype="float32", max_num_seqs=1, **_OFFLOADED, **given)
    expected = json.loads((TINY / model / "expected.json").read_text())
    params = SamplingParams(max_tokens=len(expected["greedy_ids"]), temperature=0, logprobs=0, ignore_eos=True)
    # Only the programs that the request calls are compiled, which is about half of them.
    with contextlib.closing(LLMEngine(options, program_set=program_set)) as llm_engine:
        (request,) = llm_engine.run([llm_engine.requests.make(expected["prompt_ids"], params)])
        faults = _unused_paths(options, llm_engine.engine.stats(), llm_engine.plan.target.layout)
    if request.error:
        raise request.error
    result = request.result()
    if result.token_ids != expected["greedy_ids"]:
        faults.insert(0, f"other tokens than the reference's: {result.token_ids}")
    if faults:
        yield Finding(name, "failed", "; ".join(faults), _REMEDY)
    else:
        error = np.abs(np.subtract(result.logprobs, expected["greedy_logprobs"])).max()
        yield within(f"{name}: same tokens, and log-probabilities", error, 1e-3, _REMEDY)


def _unused_paths(options: Options, stats: Stats, layout: KVLayout) -> list[str]:
    """The right tokens prove nothing about a path that the request did not take."""
    faults = []
    if not stats.streamed_bytes:
        faults.append("no history was streamed")
    raw_chunk_bytes = layout.chunk_bytes * layout.devices.count
    if options.pack_history and stats.host_kv_cached_bytes % raw_chunk_bytes == 0:
        faults.append("no chunk was packed")
    if options.drafter == "self" and not (stats.draft_copy_bytes and stats.accepted_tokens):
        faults.append("nothing drafted from a 4-bit copy was accepted")
    return faults
