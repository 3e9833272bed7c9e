"""How fast attention reads resident KV: each backend, cuDNN and PyTorch, on the same numbers."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Source, empty_state, finish, plan_work
from scripts.gpu_parts.exactness import available_backend
from specstream_jax.diagnostics.findings import Finding, Skip
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.diagnostics.timing import seconds_per_call
from specstream_jax.draft_worker.gpus import visible_gpus
from specstream_jax.engine import runtime

KV_HEADS, GROUP, HEAD_DIM, PAGE = 8, 8, 128, 64  # Qwen3-32B's
TOLERANCE = 3e-2  # of the largest output


class Case(NamedTuple):
    requests: int
    tokens: int
    width: int


class Inputs(NamedTuple):
    """Every row sees all of its history, so a group's queries can be rows, which lets the peers read KV once too."""

    queries: np.ndarray  # [requests, width * group, kv_heads, head_dim]
    keys: np.ndarray  # [requests, tokens, kv_heads, head_dim]
    values: np.ndarray


Prepare = Callable[[Inputs], Callable[[], Any]]  # gives a call whose output is laid out like the queries

_GPU_CASES = (Case(8, 16384, 8), Case(1, 131072, 4))  # 512 MiB each, which no cache holds
_SMALL_CASES = (Case(2, 128, 2),)


def measure_memory() -> Iterator[Finding]:
    size = (2048 if first_device().platform == "gpu" else 16) << 20
    array, total = jnp.ones(size // 4, jnp.float32), jax.jit(jnp.sum)
    speed = size / seconds_per_call(lambda: total(array), jax.block_until_ready)
    yield Finding(
        "memory bandwidth", "ok", f"a sum reads {speed / 1e9:.0f} GB/s", figures={"memory_bytes_per_s": speed}
    )


def measure_backend(backend: str) -> Iterator[Finding]:
    chosen = available_backend(backend)

    def prepare(inputs: Inputs) -> Callable[[], Any]:
        (requests, tokens, *_), width = inputs.keys.shape, inputs.queries.shape[1] // GROUP
        tiling = chosen.tiling(requests * width, GROUP, requests)
        cuts = [(owner, first) for owner in range(requests) for first in range(0, width, tiling.query_rows)]
        blocks = np.array([(owner * width + first, min(tiling.query_rows, width - first)) for owner, first in cuts])
        spans = np.array([[(owner * tokens, (owner + 1) * tokens)] for owner, _ in cuts])
        pages = np.stack([kv.reshape(-1, PAGE, KV_HEADS, HEAD_DIM).swapaxes(1, 2) for kv in inputs[1:]], 1)
        queries = inputs.queries.reshape(-1, GROUP, KV_HEADS, HEAD_DIM).transpose(2, 0, 1, 3)
        source = Source(pages, np.arange(len(pages), dtype=np.int32))
        arguments = jax.device_put((queries, source, plan_work(blocks, spans, tiling, PAGE)))

        @jax.jit
        def attend(queries: jax.Array, source: Source, work: jax.Array) -> jax.Array:
            state = chosen.fold(empty_state(tiling.kv_splits, queries.shape), queries, [source], work)
            return finish(state).transpose(1, 2, 0, 3).reshape(inputs.queries.shape)

        return lambda: attend(*arguments)

    return _measure(backend, prepare, first_device().platform == "gpu")


def measure_cudnn() -> Iterator[Finding]:
    on_gpu = first_device().platform == "gpu"
    attend = jax.jit(lambda *inputs: jax.nn.dot_product_attention(*inputs, implementation="cudnn" if on_gpu else "xla"))

    def prepare(inputs: Inputs) -> Callable[[], Any]:
        arguments = jax.device_put(inputs)
        return lambda: attend(*arguments)

    return _measure("cuDNN" if on_gpu else "dot_product_attention", prepare, on_gpu)


def measure_torch() -> Iterator[Finding]:
    """JAX's backend does not start in this process, so the two never load each other's CUDA libraries."""
    if not importlib.util.find_spec("torch"):
        raise Skip("PyTorch is not installed")
    on_gpu = runtime.may_use_gpu() and bool(visible_gpus())
    import torch

    if on_gpu and not torch.cuda.is_available():
        raise Skip("this PyTorch cannot use the GPU")

    def place(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)  # it cannot read NumPy's bfloat16
        return tensor.to("cuda" if on_gpu else "cpu").transpose(1, 2).contiguous()

    def prepare(inputs: Inputs) -> Callable[[], Any]:
        arguments = list(map(place, inputs))
        return lambda: torch.nn.functional.scaled_dot_product_attention(*arguments).transpose(1, 2)

    def wait(_: torch.Tensor) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    return _measure("PyTorch SDPA", prepare, on_gpu, wait, read=lambda output: output.float().cpu().numpy())


def _measure(
    subject: str,
    prepare: Prepare,
    on_gpu: bool,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    read: Callable[[Any], np.ndarray] = np.asarray,
) -> Iterator[Finding]:
    for case in _GPU_CASES if on_gpu else _SMALL_CASES:
        inputs = _draw(case)
        call = prepare(inputs)
        error, seconds = _error(inputs, read(call())), seconds_per_call(call, wait)
        speed = 2 * inputs.keys.nbytes / seconds
        name = f"{subject}, {case.requests} x {case.tokens} tokens, width {case.width}"
        detail = f"relative error {error:.1e}; {1e6 * seconds:.0f} us, {speed / 1e9:.4g} GB/s"
        figures = case._asdict() | {"relative_error": error, "seconds": seconds, "kv_bytes_per_s": speed}
        if error <= TOLERANCE:
            yield Finding(name, "ok", detail, figures=figures)
        else:
            yield Finding(name, "failed", detail, f"The error must be within {TOLERANCE:g}. Do not use it.", figures)


def _draw(case: Case) -> Inputs:
    random = np.random.default_rng(0)

    def draw(rows: int, scale: float = 1.0) -> np.ndarray:
        # A prime number of draws, repeated: that costs only a copy, and leaves all rows distinct.
        draws = (scale * random.standard_normal(262_147, np.float32)).astype(jnp.bfloat16)
        return np.resize(draws, (case.requests, rows, KV_HEADS, HEAD_DIM))

    return Inputs(draw(case.width * GROUP, scale=2.0), draw(case.tokens), draw(case.tokens))


def _error(inputs: Inputs, output: np.ndarray) -> float:
    """Of the last request's last KV head, against float64."""
    queries, keys, values, found = (array[-1, :, -1].astype(np.float64) for array in (*inputs, output))
    scores = queries @ keys.T / math.sqrt(HEAD_DIM)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights @ values / weights.sum(-1, keepdims=True)
    return float(np.abs(found - expected).max() / np.abs(expected).max())
