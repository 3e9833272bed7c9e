"""How the kernel cuts a product into thread blocks, on each architecture."""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.blocks import ARCHITECTURES, DEFAULT_CAPABILITY
from pallas_kernels.quantised import words
from pallas_kernels.quantised.forms import Layout
from pallas_kernels.quantised.words import STEP

_HOPPER = 90
_WARP_GROUPS = (90, 100)  # their tensor cores serve four warps at once, and read the rows in shared memory
_SHARED_KIB = {80: 163, 90: 227, 100: 227}  # of a thread block. Other cards have 99
_FEW_ROWS = 32  # up to which reading the weights takes longest
_LEAST_STEPS = 4  # of a split


class Launch(NamedTuple):
    tile: int  # rows of a thread block
    block: int  # its outputs
    warps: int
    stages: int  # steps that are on their way into shared memory at once
    splits: int = 1  # thread blocks that share the inputs
    scales_sums: bool = False  # a step's sums are scaled, and not its weights
    dots: int = 1  # that share a step. Given several, Triton keeps warps from widening the same weights


def choose_launch(layout: Layout, rows: int, tile: int | None = None) -> Launch:
    """Experts fix the `tile`."""
    capability = layout.target.capability if layout.target.capability in ARCHITECTURES else DEFAULT_CAPABILITY
    launch, resident = _shape(layout, capability, tile or rows)
    launch = launch._replace(tile=tile or launch.tile)
    blocks = -(-rows // launch.tile) * -(-layout.outputs // launch.block)
    splits = min(resident * ARCHITECTURES[capability].multiprocessors // blocks, words.steps(layout) // _LEAST_STEPS)
    one_scale = layout.form.offset != "minima" and words.groups_in_step(layout) == 1
    scales_sums = one_scale and launch.tile <= _FEW_ROWS and layout.dtype != "float32"
    stages = min(launch.stages, _most_stages(layout, capability, launch, resident))
    return launch._replace(stages=stages, splits=max(1, splits), scales_sums=scales_sums)


def _shape(layout: Layout, capability: int, rows: int) -> tuple[Launch, int]:
    """And the thread blocks that a multiprocessor should have."""
    if layout.dtype == "float32":  # its products use no tensor core, and need far more registers
        return Launch(16, 32, 8, 1), 1
    tile = max(16, 1 << (rows - 1).bit_length())
    dots = 1 if capability in _WARP_GROUPS or tile == 16 else 2
    if tile <= _FEW_ROWS:
        return Launch(tile, 128, 4, 4, dots=dots), 3 if capability in _SHARED_KIB else 2
    return Launch(min(tile, 256 if capability == _HOPPER else 128), 128, 8, 3, dots=dots), 1


def _most_stages(layout: Layout, capability: int, launch: Launch, resident: int) -> int:
    record_words = sum(record.words for record in words.records(layout).values())
    weights = launch.block * (STEP * layout.form.bits // 8 + 4 * record_words)
    rows = launch.tile * STEP * jnp.dtype(layout.dtype).itemsize
    room = ((_SHARED_KIB.get(capability, 99) + 1) // resident - 1) << 10  # the driver takes 1 KiB for each
    # The last stage is in registers, but for rows that are read in place.
    return (room - rows * (capability in _WARP_GROUPS)) // (weights + rows) + 1
