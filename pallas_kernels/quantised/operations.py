"""What a model does with a packed matrix. Sums and results are float32."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.quantised import kernel, summing, tiles
from pallas_kernels.quantised.forms import Packed
from pallas_kernels.quantised.launches import choose_launch
from pallas_kernels.quantised.packing import arrangement


def matmul(x: Float[Array, "rows in"], weight: Packed) -> Float[Array, "rows out"]:
    x = x.astype(weight.dtype)
    return _product(x[:, weight.arrays["order"]] if weight.layout.form.reordered else x, weight, None)


def grouped_matmul(
    tiles: Float[Array, "tiles tile in"], weights: Packed, groups: Int[Array, "tiles"]
) -> Float[Array, "tiles tile out"]:
    """As `Backend.grouped_matmul`."""
    tiles = tiles.astype(weights.dtype)
    if weights.layout.form.reordered:
        tiles = jnp.take_along_axis(tiles, weights.arrays["order"][groups][:, None], 2)
    return _product(tiles, weights, groups)


def look_up(weight: Packed, rows: Int[Array, "rows"]) -> Float[Array, "rows in"]:
    """A row outside the matrix gives the nearest one."""
    found = arrangement(weight.layout).weights_of(weight.layout, weight.arrays, rows)
    return found[:, jnp.argsort(weight.arrays["order"])] if weight.layout.form.reordered else found


@jax.custom_jvp
def _multiply(x: Array, weight: Packed, groups: Array | None) -> Array:
    layout = weight.layout
    if x.shape[-1] != layout.inputs:  # a kernel indexes by arithmetic, and would misread them
        raise ValueError(f"Rows of {x.shape[-1]} values cannot multiply a matrix of {layout.inputs} inputs.")
    if layout.target.pallas:
        rows = x.reshape(-1, layout.inputs)
        launch = choose_launch(layout, len(rows), None if groups is None else x.shape[1])
        parts = kernel.partial_products(rows, weight, launch, groups)
        # In a fixed order, and in the kernel that reads the result.
        return functools.reduce(jnp.add, list(parts)).reshape(*x.shape[:-1], -1)
    if groups is None:
        return summing.multiply(x, weight) if summing.suits(layout, len(x)) else tiles.multiply(x, weight)

    def multiply(index: Array, products: Array) -> Array:
        return products.at[index].set(tiles.multiply(x[index], _expert(weight, groups[index])))

    return lax.fori_loop(0, (groups >= 0).sum(), multiply, jnp.zeros((*x.shape[:2], layout.outputs), jnp.float32))


@_multiply.defjvp
def _multiply_jvp(inputs: tuple[Array, Packed, Array | None], changes: tuple) -> tuple[Array, Array]:
    """The matrix is a constant."""
    _, weight, groups = inputs
    if groups is None:
        change = _widened_product(changes[0], weight)
    else:
        by_tile = jax.checkpoint(lambda each: _widened_product(each[0], _expert(weight, each[1])))
        change = lax.map(by_tile, (changes[0], groups))
    return _product(*inputs), change


_product = jax.jit(_multiply)  # so that a model's layers trace and lower each kernel once


@jax.checkpoint  # so that a gradient keeps the matrix packed until it is needed
def _widened_product(x: Float[Array, "rows in"], weight: Packed) -> Float[Array, "rows out"]:
    layout = weight.layout
    matrix = arrangement(layout).weights_of(layout, weight.arrays, jnp.arange(layout.outputs))
    return jnp.matmul(x.astype(jnp.float32), matrix.T, precision=lax.Precision.HIGHEST)


def _expert(weights: Packed, index: Array) -> Packed:
    arrays = {name: array[index] for name, array in weights.arrays.items()}
    return Packed(arrays, replace(weights.layout, shape=weights.shape[1:]))
