"""Rows times a weight matrix, in the form that each kind of processor runs fastest. Sums are in float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from pallas_kernels import MOST_SUMS, exact_precision, joint_sums, multiplies_bfloat16, quantised

_TILE_VALUES = 1 << 20  # of the weights that are widened at once: they stay in the cache, and keep all cores busy
_MANY_ROWS = 128


def matmul(x: Float[Array, "rows in"], weight: Float[Array, "out in"] | quantised.Packed) -> Float[Array, "rows out"]:
    if isinstance(weight, quantised.Packed):
        return quantised.matmul(x, weight)
    x = x.astype(weight.dtype)
    if weight.dtype == jnp.float32 or weight.size < _TILE_VALUES // 4:
        return _product(x, weight)
    return _fastest(x, weight)


def _product(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), exact_precision(left), jnp.float32)


@jax.custom_jvp
def _fastest(x: Array, weight: Array) -> Array:
    return lax.platform_dependent(x, weight, cpu=_on_cpu, default=_product)


@partial(_fastest.defjvp, symbolic_zeros=True)
def _fastest_jvp(inputs: tuple[Array, Array], changes: tuple[Any, Any]) -> tuple[Array, Array]:
    """A CPU's forms read the weights as bits, which would make their gradient zero."""
    (x, weight), product = inputs, _fastest(*inputs)
    factors = ((changes[0], weight), (x, changes[1]))
    terms = [_product(*pair) for pair in factors if not any(isinstance(each, SymbolicZero) for each in pair)]
    return product, sum(terms, jnp.zeros_like(product))


def _on_cpu(x: Array, weight: Array) -> Array:
    rows, native = len(x), weight.dtype == jnp.bfloat16 and multiplies_bfloat16()
    if rows in ((2, 4) if native else (2, 4, 8, 16)) and len(weight) % MOST_SUMS == 0:
        return _summing(x, weight)
    if native:  # XLA's kernels rearrange their right operand first, so it should be the smaller, if it fills a vector
        return lax.optimization_barrier(_product(weight, x)).T if 16 <= rows < _MANY_ROWS else _product(x, weight)
    return _widening(x, weight)


def _summing(x: Array, weight: Array) -> Array:
    """Each loop multiplies a few rows by a few of the weight's, so that what it loads is used several times."""
    (rows, inputs), ours = x.shape, min(len(x), 4)
    theirs = MOST_SUMS // ours
    # XLA fuses across a barrier, and would widen the rows again in every loop. It cannot fuse across a branch.
    left = lax.cond(x[0, 0] > 0, *[lambda: x.astype(jnp.float32).reshape(-1, ours, inputs)] * 2)
    right = weight.reshape(-1, theirs, inputs)
    terms = [right[:, None, i].astype(jnp.float32) * left[None, :, j] for i in range(theirs) for j in range(ours)]
    sums = jnp.stack(joint_sums(terms, 2)).reshape(theirs, ours, len(right), -1)
    return sums.transpose(3, 1, 2, 0).reshape(rows, -1)


def _widening(x: Array, weight: Array) -> Array:
    """Without 16-bit instructions, it is faster to widen each tile of weights once than inside the product."""
    outputs, tiles = len(weight), -(-weight.size // _TILE_VALUES)
    tile, many = min(outputs, -(-outputs // (16 * tiles)) * 16), len(x) >= _MANY_ROWS
    wide = x.astype(jnp.float32) if many else x.astype(jnp.float32).T

    def multiply(index: Array, products: Array) -> Array:
        # As bits, and in the loop, or XLA widens the whole matrix in order to slice it. The last tile may overlap.
        held, start = lax.optimization_barrier((weight, jnp.minimum(index * tile, outputs - tile)))
        bits = lax.dynamic_slice_in_dim(
            lax.bitcast_convert_type(held, jnp.uint16), start, tile, allow_negative_indices=False
        )
        part = lax.bitcast_convert_type(bits, weight.dtype).astype(jnp.float32)
        product = _product(wide, part) if many else part @ wide
        return lax.dynamic_update_slice_in_dim(products, product, start, int(many), allow_negative_indices=False)

    shape = (len(x), outputs) if many else (outputs, len(x))
    products = lax.fori_loop(0, -(-outputs // tile), multiply, jnp.zeros(shape, jnp.float32))
    return products if many else products.T
