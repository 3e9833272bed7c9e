"""Turns the requests of a pass into the integer arrays that direct it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import SINK_TOKENS, Chunk, History
from pallas_kernels import MERGE_FIELDS, Splits, work_shape
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.trees import tree_shape

Shapes = Sequence[tuple[int, ...]]
Flat = Int[Array | np.ndarray, "size"]


class Segment(NamedTuple):
    """One request's part of a pass: a tree of tokens that continues its history."""

    history: History
    tree: Proposal
    first_row: int  # in the frontier
    computed: int = 0  # leading nodes whose KV an earlier pass left there

    @property
    def num_tokens(self) -> int:
        return len(self.tree.tokens) - self.computed


class AttentionMetadata(NamedTuple):
    """What every layer needs. It is uploaded as one flat array."""

    tokens: Any  # [num_tokens]
    positions: Any  # [num_tokens]
    slot_mapping: Any  # [num_tokens]: the frontier row for each token's KV; negative for none
    order: Any  # [num_tokens], with `enter` and `leave` [frontier rows]: the tree mask
    enter: Any
    leave: Any
    page_table: Any
    work: Any  # over the pool and the frontier
    merges: Any  # [num_tokens, fields]


class QuantisedMetadata(NamedTuple):
    codes: Any  # [pages]: the slot in the pool at which each page's 4-bit codes start
    scales: Any  # [pages]
    work: Any  # over the copies and the exact first tokens


@functools.cache
def metadata_shapes(shape: PassShape) -> AttentionMetadata:
    tokens = (shape.num_tokens,)
    frontier = (shape.executor.frontier_pages * shape.executor.layout.page_tokens,)
    work = work_shape(shape.tiling, sources=2)
    merges = (shape.num_tokens, MERGE_FIELDS)
    return AttentionMetadata(tokens, tokens, tokens, tokens, frontier, frontier, (shape.table_pages(),), work, merges)


