"""Turns the requests of a pass into the integer arrays that direct it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import SINK_TOKENS, Chunk, History
from pallas_kernels import plan_work, tree_intervals, work_shape
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.shapes import PassShape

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


class QuantisedMetadata(NamedTuple):
    codes: Any  # [pages]: the slot in the pool at which each page's 4-bit codes start
    scales: Any  # [pages]
    work: Any  # over the copies and the exact first tokens


def metadata_shapes(shape: PassShape) -> AttentionMetadata:
    tokens = (shape.num_tokens,)
    frontier = (shape.executor.frontier_pages * shape.executor.layout.page_tokens,)
    work = work_shape(shape.tiling, sources=2)
    return AttentionMetadata(tokens, tokens, tokens, tokens, frontier, frontier, (shape.table_pages(),), work)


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


def build_metadata(segments: Sequence[Segment], shape: PassShape) -> Int[np.ndarray, "size"]:
    layout = shape.executor.layout
    flat = np.zeros(flat_size(metadata_shapes(shape)), np.int32)
    metadata = unpack_metadata(flat, shape)
    metadata.slot_mapping[:] = -1
    row = 0
    page = 0
    bounds = []
    for segment in segments:
        history, tree, first_row, computed = segment
        new = slice(row, row + segment.num_tokens)
        nodes = slice(first_row, first_row + len(tree.tokens))
        metadata.tokens[new] = tree.tokens[computed:]
        metadata.positions[new] = _positions(tree, history.length)[computed:]
        metadata.slot_mapping[new] = np.arange(first_row + computed, nodes.stop)
        metadata.enter[nodes], metadata.leave[nodes] = tree_intervals(tree.parents)
        metadata.order[new] = metadata.enter[nodes][computed:]

        resident_tokens = history.length - len(history.offloaded_chunks()) * layout.chunk_tokens
        pages = layout.pages_for(resident_tokens)
        metadata.page_table[page : page + pages] = history.resident_pages()[:pages]
        first_token = page * layout.page_tokens
        bounds.append((first_token, first_token + resident_tokens, first_row))
        row = new.stop
        page += pages

    blocks, owners = _query_blocks(segments, shape)
    # No node sees a later one, so a block reads the frontier only as far as its own last row.
    frontier_ends = metadata.slot_mapping[blocks.sum(1) - 1] + 1
    spans = np.column_stack([np.array(bounds)[owners], frontier_ends]).reshape(-1, 2, 2)
    metadata.work[:] = plan_work(blocks, spans, shape.tiling, layout.page_tokens)
    return flat


def build_quantised(segments: Sequence[Segment], shape: PassShape) -> Int[np.ndarray, "size"]:
    """Every offloaded chunk must have its 4-bit copy."""
    layout = shape.executor.layout
    flat = np.zeros(flat_size(quantised_shapes(shape)), np.int32)
    metadata = unpack_quantised(flat, shape)
    spans = []
    page = 0
    for segment in segments:
        copies: list[Any] = [chunk.quantised for chunk in segment.history.offloaded_chunks()]
        first_token = page * layout.page_tokens
        for copy in copies:
            metadata.codes[page : page + layout.chunk_pages] = copy.codes
            metadata.scales[page : page + layout.chunk_pages] = copy.scales
            page += layout.chunk_pages
        sinks = copies[0].sinks if copies else []
        sink_slot = sinks[0] if sinks else 0
        exact = SINK_TOKENS if sinks else 0
        spans.append([(first_token + exact, page * layout.page_tokens), (sink_slot, sink_slot + exact)])
    blocks, owners = _query_blocks(segments, shape)
    metadata.work[:] = plan_work(blocks, np.array(spans)[owners], shape.tiling, layout.page_tokens)
    return flat


def build_transfer_work(
    segments: Sequence[Segment], batches: Sequence[Sequence[Chunk]], shape: PassShape
) -> list[Int[np.ndarray, "lines fields"]]:
    """For each transfer batch, the work list that reads it from a staging buffer."""
    if not batches:
        return []
    layout = shape.executor.layout
    blocks, owners = _query_blocks(segments, shape)
    held = [set(segment.history.chunks) for segment in segments]
    works = []
    for chunks in batches:
        spans = np.zeros((len(segments), shape.executor.staging_slots, 2), np.int32)
        for slot, chunk in enumerate(chunks):
            spans[[chunk in own for own in held], slot, 1] = layout.chunk_tokens
        works.append(plan_work(blocks, spans[owners], shape.tiling, layout.page_tokens))
    return works


def _split(flat: Flat, shapes: Shapes) -> list[Any]:
    parts = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        parts.append(flat[start:end].reshape(shape))
        start = end
    return parts


def _positions(tree: Proposal, first: int) -> list[int]:
    positions: list[int] = []
    for parent in tree.parents:
        positions.append(first if parent < 0 else positions[parent] + 1)
    return positions


def _query_blocks(segments: Sequence[Segment], shape: PassShape) -> tuple[Int[np.ndarray, "blocks 2"], list[int]]:
    """Each block's first row and row count, and the segment that it belongs to."""
    size = shape.tiling.query_rows
    blocks = []
    owners = []
    start = 0
    for owner, segment in enumerate(segments):
        end = start + segment.num_tokens
        for first in range(start, end, size):
            blocks.append((first, min(size, end - first)))
            owners.append(owner)
        start = end
    return np.array(blocks), owners
