"""Builds the plan of a pass on the host."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from pallas_kernels.delta_net.contract import Line

Column = Int[np.ndarray, "segments"]
NodeColumn = Int[np.ndarray, "nodes"]
PathColumn = Int[np.ndarray, "paths"]
Paths = Int[np.ndarray, "paths taps-1"]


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
    """It is uploaded as one flat array. All zeros is a pass of nothing but padding.

    A tap is a row in the table of the convolution's inputs: the pass's own, each line's window, and then `recalled`.
    """

    lines: Any  # [requests, fields]
    enter: Any  # [rows], with `leave`
    leave: Any
    recalled: Any  # [most that a pass can have]: the frontier rows of earlier passes that the convolution reads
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
    end = np.where(segments.writes, 0, segments.first_rows + segments.sizes).max()
    if end > len(plan.enter):
        raise ValueError(f"The trees reach row {end} of the recurrence's frontier, which has {len(plan.enter)}.")
    counts = segments.sizes - segments.computed
    assert counts.all()
    line = Line(
        slot=segments.slots,
        fresh=segments.fresh,
        first_row=segments.first_rows,
        size=counts,
        first_token=counts.cumsum() - counts,
        computed=segments.computed,
        writes=segments.writes,
    )
    lay_out(plan.lines, line)

    firsts = segments.sizes.cumsum() - segments.sizes
    owners = np.arange(len(counts)).repeat(segments.sizes)
    nodes = np.arange(len(owners)) - firsts[owners]
    rows = segments.first_rows[owners] + nodes
    in_tree = np.logical_not(segments.writes)[owners]
    plan.enter[rows[in_tree]] = segments.enter[in_tree]
    plan.leave[rows[in_tree]] = segments.leave[in_tree]

    new = nodes >= segments.computed[owners]
    (tree_tokens,) = in_tree[new].nonzero()
    plan.tree_tokens[: len(tree_tokens)] = tree_tokens
    plan.tree_rows[: len(tree_tokens)] = rows[new & in_tree] + 1

    # A path ends in each token's parent, and in each run's last token.
    (runs,) = np.nonzero(segments.writes)
    path_owners = np.concatenate([owners[new], runs])
    last_nodes = np.concatenate([segments.parents[new], segments.sizes[runs] - 1])
    paths = _paths(segments.parents, firsts[path_owners], last_nodes, plan.taps.shape[1])
    taps = _taps(plan, line, path_owners, paths)
    tokens = counts.sum()
    plan.taps[:tokens] = taps[:tokens]
    plan.windows[runs] = taps[tokens:]


def _paths(parents: NodeColumn, firsts: PathColumn, last: PathColumn, length: int) -> Paths:
    """A negative node is a committed token, counted from the window's end."""
    paths = np.empty((len(last), length), np.int64)
    for tap in reversed(range(length)):
        paths[:, tap] = last
        last = np.where(last < 0, last - 1, parents[firsts + np.maximum(last, 0)])
    return paths


def _taps(plan: Plan, line: Line, owners: PathColumn, paths: Paths) -> Paths:
    """Also lists the frontier rows that they recall."""
    num_tokens, length = plan.taps.shape
    lines = owners[:, None]
    past_computed = paths - line.computed[lines]
    taps = np.where(paths < 0, num_tokens + (lines + 1) * length + paths, line.first_token[lines] + past_computed)
    earlier = (paths >= 0) & (past_computed < 0)
    if earlier.any():
        rows, places = np.unique((line.first_row[lines] + paths)[earlier], return_inverse=True)
        plan.recalled[: len(rows)] = rows
        taps[earlier] = num_tokens + plan.windows.size + places
    return taps
