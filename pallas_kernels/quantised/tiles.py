"""Rows times a packed matrix in plain XLA, which widens a tile of outputs at a time."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.cpu_sums import multiplies_bfloat16
from pallas_kernels.precision import exact_precision
from pallas_kernels.quantised import lanes
from pallas_kernels.quantised.forms import Layout, Packed

_TILE_VALUES = {"cpu": 1 << 20, "gpu": 1 << 24}  # they stay in the last cache, and keep all cores busy
_MANY_ROWS = 128


def multiply(x: Float[Array, "rows in"], weight: Packed) -> Float[Array, "rows out"]:
    layout, many = weight.layout, len(x) >= _MANY_ROWS
    dtype = _product_dtype(layout)
    left = lanes.arranged(x, layout).reshape(len(x), -1).astype(dtype)
    left = left if many else left.T
    tile = _tile_outputs(layout)

    def add_tile(index: Array, products: Array) -> Array:
        start = jnp.minimum(index * tile, layout.outputs - tile)  # the last tile may overlap

        def widen() -> Array:
            arrays = {name: weight.arrays[name] for name in lanes.shapes(layout)}
            part = {
                name: lax.dynamic_slice_in_dim(array, start, tile, 1, allow_negative_indices=False)
                for name, array in arrays.items()
            }
            return lanes.widened(layout, part).astype(dtype)

        # XLA would fuse the reshape, and then not vectorise the loop. It cannot fuse across a branch.
        right = (lax.cond(index > 0, widen, widen) if layout.target.platform == "cpu" else widen()).reshape(tile, -1)
        product = _exact_product(left, right.T) if many else _exact_product(right, left)
        return lax.dynamic_update_slice_in_dim(products, product, start, int(many), allow_negative_indices=False)

    shape = (len(x), layout.outputs) if many else (layout.outputs, len(x))
    products = lax.fori_loop(0, -(-layout.outputs // tile), add_tile, jnp.zeros(shape, jnp.float32))
    return products if many else products.T


def _tile_outputs(layout: Layout) -> int:
    tiles = -(-layout.outputs * layout.inputs // _TILE_VALUES[layout.target.platform])
    return min(layout.outputs, -(-layout.outputs // (16 * tiles)) * 16)


def _exact_product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=exact_precision(left), preferred_element_type=jnp.float32)


def _product_dtype(layout: Layout) -> str:
    """The activations', if the processor multiplies in it."""
    native = layout.target.platform == "gpu" or (layout.dtype == "bfloat16" and multiplies_bfloat16())
    return layout.dtype if native else "float32"
