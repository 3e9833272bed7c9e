"""Packs a matrix on the host, for whatever will multiply by it."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.quantised import lanes, words
from pallas_kernels.quantised.forms import Layout, Packed, Plain
from pallas_kernels.runtime.aligned import aligned_empty

_BLOCK = 1 << 20  # codes that are packed at once, so that the temporaries stay in the cache


def arrangement(layout: Layout) -> ModuleType:
    """Each has `shapes`, `pack` and `weights_of`."""
    return words if layout.target.pallas else lanes


def packed_shapes(layout: Layout) -> Packed:
    """What `pack` gives, as `jax.ShapeDtypeStruct`s."""
    shapes, experts = arrangement(layout).shapes(layout), layout.shape[:-2]
    if layout.form.reordered:
        shapes["order"] = ((layout.inputs,), "int32")
    specs = {
        name: jax.ShapeDtypeStruct((*experts, *shape), jnp.dtype(dtype)) for name, (shape, dtype) in shapes.items()
    }
    return Packed(specs, layout)


def pack(layout: Layout, plain: Plain) -> Packed:
    """Into new NumPy arrays, which a CPU device can adopt as they are."""
    if plain.codes.shape != layout.shape:
        raise ValueError(f"Codes of shape {plain.codes.shape} do not fit a layout of {layout.shape}.")
    packed = jax.tree.map(lambda spec: aligned_empty(spec.shape, spec.dtype), packed_shapes(layout))
    count = max(1, _BLOCK // layout.inputs)
    if layout.form.reordered:
        packed.arrays["order"][...] = plain.order
    for expert in np.ndindex(layout.shape[:-2]):
        arrays = {name: array[expert] for name, array in packed.arrays.items()}
        for first in range(0, layout.outputs, count):
            outputs = slice(first, first + count)
            parts = (None if part is None else part[expert][outputs] for part in plain._replace(order=None))
            arrangement(layout).pack(layout, Plain(*parts), arrays, outputs)  # type: ignore[arg-type]
    return packed
