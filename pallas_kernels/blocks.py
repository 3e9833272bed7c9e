"""How the GPU kernels cut the fold into thread blocks, on each architecture."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.contract import Source, Tiling

SMALLEST_DOT = 16  # tensor cores take nothing narrower
_FEWEST_HEADS = 4  # KV heads on a device, for which one request still fills it: 8 on two devices


class Blocks(NamedTuple):
    multiprocessors: int
    tile: int  # most queries of a thread block
    warps: int
    stages: int  # pages that are on their way into shared memory at once


# By compute capability. scripts/compile_report.py shows what the compiler makes of a row.
BLOCKS = {
    80: Blocks(multiprocessors=108, tile=64, warps=4, stages=2),  # A100
    89: Blocks(multiprocessors=128, tile=64, warps=4, stages=2),  # RTX 4090
    90: Blocks(multiprocessors=132, tile=64, warps=4, stages=2),  # H100
}
_DEFAULT = 89  # it asks for the least shared memory
_INTERPRETED = BLOCKS[_DEFAULT]._replace(multiprocessors=8)  # lines run in turn: just enough to exercise the split


@dataclass(frozen=True)
class BlockedBackend:
    """What the backends share that give one thread block to each line of work and KV head."""

    interpret: bool = False
    capability: int | None = None  # such as 90; by default that of this machine's GPU

    @property
    def blocks(self) -> Blocks:
        return _INTERPRETED if self.interpret else BLOCKS.get(self.architecture, BLOCKS[_DEFAULT])

    @property
    def architecture(self) -> int:
        return self.capability or _local_capability()

    def tiling(self, rows: int, group: int, segments: int, fewest_rows: int | None = None) -> Tiling:
        query_rows = min(rows, self.tile(rows, group) // group)
        covering_lines = -(-self.blocks.multiprocessors // _FEWEST_HEADS)
        # Two thread blocks fit a multiprocessor, so these run as whole waves.
        parallel_lines = 2 * covering_lines
        fewest_blocks = -(-(fewest_rows or rows // 2 + 1) // query_rows)
        full_blocks = -(-rows // query_rows)
        kv_splits = max(parallel_lines // full_blocks, -(-covering_lines // fewest_blocks))
        return Tiling(query_rows, kv_splits, max(min(rows, full_blocks + segments - 1), parallel_lines))

    def tile(self, rows: int, group: int) -> int:
        """A group's queries are neighbouring rows of one tile, so one read of K and V serves them all."""
        return 1 << (max(SMALLEST_DOT, group, min(rows * group, self.blocks.tile)) - 1).bit_length()

    def launch_options(self, dtype: Any, sources: Sequence[Source]) -> dict[str, int]:
        if dtype == jnp.float32 or any(source.scales is not None for source in sources):
            # 4-bit copies are decoded in float32 too. Twice the bytes need twice the registers, and a second stage
            # of them would spill, or overflow shared memory.
            return {"num_warps": 2 * self.blocks.warps, "num_stages": 1}
        return {"num_warps": self.blocks.warps, "num_stages": self.blocks.stages}


def check_head_size(backend: str, head_dim: int) -> None:
    if head_dim < SMALLEST_DOT or head_dim.bit_count() != 1:
        raise ValueError(
            f"The {backend} backend needs a head size that is a power of two from {SMALLEST_DOT} up, and this model's "
            f"is {head_dim}. Use attention_backend=xla."
        )


@functools.cache
def _local_capability() -> int:
    """A machine that only plans for a GPU has none."""
    device = jax.local_devices()[0]
    return int(device.compute_capability.replace(".", "")) if device.platform == "gpu" else _DEFAULT