def quantised_shapes(shape: PassShape) -> QuantisedMetadata:
    layout = shape.executor.layout
    table = (shape.table_pages(pages_in_one=layout.page_tokens // layout.code_rows),)
    return QuantisedMetadata(table, table, work_shape(shape.tiling, sources=2))


def flat_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def unpack_metadata(flat: Flat, shape: PassShape) -> AttentionMetadata:
    return AttentionMetadata(*_split(flat, metadata_shapes(shape)))


def unpack_quantised(flat: Flat, shape: PassShape) -> QuantisedMetadata:
    return QuantisedMetadata(*_split(flat, quantised_shapes(shape)))


def lay_out(histories: Sequence[History], trees: Sequence[Proposal]) -> list[Segment]:
    """End to end, from the frontier's first row. A token then has the same row in the pass."""
    segments = []
    row = 0
    for history, tree in zip(histories, trees, strict=True):
        segments.append(Segment(history, tree, row))
        row += len(tree.tokens)
    return segments


def count_tokens(segments: Sequence[Segment]) -> int:
    return sum(segment.num_tokens for segment in segments)


class PassPlan:
    """The arrays of one pass. They share its cut of rows into query blocks, and of keys into KV splits."""

    def __init__(self, segments: Sequence[Segment], shape: PassShape, quantised: bool = False) -> None:
        self._segments = segments
        self._shape = shape
        self._layout = layout = shape.executor.layout
        self._offloaded = [segment.history.offloaded_chunks() for segment in segments]
        lengths = np.array([segment.history.length for segment in segments])
        self.streams = any(self._offloaded)
        offloaded_tokens = np.array(list(map(len, self._offloaded))) * layout.chunk_tokens
        self._resident_tokens = lengths - offloaded_tokens
        self._first_rows = np.array([segment.first_row for segment in segments])
        self._counts = np.array([segment.num_tokens for segment in segments])
        self._blocks, self._owners, seen = _query_blocks(self._counts, shape.tiling.query_rows)
        # No node sees a later one, so a block reads the frontier only as far as its own last row.
        self._frontier_tokens = seen + np.array([segment.computed for segment in segments])[self._owners]
        if not quantised:  # one fold reads no more than a transfer batch
            offloaded_tokens = np.minimum(offloaded_tokens, shape.large_batch * layout.chunk_tokens)
        keys = (self._resident_tokens + offloaded_tokens)[self._owners] + self._frontier_tokens
        self._splits = Splits(self._blocks, keys, shape.tiling, layout.page_tokens)

    def metadata(self) -> Int[np.ndarray, "size"]:
        flat = np.zeros(flat_size(metadata_shapes(self._shape)), np.int32)
        metadata = unpack_metadata(flat, self._shape)
        self._describe_tokens(metadata)
        page_tokens = self._layout.page_tokens
        page_counts = -(-self._resident_tokens // page_tokens)
        pages: list[int] = []
        for segment, count in zip(self._segments, page_counts.tolist(), strict=True):
            pages += segment.history.resident_pages()[:count]
        metadata.page_table[: len(pages)] = pages

        starts = np.column_stack([(page_counts.cumsum() - page_counts) * page_tokens, self._first_rows])[self._owners]
        sizes = np.column_stack([self._resident_tokens[self._owners], self._frontier_tokens])
        metadata.work[:] = self._splits.work(np.stack([starts, starts + sizes], -1), first=True)
        metadata.merges[:] = self._splits.merges(self._shape.num_tokens)
        return flat

    def quantised_metadata(self) -> Int[np.ndarray, "size"]:
        """Every offloaded chunk must have its 4-bit copy."""
        layout = self._layout
        flat = np.zeros(flat_size(quantised_shapes(self._shape)), np.int32)
        metadata = unpack_quantised(flat, self._shape)
        spans = []
        page = 0
        for chunks in self._offloaded:
            copies: list[Any] = [chunk.quantised for chunk in chunks]
            first_token = page * layout.page_tokens
            for copy in copies:
                metadata.codes[page : page + layout.chunk_pages] = copy.codes
                metadata.scales[page : page + layout.chunk_pages] = copy.scales
                page += layout.chunk_pages
            sinks = copies[0].sinks if copies else []
            sink_slot = sinks[0] if sinks else 0
            exact = SINK_TOKENS if sinks else 0
            spans.append([(first_token + exact, page * layout.page_tokens), (sink_slot, sink_slot + exact)])
        metadata.work[:] = self._splits.work(np.array(spans)[self._owners])
        return flat

    def transfer_work(self, batches: Sequence[Sequence[Chunk]]) -> list[Int[np.ndarray, "lines fields"]]:
        """For each transfer batch, the work list that reads it from a staging buffer."""
        readers: dict[Chunk, list[int]] = {}
        for owner, chunks in enumerate(self._offloaded):
            for chunk in chunks:
                readers.setdefault(chunk, []).append(owner)
        works = []
        for batch in batches:
            spans = np.zeros((len(self._segments), self._shape.large_batch, 2), np.int32)
            for slot, chunk in enumerate(batch):
                spans[readers[chunk], slot, 1] = self._layout.chunk_tokens
            works.append(self._splits.work(spans[self._owners]))
        return works

    def _describe_tokens(self, metadata: AttentionMetadata) -> None:
        """In lists, since NumPy takes longer over a few values than Python does."""
        tokens: list[int] = []
        depths: list[int] = []
        enter: list[int] = []
        leave: list[int] = []
        for segment in self._segments:
            tree = tree_shape(segment.tree.parents)
            tokens += segment.tree.tokens
            depths += tree.depths
            enter += tree.enter
            leave += tree.leave
        facts = [(len(tree.tokens), history.length, computed) for history, tree, _, computed in self._segments]
        sizes, lengths, computed = np.array(facts).T
        owners = np.repeat(np.arange(len(sizes)), sizes)
        nodes = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
        slots = self._first_rows[owners] + nodes
        columns = np.array([tokens, depths, enter, leave])
        columns[1] += lengths[owners]
        metadata.enter[slots], metadata.leave[slots] = columns[2:]

        new = nodes >= computed[owners]
        count = self._counts.sum()
        metadata.tokens[:count], metadata.positions[:count], metadata.order[:count] = columns[:3, new]
        metadata.slot_mapping[:count] = slots[new]
        metadata.slot_mapping[count:] = -1


def _split(flat: Flat, shapes: Shapes) -> list[Any]:
    parts = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        parts.append(flat[start:end].reshape(shape))
        start = end
    return parts


def _query_blocks(counts: Int[np.ndarray, "segments"], size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each block's first row and row count; its segment; and that segment's rows as far as the block's end."""
    blocks = -(-counts // size)
    owners = np.repeat(np.arange(len(counts)), blocks)
    before = (np.arange(len(owners)) - (blocks.cumsum() - blocks)[owners]) * size
    rows = np.minimum(counts[owners] - before, size)
    return np.column_stack([rows.cumsum() - rows, rows]), owners, before + rows
