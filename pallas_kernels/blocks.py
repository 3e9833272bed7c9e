"""How the GPU kernels cut the fold into thread blocks, on each architecture."""

import abc
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import pallas_matmul, pallas_merge
from pallas_kernels.contract import (
    LAUNCH_SOURCES,
    ROW_COUNT,
    SPANS,
    Heads,
    Queries,
    Source,
    Tiling,
    Work,
    check_fold_shapes,
)
from pallas_kernels.delta_net import kernels as delta_kernels
from pallas_kernels.delta_net.contract import Accepted, DeltaWork, Memory, Tokens
from pallas_kernels.state import SoftmaxState, state_shapes

SMALLEST_DOT = 16  # tensor cores take nothing narrower
CELL_WINDOW = 32  # entries of a table of cells that a thread block holds at once: a warp searches them with no barrier
PREFILL_ROWS = 512  # from here on a pass is bound by arithmetic


class Launch(NamedTuple):
    tile: int  # most queries of a thread block
    warps: int
    stages: int  # pages that are on their way into shared memory at once


class Launches(NamedTuple):
    decode: Launch
    prefill: Launch
    quantised: Launch  # over cells. Its tile is `decode`'s, with which it shares a state


class Architecture(NamedTuple):
    multiprocessors: int  # of its usual card
    usual: Launches  # for heads of up to 128 values of 16 bits
    wide: Launches  # for 256


def _row(decode: Launch, prefill: Launch) -> Launches:
    return Launches(decode, prefill, quantised=decode)


# For the usual heads and for wide ones. scripts/compile_report.py shows what the compiler makes of them.
_LARGE_MEMORY = _row(Launch(64, 4, 2), Launch(128, 8, 3)), _row(Launch(32, 8, 2), Launch(64, 8, 2))
# With 100 KiB of shared memory, a multiprocessor holds two decoding thread blocks only if they have 32 queries.
# Of wide heads it holds one, whatever its tile.
_SMALL_MEMORY = _row(Launch(32, 4, 2), Launch(128, 8, 2)), _row(Launch(32, 8, 2), Launch(64, 8, 1))

ARCHITECTURES = {  # by compute capability
    80: Architecture(108, *_LARGE_MEMORY),  # A100
    86: Architecture(82, *_SMALL_MEMORY),  # RTX 3090
    89: Architecture(128, *_SMALL_MEMORY),  # RTX 4090
    90: Architecture(132, *_LARGE_MEMORY),  # H100
    100: Architecture(148, *_LARGE_MEMORY),  # B200
    120: Architecture(170, *_SMALL_MEMORY),  # RTX 5090
}
# On any card. Its products use no tensor core, and need far more registers, so these only spill less than others.
_FLOAT32 = Launches(*[Launch(32, 16, 1)] * 3)
_WIDE_FLOAT32 = Launches(*[Launch(16, 16, 1)] * 3)
_WIDEST_USUAL_HEAD = 128
DEFAULT_CAPABILITY = 89  # for a card that is not listed: it asks for the least shared memory
_INTERPRETED_LINES = 4  # they run in turn: just enough to exercise the split


