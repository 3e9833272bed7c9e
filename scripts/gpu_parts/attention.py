"""Attention over resident KV, decoding and causal prefill: each backend and cuDNN, on the same numbers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels import Backend, Heads, Source, Splits, TreeMask
from scripts.gpu_parts import configs
from scripts.gpu_parts.exactness import available_backend
from specstream_jax.core.options import Options
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.diagnostics.timing import seconds_per_call
from specstream_jax.engine.assembly import tuned_settings
from specstream_jax.engine.kernels.problems import repeated_normal
from specstream_jax.engine.memory import without_pool
from specstream_jax.executor.program_set import GPU, bucket_for
from specstream_jax.models import ShardedConfig

HEADS = Heads(kv_heads=8, group=4, head_dim=128, dtype="bfloat16")  # Qwen3-8B's
PAGE = 64
TOLERANCE = 3e-2  # of the largest output
_CHECKED_ROWS = 64


class Case(NamedTuple):
    requests: int
    tokens: int
    width: int  # in a causal case, the rows of a prefill chunk
    causal: bool = False  # every token has a row. Otherwise `width` rows see all the tokens


class Inputs(NamedTuple):
    queries: np.ndarray  # [requests, rows, kv_heads, group, head_dim]
    keys: np.ndarray  # [requests, tokens, kv_heads, head_dim]
    values: np.ndarray


Prepare = Callable[[Case, Inputs], Callable[[], Sequence[jax.Array]]]  # the call gives the output's rows, in parts

# No cache holds the decoding cases' KV, which is 512 MiB or more.
_GPU_CASES = (Case(1, 131072, 1), Case(32, 8192, 1), Case(8, 16384, 8), Case(1, 16384, 2048, causal=True))
_SMALL_CASES = (Case(2, 128, 2), Case(1, 128, 64, causal=True))


def measure_backend(backend: str) -> Iterator[Finding]:
    """With the settings that an engine for Qwen3-8B would have."""
    available_backend(backend)
    options = Options(model="none", attention_backend=backend)
    model = ShardedConfig(configs.with_random_weights(configs.QWEN3_8B).config, first_device(), HEADS.dtype, PAGE)
    chosen = without_pool(options, model, GPU, tuned_settings(options, model)).backend
    return _measure(backend, functools.partial(_prepare_backend, chosen))


def measure_cudnn() -> Iterator[Finding]:
    on_gpu = first_device().platform == "gpu"

    def prepare(case: Case, inputs: Inputs) -> Callable[[], Sequence[jax.Array]]:
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn" if on_gpu else "xla")
        queries, keys, values = jax.device_put(inputs)
        requests, rows, kv_heads, group, head_dim = queries.shape

        @jax.jit
        def causal(queries: jax.Array, *kv: jax.Array) -> jax.Array:
            return attend(queries.reshape(requests, rows, -1, head_dim), *kv, is_causal=True)

        @jax.jit
        def decoding(queries: jax.Array, *kv: jax.Array) -> jax.Array:
            """A group's queries are rows, so that KV is read once."""
            found = attend(queries.swapaxes(2, 3).reshape(requests, -1, kv_heads, head_dim), *kv)
            return found.reshape(requests, rows, group, kv_heads, head_dim).swapaxes(2, 3)

        return lambda: [(causal if case.causal else decoding)(queries, keys, values)]

    return _measure("cuDNN" if on_gpu else "dot_product_attention", prepare)


