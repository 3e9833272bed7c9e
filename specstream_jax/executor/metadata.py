"""Turns the requests of a pass into the integer arrays that direct it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import SINK_TOKENS, Chunk, Directory, History
from pallas_kernels import MERGE_FIELDS, Splits, work_shape
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.forest import Forest
from specstream_jax.executor.shapes import PassShape

Shapes = tuple[tuple[int, ...], ...]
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


class Segments(NamedTuple):
    """Those of a whole pass, as columns."""

    histories: Sequence[History]
    forest: Forest
    first_rows: Int[np.ndarray, "segments"]
    computed: Int[np.ndarray, "segments"]
    held: bool = False  # their rows were set aside for drafting
    certain: bool | Sequence[bool] = False  # which will be committed whole, whatever is sampled

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Segments":
        histories, trees, first_rows, computed = zip(*segments, strict=True)
        return cls(histories, Forest.of(trees), np.array(first_rows), np.array(computed), held=True)

    @classmethod
    def end_to_end(cls, histories: Sequence[History], forest: Forest) -> "Segments":
        """From the frontier's first row. A token then has the same row in the pass."""
        return cls(histories, forest, forest.firsts, np.zeros_like(forest.firsts))

    @property
    def counts(self) -> Int[np.ndarray, "segments"]:
        """Of the tokens to compute."""
        return self.forest.sizes - self.computed

    @property
    def new_nodes(self) -> Int[np.ndarray, "rows"]:
        """The places in the forest of the pass's rows."""
        return (self.forest.nodes >= self.computed[self.forest.owners]).nonzero()[0]

    @property
    def provisional(self) -> Int[np.ndarray, "segments"]:
        """The nodes that may yet be rejected, or that go with such nodes."""
        return np.where(self.certain, 0, self.forest.sizes)

    @property
    def streamed(self) -> bool:
        return any(history.offloaded_chunks() for history in self.histories if history.chunks)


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
    chunks: Any  # [table_chunks]: the ids that the draft copy has for each request's offloaded chunks
    work: Any  # over the pages of those, and the exact first tokens


@functools.cache
def metadata_shapes(shape: PassShape) -> AttentionMetadata:
    tokens = (shape.num_tokens,)
    frontier = (shape.executor.frontier_pages * shape.executor.layout.page_tokens,)
    work = work_shape(shape.tiling, sources=2)
    merges = (shape.num_tokens, MERGE_FIELDS)
    return AttentionMetadata(tokens, tokens, tokens, tokens, frontier, frontier, (shape.table_pages,), work, merges)


def quantised_shapes(shape: PassShape) -> QuantisedMetadata:
    return QuantisedMetadata((shape.table_chunks,), work_shape(shape.tiling, sources=2))


def flat_size(shapes: Shapes) -> int:
    return _parts(shapes)[-1].stop


def unpack_metadata(flat: Flat, shape: PassShape) -> AttentionMetadata:
    return AttentionMetadata(*_split(flat, metadata_shapes(shape)))


def unpack_quantised(flat: Flat, shape: PassShape) -> QuantisedMetadata:
    return QuantisedMetadata(*_split(flat, quantised_shapes(shape)))


def lay_out(histories: Sequence[History], trees: Sequence[Proposal]) -> Segments:
    return Segments.end_to_end(histories, Forest.of(trees))


def count_tokens(segments: Segments) -> int:
    return int(segments.counts.sum())