@dataclass(frozen=True)
class BlockedBackend(abc.ABC):
    """What the backends share that give one thread block to each line of work and KV head."""

    interpret: bool = False
    capability: int | None = None  # such as 90; by default that of this machine's GPU
    tuned: Launches | None = None  # in place of the table's, for one model
    name: str = ""

    @property
    def architecture(self) -> int:
        return self.capability or _local_capability()

    def launches(self, head_dim: int, dtype: Any) -> Launches:
        if self.tuned:
            return self.tuned
        wide = head_dim > _WIDEST_USUAL_HEAD
        if jnp.dtype(dtype) == jnp.float32:
            return _WIDE_FLOAT32 if wide else _FLOAT32
        return self._table_row.wide if wide else self._table_row.usual

    def launch(self, rows: int, heads: Heads, quantised: bool = False) -> Launch:
        """A group's queries are neighbouring rows of one tile, so one read of K and V serves them all."""
        launches = self.launches(heads.head_dim, heads.dtype)
        exact = launches.prefill if rows >= PREFILL_ROWS else launches.decode
        queries = max(SMALLEST_DOT, heads.group, min(rows * heads.group, exact.tile))
        return (launches.quantised if quantised else exact)._replace(tile=1 << (queries - 1).bit_length())

    def tiling(self, rows: int, heads: Heads, segments: int) -> Tiling:
        query_rows = min(rows, self.launch(rows, heads).tile // heads.group)
        most_blocks = min(rows, -(-rows // query_rows) + segments - 1)
        # Two thread blocks fit a multiprocessor, so a lone request's run as one whole wave.
        parallel_lines = max(2, 2 * self._table_row.multiprocessors // heads.kv_heads)
        if self.interpret:
            parallel_lines = _INTERPRETED_LINES
        lines = most_blocks + max(parallel_lines, 2 * segments)  # the spare ones even out long and short histories
        return Tiling(query_rows, lines, 2 * rows + max(parallel_lines * query_rows, 2 * segments), parallel_lines)

    def first_fold(self, state_rows: int, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        return self.fold(state_shapes(state_rows, queries.shape), queries, sources, work)

    def fold(self, state: SoftmaxState, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        """A `state` of shapes alone is a new one."""
        launch = self._launch_for(queries, sources)
        check_fold_shapes(state, queries, sources, work)
        for some_sources, their_work in _in_launches(sources, work, is_new(state)):
            state = self._call(launch, state, queries, some_sources, their_work)
        return state

    def finish(
        self, state: SoftmaxState, merges: Int[Array, "rows fields"], dtype: Any
    ) -> Float[Array, "rows kv_heads group head_dim"]:
        return pallas_merge.merge_splits(state, merges, dtype, len(merges) >= PREFILL_ROWS, self.interpret)

    def grouped_matmul(
        self, tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        return pallas_matmul.grouped_matmul(tiles, weights, groups, self.interpret)

    def delta_rule(self, memory: Memory, tokens: Tokens, work: DeltaWork, runs: bool) -> tuple[Array, Memory]:
        return delta_kernels.delta_rule(memory, tokens, work, runs, self.interpret)

    def delta_commit(self, memory: Memory, accepted: Accepted) -> Memory:
        return delta_kernels.delta_commit(memory, accepted, self.interpret)

    @abc.abstractmethod
    def _call(
        self, launch: Launch, state: SoftmaxState, queries: Queries, sources: Sequence[Source], work: Work
    ) -> SoftmaxState:
        """One kernel, over at most `LAUNCH_SOURCES` sources."""

    def _launch_for(self, queries: Array, sources: Sequence[Source]) -> Launch:
        kv_heads, rows, group, head_dim = queries.shape
        if head_dim < SMALLEST_DOT or head_dim.bit_count() != 1:
            raise ValueError(
                f"The {self.name} backend needs a head size that is a power of two from {SMALLEST_DOT} up, and this "
                f"model's is {head_dim}. Use attention_backend=xla."
            )
        quantised = any(source.cells is not None for source in sources)
        return self.launch(rows, Heads(kv_heads, group, head_dim, queries.dtype.name), quantised)

    @property
    def _table_row(self) -> Architecture:
        return ARCHITECTURES.get(self.architecture, ARCHITECTURES[DEFAULT_CAPABILITY])


def is_new(state: SoftmaxState) -> bool:
    return isinstance(state.total, jax.ShapeDtypeStruct)


def _in_launches(sources: Sequence[Source], work: Work, new_state: bool) -> Iterator[tuple[Sequence[Source], Work]]:
    """Each gets a work list of its own, so that launches over like sources are one kernel, which compiles once."""
    if len(sources) <= LAUNCH_SOURCES:
        yield sources, work
        return
    for first in range(0, len(sources), LAUNCH_SOURCES):
        spans = work[:, SPANS + 2 * first : SPANS + 2 * (first + LAUNCH_SOURCES)]
        row_counts = work[:, ROW_COUNT:SPANS]
        if first or not new_state:  # a line with no keys here need not load and store its state
            has_keys = [spans[:, end, None] > spans[:, end - 1, None] for end in range(1, spans.shape[1], 2)]
            row_counts = jnp.where(functools.reduce(jnp.logical_or, has_keys), row_counts, 0)
        yield sources[first : first + LAUNCH_SOURCES], jnp.concatenate([work[:, :ROW_COUNT], row_counts, spans], 1)


@functools.cache
def _local_capability() -> int:
    """A machine that only plans for a GPU has none."""
    device = jax.local_devices()[0]
    return int(device.compute_capability.replace(".", "")) if device.platform == "gpu" else DEFAULT_CAPABILITY
