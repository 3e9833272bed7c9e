"""What every attention backend does.

A call folds some sources of keys and values into a softmax state, as a work list directs. Each line of the list is

    KV split, first row, row count, then (first token, end token) for each source

and folds those tokens into those query rows of that split. No two lines of a call share both a split and a row, so
they can run at once. A line with no rows is padding. Tokens outside a line's spans may hold anything, even NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import chex
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.state import SoftmaxState

KV_SPLIT, FIRST_ROW, ROW_COUNT, SPANS = range(4)


class TreeMask(NamedTuple):
    """Which keys a query sees, in space linear in their number: those with `enter <= order < leave`.

    With nodes numbered depth first, that is a node's ancestors and itself. A causal mask is the tree of one branch.
    """

    order: Int[Array, "rows"]
    enter: Int[Array, "tokens"]
    leave: Int[Array, "tokens"]


class Source(NamedTuple):
    """Keys (0) and values (1) in pages, as the queries' dtype or as integers that hold its bits.

    With `scales`, the logical pages are 4-bit copies (see `quantised_kv`). Both tables then hold slots, each of
    which is `page * page_tokens + row`: where a copy's codes start, and where its scales do.
    """

    pages: Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]
    page_table: Int[Array, "logical_pages"] | None = None  # without one, spans count the pages as they lie
    mask: TreeMask | None = None
    scales: Int[Array, "logical_pages"] | None = None


class Tiling(NamedTuple):
    """How a backend wants its work cut."""

    query_rows: int  # most rows in a line
    kv_splits: int  # most ways that the keys of one row are split
    lines: int  # length of the work list


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def tiling(self, rows: int, group: int, segments: int, fewest_rows: int | None = None) -> Tiling:
        """For `rows` query rows that belong to at most `segments` requests.

        One request of `fewest_rows`, by default just over half of them, should still fill the device.
        """

    def fold(
        self,
        state: SoftmaxState,
        queries: Float[Array, "kv_heads rows group head_dim"],
        sources: Sequence[Source],
        work: Int[Array, "lines fields"],
    ) -> SoftmaxState: ...

    def grouped_matmul(
        self, tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        """Each tile times its group's weights, in float32. Unused tiles cost nothing, and may give anything."""


def check_fold_shapes(state: SoftmaxState, queries: Array, sources: Sequence[Source], work: Array) -> None:
    """A kernel indexes by arithmetic, so arrays that do not agree would be misread and not refused."""
    heads, rows, group, head_dim = queries.shape
    chex.assert_shape([state.maximum, state.total], (None, heads, rows, group))
    chex.assert_shape(state.weighted, (len(state.maximum), heads, rows, group, head_dim))
    chex.assert_shape([source.pages for source in sources], (None, 2, heads, None, head_dim))
    chex.assert_shape(work, (None, SPANS + 2 * len(sources)))