def _prepare_backend(backend: Backend, case: Case, inputs: Inputs) -> Callable[[], Sequence[jax.Array]]:
    """As the engine calls it: padded to a bucket, and for a prefill a chunk at a time, with a masked frontier."""
    live = case.requests * case.width
    rows = bucket_for(live, GPU.buckets) if jax.default_backend() == "gpu" else live
    tiling = backend.tiling(rows, HEADS, min(rows, Options(model="none").most_requests))
    starts = range(0, case.width, tiling.query_rows)
    cuts = [
        (owner, first, min(first + tiling.query_rows, case.width)) for owner in range(case.requests) for first in starts
    ]
    blocks = np.array([(owner * case.width + first, end - first) for owner, first, end in cuts])
    pages = np.stack([kv.reshape(-1, PAGE, *kv.shape[2:]).swapaxes(1, 2) for kv in inputs[1:]], 1)
    pool = jax.device_put(Source(pages, np.arange(len(pages), dtype=np.int32)))
    order = np.arange(rows, dtype=np.int32)

    calls = []
    for index, queries in enumerate(inputs.queries.reshape(-1, live, *inputs.queries.shape[2:])):
        sources: list[Any] = [pool]
        spans = np.array([[(owner * case.tokens, (owner + 1) * case.tokens)] for owner, _, _ in cuts])
        if case.causal:
            history = index * case.width
            frontier = pages[history // PAGE : (history + case.width) // PAGE]
            sources.append(Source(frontier, mask=TreeMask(order, order, np.full_like(order, rows))))
            spans = np.array([[(0, history), (0, end)] for _, _, end in cuts])
        splits = Splits(blocks, np.diff(spans).sum((1, 2)), tiling, PAGE)
        padded = np.resize(queries, (rows, *queries.shape[1:])).swapaxes(0, 1)
        calls.append(jax.device_put((padded, sources, splits.work(spans, first=True), splits.merges(rows))))

    @jax.jit
    def attend(queries: jax.Array, sources: list[Source], work: jax.Array, merges: jax.Array) -> jax.Array:
        return backend.finish(backend.first_fold(tiling.state_rows, queries, sources, work), merges, queries.dtype)

    return lambda: [attend(*arguments) for arguments in calls]


def _measure(subject: str, prepare: Prepare) -> Iterator[Finding]:
    for case in _GPU_CASES if first_device().platform == "gpu" else _SMALL_CASES:
        inputs = _draw(case)
        call = prepare(case, inputs)
        output = np.concatenate([np.ravel(part) for part in call()])[: inputs.queries.size]
        error = _error(case, inputs, output.reshape(inputs.queries.shape))
        seconds = seconds_per_call(call, jax.block_until_ready)
        figures = case._asdict() | {"subject": subject, "relative_error": error, "seconds": seconds}
        if case.causal:
            name = f"{subject}, causal prefill of {case.tokens} tokens"
            figures["flops_per_s"] = 2 * inputs.queries.size * case.tokens / seconds
            speed = f"{figures['flops_per_s'] / 1e12:.4g} TFLOP/s"
        else:
            name = f"{subject}, {case.requests} x {case.tokens} tokens, width {case.width}"
            figures["kv_bytes_per_s"] = 2 * inputs.keys.nbytes / seconds
            speed = f"{figures['kv_bytes_per_s'] / 1e9:.4g} GB/s"
        detail = f"relative error {error:.1e}; {1e6 * seconds:.0f} us, {speed}"
        if error <= TOLERANCE:
            yield Finding(name, "ok", detail, figures=figures)
        else:
            yield Finding(name, "failed", detail, f"The error must be within {TOLERANCE:g}. Do not use it.", figures)


def _draw(case: Case) -> Inputs:
    random = np.random.default_rng(0)
    kv_heads, group, head_dim, dtype = HEADS
    kv_shape = (case.requests, case.tokens, kv_heads, head_dim)
    rows = case.tokens if case.causal else case.width
    queries = repeated_normal(random, (case.requests, rows, kv_heads, group, head_dim), dtype, scale=2.0)
    return Inputs(queries, repeated_normal(random, kv_shape, dtype), repeated_normal(random, kv_shape, dtype))


def _error(case: Case, inputs: Inputs, output: np.ndarray) -> float:
    """Of the last request's last rows and KV head, against float64."""
    queries, found = (array[-1, -_CHECKED_ROWS:, -1].astype(np.float64) for array in (inputs.queries, output))
    keys, values = (array[-1, :, -1].astype(np.float64) for array in inputs[1:])
    scores = queries @ keys.T / math.sqrt(HEADS.head_dim)
    if case.causal:
        positions = np.arange(case.tokens)
        scores = np.where(positions <= positions[-len(queries) :, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights @ values / weights.sum(-1, keepdims=True)
    return float(np.abs(found - expected).max() / np.abs(expected).max())
