"""Builds work lists and tree masks on the host."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from pallas_kernels.contract import FIRST_ROW, KV_SPLIT, SPANS, Tiling


def work_shape(tiling: Tiling, sources: int) -> tuple[int, int]:
    return tiling.lines, SPANS + 2 * sources


def plan_work(
    blocks: Int[np.ndarray, "blocks 2"], spans: Int[np.ndarray, "blocks sources 2"], tiling: Tiling, page_tokens: int
) -> Int[np.ndarray, "lines fields"]:
    """Gives each query block (first row, row count) its spans (first token, end token) of the sources.

    The fewer the blocks, the more splits share each one's pages, so that a single request fills a GPU.
    """
    work = np.zeros(work_shape(tiling, spans.shape[1]), np.int32)
    reads = (spans[..., 1] > spans[..., 0]).any(1)
    blocks, spans = blocks[reads], spans[reads]
    if not len(blocks):
        return work
    kv_splits = min(tiling.kv_splits, tiling.lines // len(blocks))
    lines = work[: len(blocks) * kv_splits].reshape(len(blocks), kv_splits, -1)
    lines[..., KV_SPLIT] = np.arange(kv_splits)
    lines[..., FIRST_ROW:SPANS] = blocks[:, None]
    lines[..., SPANS:] = (_split(spans, kv_splits, page_tokens) if kv_splits > 1 else spans).reshape(
        len(blocks), kv_splits, -1
    )
    return work


def _split(
    spans: Int[np.ndarray, "blocks sources 2"], kv_splits: int, page_tokens: int
) -> Int[np.ndarray, "blocks kv_splits sources 2"]:
    """Lays each block's spans end to end and cuts them, between pages, into equal runs."""
    first, end = spans[:, None, :, 0], spans[:, None, :, 1]
    first_page = first // page_tokens
    pages = np.where(end > first, -(-end // page_tokens) - first_page, 0)
    pages_before = pages.cumsum(-1) - pages
    cuts = pages.sum(-1, keepdims=True) * np.arange(kv_splits + 1)[:, None] // kv_splits
    edges = np.clip((first_page + cuts - pages_before) * page_tokens, first, end)
    return np.stack([edges[:, :-1], edges[:, 1:]], -1)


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
