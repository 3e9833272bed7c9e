"""The grouped matmul as a Pallas-Triton kernel: one thread block for each tile of rows and block of outputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from pallas_kernels.precision import exact_precision

Ref = Any

BLOCK = 64  # outputs of a thread block, and inputs of a step


def exact_dot(left: Array, right: Array, trans_b: bool = False) -> Array:
    """Accumulates in float32, and keeps float32 inputs from being rounded to TF32."""
    return plt.dot(left, right, trans_b=trans_b, precision=exact_precision(left))


def grouped_matmul(
    tiles: Float[Array, "tiles tile in"],
    weights: Float[Array, "groups out in"],
    groups: Int[Array, "tiles"],
    interpret: bool,
) -> Float[Array, "tiles tile out"]:
    outputs = weights.shape[1]
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((*tiles.shape[:2], outputs), jnp.float32),
        grid=(len(tiles), pl.cdiv(outputs, BLOCK)),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(tiles, weights, groups)


def _kernel(tiles: Ref, weights: Ref, groups: Ref, products: Ref) -> None:
    index, (_, outputs, inputs), rows = pl.program_id(0), weights.shape, tiles.shape[1]
    group, (columns, real_columns) = groups[index], _block(pl.program_id(1), outputs)
    load = functools.partial(plt.load, other=0.0)

    def add_block(step: Array, total: Array) -> Array:
        depth, real = _block(step, inputs)
        left = load(tiles.at[index, :, depth], mask=real[None, :])
        right = load(weights.at[group, columns, depth], mask=real_columns[:, None] & real[None, :])
        return total + exact_dot(left, right, trans_b=True)

    @pl.when(group >= 0)
    def multiply() -> None:
        total = lax.fori_loop(0, pl.cdiv(inputs, BLOCK), add_block, jnp.zeros((rows, BLOCK), jnp.float32))
        plt.store(products.at[index, :, columns], total, mask=real_columns[None, :])


def _block(index: Array, size: int) -> tuple[Any, Array]:
    """The `index`-th block of an axis, and which of its places lie inside the axis."""
    return pl.ds(index * BLOCK, BLOCK), index * BLOCK + jnp.arange(BLOCK) < size
