"""An emulated link, for a machine on which a transfer is only a copy within one memory."""

import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from offload import Chunk, Staging
from pallas_kernels.runtime import Devices, Program

_PROBE_SHAPE = (1 << 15, 1 << 12)  # 512 MiB of float32, which no cache holds


def memory_bandwidth(devices: Devices) -> float:
    """Bytes a second that the devices read together, at best, in a product of a matrix and a vector."""
    matrix, vector, result = (
        devices.spec(shape, jnp.float32) for shape in (_PROBE_SHAPE, _PROBE_SHAPE[1:], _PROBE_SHAPE[:1])
    )
    multiply, times = Program("bandwidth probe", devices, jnp.dot, (matrix, vector), result), []
    arguments = jax.block_until_ready([devices.zeros(spec) for spec in (matrix, vector)])
    for _ in range(8):
        start = time.perf_counter()
        multiply(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return arguments[0].nbytes * devices.count / min(times)


def slow_down(staging: Staging, bytes_per_second: float) -> None:
    """From now on a program that streams lasts at least as long as its bytes need, as it does on a GPU."""
    issue, arrival = staging.issue, 0.0

    def slow_issue(chunks: Sequence[Chunk], layer: int) -> tuple[list[Array], list[Array]]:
        nonlocal arrival
        before, copy = staging.streamed_bytes, issue(chunks, layer)
        arrival = time.perf_counter() + (staging.streamed_bytes - before) / bytes_per_second
        return copy

    def slow_arrival(filled: list[Array]) -> list[Array]:
        jax.block_until_ready(filled)
        time.sleep(max(0.0, arrival - time.perf_counter()))
        return filled

    staging.issue, staging.arrived = slow_issue, slow_arrival  # type: ignore[method-assign]
