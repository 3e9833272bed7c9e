"""Builds work lists and tree masks on the host."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from pallas_kernels.contract import FIRST_ROW, LAUNCH_SOURCES, MERGE_FIELDS, ROW_COUNT, SPANS, STATE_ROW, Tiling

_FEWEST_PAGES = 2  # that are worth a KV split of their own
_BALANCE = 1.7  # the most keys of a line against the mean. Cuts between pages add a little


def work_shape(tiling: Tiling, sources: int) -> tuple[int, int]:
    return tiling.lines, SPANS + 2 * sources


class Splits:
    """Each query block's lines and state rows, which it keeps through all the folds of a pass.

    The more keys a block has, the more lines share them. So a lone request fills a GPU, and so does one long history
    among many short ones.
    """

    def __init__(
        self, blocks: Int[np.ndarray, "blocks 2"], keys: Int[np.ndarray, "blocks"], tiling: Tiling, page_tokens: int
    ) -> None:
        """A block is its first row and row count. They lie end to end from row 0."""
        self._blocks = blocks
        self._tiling = tiling
        self._page_tokens = page_tokens
        rows = blocks[:, 1]
        self._counts = _split_counts(rows, keys, tiling, page_tokens)
        sizes = self._counts * rows
        self._state_rows = sizes.cumsum() - sizes
        self._block_of_line = np.repeat(np.arange(len(blocks)), self._counts)
        self._split_of_line = _ranks(self._counts)

    def work(self, spans: Int[np.ndarray, "blocks sources 2"], first: bool = False) -> Int[np.ndarray, "lines fields"]:
        """Gives each block its spans (first token, end token). The `first` fold needs even the lines with no keys."""
        owners = self._block_of_line
        work = np.zeros(work_shape(self._tiling, spans.shape[1]), np.int32)
        lines = work[: len(owners)]
        lines[:, FIRST_ROW:SPANS] = self._blocks[owners]
        lines[:, STATE_ROW] = self._state_rows[owners] + self._split_of_line * lines[:, ROW_COUNT]
        if len(owners) > len(self._blocks):
            spans = spans[owners]
            counts = self._counts[owners]
            for source in range(0, spans.shape[1], LAUNCH_SOURCES):  # so that each launch fills the device
                launched = spans[:, source : source + LAUNCH_SOURCES]
                launched[:] = _share(launched, self._split_of_line, counts, self._page_tokens)
        lines[:, SPANS:] = spans.reshape(len(owners), -1)
        if not first:
            lines[:, ROW_COUNT] *= (spans[..., 1] > spans[..., 0]).any(1)
        return work

    def merges(self, rows: int) -> Int[np.ndarray, "rows fields"]:
        counts = self._blocks[:, 1]
        merges = np.zeros((rows, MERGE_FIELDS), np.int32)
        live = merges[: counts.sum()]
        live[:] = np.repeat(np.column_stack([self._state_rows, counts, self._counts]), counts, axis=0)
        live[:, 0] += _ranks(counts)
        return merges


def _split_counts(
    rows: Int[np.ndarray, "blocks"], keys: Int[np.ndarray, "blocks"], tiling: Tiling, page_tokens: int
) -> Int[np.ndarray, "blocks"]:
    """Enough to fill the device, and then more while a line is much longer than the mean and there is room."""
    counts = np.ones(len(rows), np.int64)
    if tiling.parallel_lines == 1:
        return counts
    total = keys.sum()
    most = np.maximum(keys // (_FEWEST_PAGES * page_tokens), 1)
    line_keys = max(total / tiling.parallel_lines, 1)
    while True:
        finer = np.clip(np.rint(keys / line_keys), 1, most).astype(np.int64)
        if finer.sum() > tiling.lines or finer @ rows > tiling.state_rows:
            return counts
        counts = finer
        if (keys / counts).max() * counts.sum() <= _BALANCE * total or line_keys <= _FEWEST_PAGES * page_tokens:
            return counts
        line_keys *= 0.8


def _ranks(counts: Int[np.ndarray, "groups"]) -> Int[np.ndarray, "members"]:
    """Each member's place in its group."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - np.repeat(ends - counts, counts)


def _share(
    spans: Int[np.ndarray, "lines sources 2"],
    splits: Int[np.ndarray, "lines"],
    counts: Int[np.ndarray, "lines"],
    page_tokens: int,
) -> Int[np.ndarray, "lines sources 2"]:
    """Lays a block's spans end to end, cuts them between pages into equal runs, and gives each line its own."""
    first = spans[..., :1]
    end = spans[..., 1:]
    first_page = first // page_tokens
    pages = np.where(end > first, -(-end // page_tokens) - first_page, 0)
    pages_before = pages.cumsum(1) - pages
    cuts = pages.sum(1, keepdims=True) * (splits[:, None, None] + (0, 1)) // counts[:, None, None]
    return np.minimum(np.maximum((first_page + cuts - pages_before) * page_tokens, first), end)


def tree_intervals(parents: Sequence[int]) -> tuple[list[int], list[int]]:
    """Each node's `enter` (which is also its `order`) and `leave`. Parents come first; a root's parent is -1."""
    sizes = [1] * len(parents)
    for node in reversed(range(len(parents))):
        if parents[node] >= 0:
            sizes[parents[node]] += sizes[node]
    enter = []
    next_child = [0] * (len(parents) + 1)  # the last entry serves the roots
    for node, parent in enumerate(parents):
        enter.append(next_child[parent])
        next_child[parent] += sizes[node]
        next_child[node] = enter[node] + 1
    return enter, [start + size for start, size in zip(enter, sizes, strict=True)]