class PassPlan:
    """The arrays of one pass. They share its cut of rows into query blocks, and of keys into KV splits."""

    def __init__(self, segments: Segments, shape: PassShape, quantised: bool = False) -> None:
        self._segments = segments
        self._shape = shape
        self._layout = layout = shape.executor.layout
        histories = segments.histories
        self._offloaded = [history.offloaded_chunks() if history.chunks else [] for history in histories]
        self.streams = any(self._offloaded)
        self.lengths = np.array([history.length for history in histories])
        offloaded_tokens = np.fromiter(map(len, self._offloaded), np.int64) * layout.chunk_tokens
        self._resident_tokens = self.lengths - offloaded_tokens

        # With the pages that are only reserved, so that the commit can use the same table.
        pages = [history.resident_pages() if history.chunks else history.pages for history in histories]
        page_counts = np.fromiter(map(len, pages), np.int64)
        self._page_table = np.fromiter(itertools.chain.from_iterable(pages), np.int32)
        self._first_tokens = (page_counts.cumsum() - page_counts) * layout.page_tokens

        self._blocks, self._owners, seen = _query_blocks(segments.counts, shape.tiling.query_rows)
        # No node sees a later one, so a block reads the frontier only as far as its own last row.
        self._frontier_tokens = seen + segments.computed[self._owners]
        if not quantised:  # one fold reads no more than a transfer batch
            offloaded_tokens = np.minimum(offloaded_tokens, shape.large_batch * layout.chunk_tokens)
        keys = (self._resident_tokens + offloaded_tokens)[self._owners] + self._frontier_tokens
        self._splits = Splits(self._blocks, keys, shape.tiling, layout.page_tokens)

    def metadata(self) -> Int[np.ndarray, "size"]:
        flat = np.zeros(flat_size(metadata_shapes(self._shape)), np.int32)
        metadata = unpack_metadata(flat, self._shape)
        self._describe_tokens(metadata)
        metadata.page_table[: len(self._page_table)] = self._page_table
        owners = self._owners
        spans = np.empty((len(owners), 2, 2), np.int64)
        spans[:, 0] = self._first_tokens[owners, None]
        spans[:, 1] = self._segments.first_rows[owners, None]
        spans[:, 0, 1] += self._resident_tokens[owners]
        spans[:, 1, 1] += self._frontier_tokens
        metadata.work[:] = self._splits.work(spans, first=True)
        metadata.merges[:] = self._splits.merges(self._shape.num_tokens)
        return flat

    def pool_slots(self, owners: Int[np.ndarray, "tokens"], depths: Int[np.ndarray, "tokens"]) -> np.ndarray:
        """Where tokens go that lie so far past the ends of these segments' histories, in reserved room."""
        page_tokens = self._layout.page_tokens
        pages, offsets = np.divmod((self._first_tokens + self._resident_tokens)[owners] + depths, page_tokens)
        return self._page_table[pages] * page_tokens + offsets

    def quantised_metadata(self, directory: Directory) -> Int[np.ndarray, "size"]:
        """The copy must cover every history."""
        chunk_tokens = self._layout.chunk_tokens
        flat = np.zeros(flat_size(quantised_shapes(self._shape)), np.int32)
        metadata = unpack_quantised(flat, self._shape)
        metadata.chunks[:] = -1
        spans = []
        first = 0
        for chunks in self._offloaded:
            end = first + len(chunks)
            metadata.chunks[first:end] = [directory.listed[chunk].id for chunk in chunks]
            sinks = directory.listed[chunks[0]].sinks
            exact = SINK_TOKENS if sinks >= 0 else 0
            sink_slot = max(sinks, 0)
            spans.append([(first * chunk_tokens + exact, end * chunk_tokens), (sink_slot, sink_slot + exact)])
            first = end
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
            spans = np.zeros((len(self.lengths), self._shape.large_batch, 2), np.int32)
            for slot, chunk in enumerate(batch):
                spans[readers[chunk], slot, 1] = self._layout.chunk_tokens
            works.append(self._splits.work(spans[self._owners]))
        return works

    def _describe_tokens(self, metadata: AttentionMetadata) -> None:
        segments = self._segments
        forest = segments.forest
        slots = segments.first_rows[forest.owners] + forest.nodes
        metadata.enter[slots] = forest.enter
        metadata.leave[slots] = forest.leave
        new = segments.new_nodes
        rows = slice(len(new))
        metadata.tokens[rows] = forest.tokens[new]
        metadata.positions[rows] = (self.lengths[forest.owners] + forest.depths)[new]
        metadata.order[rows] = forest.enter[new]
        metadata.slot_mapping[rows] = slots[new]
        metadata.slot_mapping[len(new) :] = -1


def _split(flat: Flat, shapes: Shapes) -> list[Any]:
    return [flat[part].reshape(shape) for part, shape in zip(_parts(shapes), shapes, strict=True)]


@functools.cache
def _parts(shapes: Shapes) -> list[slice]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return list(map(slice, [0, *ends], ends))


def _query_blocks(counts: Int[np.ndarray, "segments"], size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each block's first row and row count; its segment; and that segment's rows as far as the block's end."""
    if counts.max() <= size:  # as in most decoding rounds
        return np.array([counts.cumsum() - counts, counts]).T, np.arange(len(counts)), counts
    blocks = -(-counts // size)
    owners = np.repeat(np.arange(len(counts)), blocks)
    before = (np.arange(len(owners)) - (blocks.cumsum() - blocks)[owners]) * size
    rows = np.minimum(counts[owners] - before, size)
    return np.column_stack([rows.cumsum() - rows, rows]), owners, before + rows
