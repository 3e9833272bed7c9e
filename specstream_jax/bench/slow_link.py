"""An emulated link, for a machine on which a transfer is only a copy within one memory."""

import time

import jax
import jax.numpy as jnp

from offload import Buffer, Link
from pallas_kernels.runtime import Devices, Program, zeros

_PROBE_ROWS = 1 << 15
_PROBE_COLUMNS = 1 << 12  # with those, 512 MiB of float32, which no cache holds


class SlowLink(Link):
    """While it `delays`, a program that streams lasts at least as long as its bytes need, as it does on a GPU."""

    bytes_per_second: float

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self.delays = False  # so that the work before a run need not wait
        self._arrival = 0.0

    def sent(self, size: int) -> None:
        self._arrival = time.perf_counter() + size / self.bytes_per_second

    def arrived(self, filled: Buffer) -> None:
        if self.delays:
            jax.block_until_ready(filled)
            time.sleep(max(0.0, self._arrival - time.perf_counter()))


def memory_bandwidth(devices: Devices) -> float:
    """Bytes a second that the devices read together, at best, in a product of a matrix and a vector."""
    matrix_spec = devices.spec((_PROBE_ROWS, _PROBE_COLUMNS), jnp.float32)
    vector_spec = devices.spec((_PROBE_COLUMNS,), jnp.float32)
    result_spec = devices.spec((_PROBE_ROWS,), jnp.float32)
    multiply = Program("bandwidth probe", devices, jnp.dot, (matrix_spec, vector_spec), result_spec)
    matrix = zeros(matrix_spec).block_until_ready()
    vector = zeros(vector_spec).block_until_ready()
    times = []
    for _ in range(8):
        start = time.perf_counter()
        multiply(matrix, vector).block_until_ready()
        times.append(time.perf_counter() - start)
    return matrix.nbytes * devices.count / min(times)
