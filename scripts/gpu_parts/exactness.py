"""Every kernel against the reference, and the tiny models against their recorded tokens."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_kernels import Backend, choose_backend
from pallas_kernels.blocks import PREFILL_ROWS
from pallas_kernels.quantised import Packed
from scripts.gpu_parts import program_sets
from specstream_jax import SamplingParams
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.core.options import Options
from specstream_jax.core.results import Result, Stats
from specstream_jax.diagnostics import kernels
from specstream_jax.diagnostics.findings import Finding, Skip, within
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.executor import ExecutorShape
from specstream_jax.executor.fused import fused_programs
from specstream_jax.models import Weights

TINY = Path(__file__).resolve().parents[2] / "tests/data/tiny"
_OFFLOADED = {"residency": "offload", "chunk_tokens": 16, "tail_tokens": 16, "host_kv_bytes": "64MiB"}
_PREFILL_REQUESTS = 4  # of 150 tokens each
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
        if on_gpu:  # an interpreter is too slow for these
            yield kernels.check_delta_net(chosen, dtype)
            yield kernels.check_prefill(chosen, dtype)


def check_tokens(model: str, **given: Any) -> Iterator[Finding]:
    """Offloaded, in float32. The mixture of experts is also split over two devices, where there are two."""
    program_set = None if first_device().platform == "gpu" else program_sets.SMALL  # None is the set that ships
    if model == "qwen3_moe" and jax.local_device_count() > 1:
        given["tensor_parallel"] = 2
    name = ", ".join([f"tiny {model}", *(f"{option}={value}" for option, value in given.items())])
    options = Options(model=str(TINY / model), dtype="float32", max_num_seqs=1, **_OFFLOADED, **given)
    with contextlib.closing(LLMEngine(options, program_set=program_set)) as llm_engine:
        if options.drafter == "self":  # over a link that seems slow, the request also drafts during its passes
            llm_engine.engine.executor.streaming.link.bytes_per_second = 1.0
        results = _generate(llm_engine)
        if llm_engine.plan.target.state:  # again, from a snapshot of the state
            results += _generate(llm_engine)
        faults = _unused_paths(options, llm_engine.engine.stats(), llm_engine.plan.target)
        faults += _unused_weights(options, llm_engine.engine.executor.weights)
        if len(results) > 1 and not results[-1].cached_tokens:
            faults.append("no request resumed from a snapshot")
    yield _judge(name, options, results, faults)


def check_prefill_and_chain() -> Iterator[Finding]:
    """Resident: prompts that fill a prefill's bucket together, and chains from the model as its own draft."""
    program_set = None if first_device().platform == "gpu" else program_sets.WITH_PREFILL
    model = str(TINY / "qwen3")
    chains = {"draft_model": model, "drafter": "model", "proposal_shape": "chain", "widths": [4]}
    resident = {"host_kv_bytes": 0, "device_kv_bytes": "32MiB", "prefix_cache": False}
    options = Options(model=model, dtype="float32", max_num_seqs=_PREFILL_REQUESTS, **chains, **resident)
    with contextlib.closing(LLMEngine(options, program_set=program_set)) as llm_engine:
        results = _generate(llm_engine)
        stats, shape = llm_engine.engine.stats(), llm_engine.plan.target
    faults = []
    large = [shape.exact_pass(rows) for rows in shape.program_set.buckets if rows >= PREFILL_ROWS]
    if not any(fused_programs(bucket, False).resident(shape.layout.layers, embeds=True).ready for bucket in large):
        faults.append(f"no pass had {PREFILL_ROWS} rows")
    if stats.accepted_tokens <= stats.draft_tokens / 2:
        faults.append(f"only {stats.accepted_tokens} of {stats.draft_tokens} tokens of its own chains were accepted")
    yield _judge(f"tiny qwen3, {_PREFILL_REQUESTS} prompts at once, with a draft's chains", options, results, faults)


def _recorded(options: Options) -> dict[str, Any]:
    return json.loads(Path(options.model, "expected.json").read_text())


def _generate(llm_engine: LLMEngine) -> list[Result]:
    """The recorded prompt, as often as can run at once. Only the programs that it calls are compiled."""
    expected = _recorded(llm_engine.options)
    params = SamplingParams(max_tokens=len(expected["greedy_ids"]), temperature=0, logprobs=0, ignore_eos=True)
    made = [llm_engine.requests.make(expected["prompt_ids"], params) for _ in range(llm_engine.options.most_requests)]
    for request in llm_engine.run(made):
        if request.error:
            raise request.error
    return [request.result() for request in made]


def _judge(name: str, options: Options, results: list[Result], faults: list[str]) -> Finding:
    expected = _recorded(options)
    if wrong := [result.token_ids for result in results if result.token_ids != expected["greedy_ids"]]:
        faults = [f"other tokens than the reference's: {wrong[0]}", *faults]
    if faults:
        return Finding(name, "failed", "; ".join(faults), _REMEDY)
    error = np.abs(np.subtract([result.logprobs for result in results], expected["greedy_logprobs"])).max()
    return within(f"{name}: same tokens, and log-probabilities", error, 1e-3, _REMEDY)


def _unused_weights(options: Options, weights: Weights) -> list[str]:
    faults = []
    if options.host_embedding and weights.shared["embedding"].sharding.memory_kind != "pinned_host":
        faults.append("the embedding table was not in host memory")
    parts = jax.tree.leaves(weights, is_leaf=_is_packed)
    if first_device().platform == "gpu" and any(not each.layout.target.pallas for each in parts if _is_packed(each)):
        faults.append("XLA multiplied by a quantised matrix, and not a kernel")
    return faults


def _is_packed(part: Any) -> bool:
    return isinstance(part, Packed)


def _unused_paths(options: Options, stats: Stats, shape: ExecutorShape) -> list[str]:
    """The right tokens prove nothing about a path that the request did not take."""
    faults = []
    if not stats.streamed_bytes:
        faults.append("no history was streamed")
    raw_chunk_bytes = shape.layout.chunk_bytes * shape.layout.devices.count
    if options.pack_history and (stats.host_kv_cached_bytes - stats.snapshot_bytes) % raw_chunk_bytes == 0:
        faults.append("no chunk was packed")
    if options.drafter == "mtp" and not stats.draft_tokens:
        faults.append("the MTP head proposed nothing")
    if options.drafter == "self":
        drafting = fused_programs(shape.quantised_pass(1), False).quantised()
        if not (drafting.ready and stats.accepted_tokens):
            faults.append("nothing drafted from the draft copy was accepted")
        if not fused_programs(shape.quantised_pass(1, carries=True), False).carrying().ready:
            faults.append("no drafting layer carried a transfer")
    return faults
