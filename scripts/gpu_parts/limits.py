"""What this card can do at best: read its memory, and multiply matrices."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.diagnostics.timing import seconds_per_call


def measure_device() -> Iterator[Finding]:
    size, side = (2048 << 20, 8192) if first_device().platform == "gpu" else (16 << 20, 128)
    array, total = jnp.ones(size // 4, jnp.float32), jax.jit(jnp.sum)
    speed = size / seconds_per_call(lambda: total(array), jax.block_until_ready)
    figures = {"memory_bytes_per_s": speed}
    yield Finding("memory bandwidth", "ok", f"a sum reads {speed / 1e9:.0f} GB/s", figures=figures)

    # Random, since a card multiplies equal numbers with less power, and so at a higher clock.
    matrix, multiply = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16), jax.jit(jnp.inner)
    rate = 2 * side**3 / seconds_per_call(lambda: multiply(matrix, matrix), jax.block_until_ready)
    detail = f"a bfloat16 matmul runs at {rate / 1e12:.3g} TFLOP/s"
    yield Finding("arithmetic", "ok", detail, figures={"matmul_flops_per_s": rate})
