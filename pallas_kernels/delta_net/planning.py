"""Builds the plan of a pass on the host."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from pallas_kernels.delta_net.contract import Line

Column = Int[np.ndarray, "segments"]
NodeColumn = Int[np.ndarray, "nodes"]

# Where an input to the convolution lies. A tap is `row * SOURCES + source`. Windows' rows count through all slots.
SOURCES = 4
ZEROS, PASS, FRONTIER, WINDOW = range(SOURCES)


class Segments(NamedTuple):
    """The requests of a pass, as columns. Their nodes that are not yet computed are its rows, end to end."""

    slots: Column
    fresh: Bool[np.ndarray, "segments"]  # the slot reads as zeros
    writes: Bool[np.ndarray, "segments"]  # a run: a chain that goes straight into the slot, and needs no frontier
    sizes: Column  # in nodes
    computed: Column  # leading nodes that an earlier pass left in the frontier
    first_rows: Column  # in the frontier
    parents: NodeColumn  # within the tree, and before their children. A root's is -1
    enter: NodeColumn  # with `leave`, as `tree_intervals` gives them for each tree
    leave: NodeColumn


class Plan(NamedTuple):
    """It is uploaded as one flat array. All zeros is a pass of nothing but padding."""

    lines: Any  # [requests, fields]
    enter: Any  # [rows], with `leave`
    leave: Any
    taps: Any  # [num_tokens, taps - 1]: each token's ancestors, oldest first
    windows: Any  # [requests, taps - 1]: the taps of a token that would follow each run
    tree_tokens: Any  # [most that a pass can have]: the tokens of trees
    tree_rows: Any  # likewise: one past the frontier row of each, or 0


def lay_out(lines: Int[np.ndarray, "requests fields"], line: Line) -> None:
    """`line` has a column in each field."""
    for field, column in enumerate(line):
        lines[: len(line.slot), field] = column


def fill_plan(plan: Plan, segments: Segments) -> None:
    """The plan starts as zeros."""
    nodes = _Nodes(segments, frontier_rows=len(plan.enter), window_rows=plan.taps.shape[1])
    line = Line(
        slot=segments.slots,
        fresh=segments.fresh,
        first_row=segments.first_rows,
        size=segments.sizes - segments.computed,
        first_token=nodes.first_tokens,
        computed=segments.computed,
        writes=segments.writes,
    )
    lay_out(plan.lines, line)

    in_tree = np.logical_not(segments.writes)[nodes.owners]
    rows = segments.first_rows[nodes.owners] + nodes.indices
    plan.enter[rows[in_tree]] = segments.enter[in_tree]
    plan.leave[rows[in_tree]] = segments.leave[in_tree]

    new = nodes.indices >= segments.computed[nodes.owners]
    (tree_tokens,) = in_tree[new].nonzero()
    plan.tree_tokens[: len(tree_tokens)] = tree_tokens
    plan.tree_rows[: len(tree_tokens)] = rows[new & in_tree] + 1

    parents = segments.parents[new]
    plan.taps[: len(parents)] = nodes.taps(nodes.owners[new], parents)
    (runs,) = np.nonzero(segments.writes)
    if len(runs):
        plan.windows[runs] = nodes.taps(runs, segments.sizes[runs] - 1)


class _Nodes:
    """A negative node is a committed token, counted from the window's end."""

    def __init__(self, segments: Segments, frontier_rows: int, window_rows: int) -> None:
        ends = np.where(segments.writes, 0, segments.first_rows + segments.sizes)
        if ends.max() > frontier_rows:
            raise ValueError(f"The trees reach row {ends.max()} of the recurrence's frontier, of {frontier_rows}.")
        counts = segments.sizes - segments.computed
        assert counts.all()
        self._segments = segments
        self._window_rows = window_rows
        self._firsts = segments.sizes.cumsum() - segments.sizes
        self.first_tokens = counts.cumsum() - counts
        self.owners = np.arange(len(counts)).repeat(segments.sizes)
        self.indices = np.arange(len(self.owners)) - self._firsts[self.owners]

    def taps(self, owners: Int[np.ndarray, "tokens"], last: Int[np.ndarray, "tokens"]) -> np.ndarray:
        """Of the paths that end in these nodes."""
        segments = self._segments
        firsts = self._firsts[owners]
        paths = np.empty((self._window_rows, len(last)), np.int64)
        for tap in reversed(range(self._window_rows)):
            paths[tap] = last
            last = np.where(last < 0, last - 1, segments.parents[firsts + np.maximum(last, 0)])

        computed = segments.computed[owners]
        in_pass = (self.first_tokens[owners] + paths - computed) * SOURCES + PASS
        in_frontier = (segments.first_rows[owners] + paths) * SOURCES + FRONTIER
        in_window = ((segments.slots[owners] + 1) * self._window_rows + paths) * SOURCES + WINDOW
        committed = np.where(segments.fresh[owners], ZEROS, in_window)
        return np.where(paths >= computed, in_pass, np.where(paths >= 0, in_frontier, committed)).T
