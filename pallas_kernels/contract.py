"""What every attention backend does.

A call folds some sources of keys and values into a softmax state, as a work list directs. Each line of the list is

    first state row, first query row, row count, then (first token, end token) for each source

and folds those tokens, for those query rows, into as many rows of the state. No two lines of a call share a state row,
so they can run at once. A line with no rows is padding. Tokens outside a line's spans may hold anything, even NaN.

Query rows with many keys have several lines, their KV splits. A table of merges then says, for each query row,

    its first state row, the step to the next, and how many there are
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import chex
import jax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.delta_net.contract import DeltaKernels
from pallas_kernels.state import SoftmaxState

STATE_ROW, FIRST_ROW, ROW_COUNT, SPANS = range(4)
MERGE_FIELDS = 3
# Of one launch on a GPU. A kernel has a loop for each, and each loop takes most of a second to compile.
LAUNCH_SOURCES = 4

Queries = Float[Array, "kv_heads rows group head_dim"]
Work = Int[Array, "lines fields"]


class TreeMask(NamedTuple):
    """Which keys a query sees, in space linear in their number: those with `enter <= order < leave`.

    With nodes numbered depth first, that is a node's ancestors and itself. A causal mask is the tree of one branch.
    """

    order: Int[Array, "rows"]
    enter: Int[Array, "tokens"]
    leave: Int[Array, "tokens"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Source:
    """Keys (0) and values (1) in pages, as the queries' dtype or as integers that hold its bits.

    With `cells`, each KV head has a copy of only some logical pages (see `quantised_kv`). The table gives the first
    row of each, counting `pages` as [rows, head_dim], or -1. Spans count the tokens of the missing pages too.
    """

    pages: Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]
    page_table: Int[Array, "logical_pages"] | None = None  # without one, spans count the pages as they lie
    mask: TreeMask | None = None
    cells: Int[Array, "kv_heads logical_pages"] | None = None  # in place of a page table and a mask
    cell_bits: int = field(default=4, metadata={"static": True})
    whole_pages: bool = field(default=False, metadata={"static": True})  # no span starts or ends inside a page


class Heads(NamedTuple):
    """Of a model's attention, on one device."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    dtype: str


class Tiling(NamedTuple):
    """How a backend wants its work cut."""

    query_rows: int  # most rows in a line
    lines: int  # length of the work list
    state_rows: int
    parallel_lines: int = 1  # that fill the device. With one, keys are never split, and a state row is a query row


class Backend(DeltaKernels, Protocol):
    @property
    def name(self) -> str: ...

    def tiling(self, rows: int, heads: Heads, segments: int) -> Tiling:
        """For `rows` query rows that belong to at most `segments` requests."""

    def first_fold(self, state_rows: int, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        """Into a new state. Its rows that no line names may hold anything."""

    def fold(self, state: SoftmaxState, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState: ...

    def finish(
        self, state: SoftmaxState, merges: Int[Array, "rows fields"], dtype: Any
    ) -> Float[Array, "rows kv_heads group head_dim"]:
        """The attention output. A row that saw no key gets zeros."""

    def grouped_matmul(
        self, tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        """Each tile times its group's weights, in float32. Unused tiles cost nothing, and may give anything."""


def check_fold_shapes(state: SoftmaxState, queries: Array, sources: Sequence[Source], work: Array) -> None:
    """A kernel indexes by arithmetic, so arrays that do not agree would be misread and not refused."""
    heads, _, group, head_dim = queries.shape
    chex.assert_shape([state.maximum, state.total], (heads, None, group))
    chex.assert_shape(state.weighted, (*state.maximum.shape, head_dim))
    chex.assert_shape([source.pages for source in sources], (None, 2, heads, None, head_dim))
    chex.assert_shape([source.cells for source in sources if source.cells is not None], (heads, None))
    chex.assert_shape(work, (None, SPANS + 2 * len(sources)))
