"""Rows times a packed matrix, as a Pallas-Triton kernel.

The weights are the left operand: they fill a tensor core however few the rows are, and it takes them from registers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from pallas_kernels.pallas_matmul import exact_dot
from pallas_kernels.quantised import words
from pallas_kernels.quantised.forms import Layout, Packed
from pallas_kernels.quantised.launches import Launch
from pallas_kernels.quantised.pairs import fused_multiply_add
from pallas_kernels.quantised.widening import widen
from pallas_kernels.quantised.words import STEP

Ref = Any


def partial_products(
    x: Float[Array, "rows in"], weight: Packed, launch: Launch, groups: Int[Array, "tiles"] | None = None
) -> Float[Array, "splits rows out"]:
    """With `groups`, each tile of rows has its own expert."""
    layout = weight.layout
    interpret = layout.target.platform != "gpu"
    arrays = {name: weight.arrays[name] for name in words.shapes(layout)}
    return pl.pallas_call(
        functools.partial(_kernel, layout=layout, launch=launch, interpret=interpret),
        out_shape=jax.ShapeDtypeStruct((launch.splits, len(x), layout.outputs), jnp.float32),
        grid=(pl.cdiv(len(x), launch.tile), pl.cdiv(layout.outputs, launch.block), launch.splits),
        compiler_params=plt.CompilerParams(num_warps=launch.warps, num_stages=launch.stages),
        interpret=interpret,
        name="quantised_matmul",
    )(x, arrays, groups)


def _kernel(
    x: Ref, arrays: dict[str, Ref], groups: Ref | None, parts: Ref, layout: Layout, launch: Launch, interpret: bool
) -> None:
    rows, real_rows = _block(pl.program_id(0), launch.tile, x.shape[0])
    outputs, real_outputs = _block(pl.program_id(1), launch.block, layout.outputs)
    split, splits, steps = pl.program_id(2), launch.splits, words.steps(layout)
    expert = () if groups is None else (groups[pl.program_id(0)],)

    def add_step(step: Array, total: Array) -> Array:
        planes = {}
        for name in words.planes(layout):
            loads = map(jnp.int32, range(arrays[name].shape[-3]))
            planes[name] = [
                _load(arrays[name].at[*expert, step, load, outputs, :], real_outputs, None) for load in loads
            ]
        records = {}
        for name, record in words.records(layout).items():
            place = (*expert, lax.div(step, record.steps))
            loaded = (
                _load(arrays[name].at[*place, jnp.int32(word), outputs], real_outputs) for word in range(record.words)
            )
            records[name] = [word[:, None] for word in loaded]
        sums = jnp.zeros_like(total) if launch.scales_sums else total
        for nth, weights in enumerate(widen(layout, planes, records, not launch.scales_sums, launch.dots)):
            inputs, real_inputs = _block(step * launch.dots + nth, STEP // launch.dots, layout.inputs, STEP)
            sums += exact_dot(weights, _load(x.at[rows, inputs], real_rows, real_inputs), trans_b=True)
        if launch.scales_sums:
            return fused_multiply_add(sums, words.group_of(layout, records, 0).scale, total, interpret)
        return sums

    def run() -> None:
        first, end = (lax.div(each * steps, splits) for each in (split, split + 1)) if splits > 1 else (0, steps)
        total = lax.fori_loop(first, end, add_step, jnp.zeros((launch.block, launch.tile), jnp.float32))
        plt.store(parts.at[split, rows, outputs], total.T, mask=_mask(real_rows, real_outputs))

    if expert:
        pl.when(expert[0] >= 0)(run)
    else:
        run()


def _block(index: Array, length: int, size: int, unit: int | None = None) -> tuple[Any, Array | None]:
    """The `index`-th block of an axis, and which of its places lie inside the axis, unless it is whole `unit`s."""
    block = pl.ds(index * length, length)
    inside = index * length + jnp.arange(length) < size if size % (unit or length) else None
    return block, inside


def _mask(*axes: Array | None) -> Array | None:
    others = [[other for other in range(len(axes)) if other != axis] for axis in range(len(axes))]
    masks = [jnp.expand_dims(real, rest) for real, rest in zip(axes, others, strict=True) if real is not None]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def _load(ref: Ref, *axes: Array | None) -> Array:
    mask = _mask(*axes)
    return plt.load(ref, mask=mask, other=None if mask is None else 0)
