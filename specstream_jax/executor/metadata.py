"""Turns the requests of a forward pass into the integer arrays that direct it."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import SINK_TOKENS, Chunk, History
from pallas_kernels import plan_work, tree_intervals, work_shape
from specstream_jax.executor.shapes import RunnerShape

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Segment:
    """One request's part of a pass: a tree of tokens that continues its history. Parents precede their children."""

    history: History
    tokens: Sequence[int]
    parents: Sequence[int]
    place: int  # the frontier row of its first node
    known: int = 0  # leading nodes whose KV an earlier pass left in the frontier

    @classmethod
    def chain(cls, history: History, tokens: Sequence[int], place: int) -> "Segment":
        return cls(history, tokens, range(-1, len(tokens) - 1), place)

    @property
    def rows(self) -> int:
        return len(self.tokens) - self.known


class Plan(NamedTuple):
    """What every layer needs. It is uploaded as one flat array."""

    tokens: Any  # [rows]
    positions: Any  # [rows]
    places: Any  # [rows]: where each row's KV goes in the frontier; negative for none
    order: Any  # [rows], with `enter` and `leave` [frontier rows]: the tree mask
    enter: Any
    leave: Any
    page_table: Any
    work: Any  # over the pool and the frontier


class Transfer(NamedTuple):
    """A transfer batch: the chunks for the first slots of a staging buffer, and the work list that reads them."""

    chunks: list[Chunk]
    work: Any

    @property
    def form(self) -> tuple[int, bool]:
        """Of the programs that can copy it."""
        return len(self.chunks), self.chunks[0].raw


def plan_shapes(shape: RunnerShape, rows: int) -> Plan:
    frontier = (shape.frontier_pages * shape.layout.page_tokens,)
    work = work_shape(shape.tiling(rows), sources=2)
    return Plan((rows,), (rows,), (rows,), (rows,), frontier, frontier, (shape.table_pages(rows),), work)


def coarse_plan_shapes(shape: RunnerShape, rows: int) -> Shapes:
    """The places of the 4-bit copies' codes and of their scales, and the work list over them and the sinks."""
    table = (shape.table_pages(rows, pages_in_one=shape.layout.page_tokens // shape.layout.code_rows),)
    return table, table, work_shape(shape.tiling(rows), sources=2)


def flat_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def split_plan(flat: Int[Array | np.ndarray, "size"], shapes: Shapes) -> list[Any]:
    ends = itertools.accumulate(map(math.prod, shapes))
    return [flat[end - math.prod(part) : end].reshape(part) for part, end in zip(shapes, ends, strict=True)]


def unpack_plan(flat: Int[Array | np.ndarray, "size"], shape: RunnerShape, rows: int) -> Plan:
    return Plan(*split_plan(flat, plan_shapes(shape, rows)))


def plan_pass(segments: Sequence[Segment], shape: RunnerShape, rows: int) -> Int[np.ndarray, "size"]:
    flat = np.zeros(flat_size(plan_shapes(shape, rows)), np.int32)
    plan, layout = unpack_plan(flat, shape, rows), shape.layout
    plan.places[:] = -1
    row = page = 0
    bounds = []
    for segment in segments:
        new, nodes = slice(row, row + segment.rows), slice(segment.place, segment.place + len(segment.tokens))
        plan.tokens[new] = segment.tokens[segment.known :]
        plan.positions[new] = _positions(segment)[segment.known :]
        plan.places[new] = np.arange(nodes.start + segment.known, nodes.stop)
        plan.enter[nodes], plan.leave[nodes] = tree_intervals(segment.parents)
        plan.order[new] = plan.enter[nodes][segment.known :]
        resident = segment.history.length - len(segment.history.offloaded_chunks()) * layout.chunk_tokens
        pages = layout.pages_for(resident)
        plan.page_table[page : page + pages] = segment.history.resident_pages()[:pages]
        bounds.append((page * layout.page_tokens, page * layout.page_tokens + resident, segment.place))
        row, page = new.stop, page + pages

    blocks, owners = _query_blocks(segments, shape, rows)
    # No node sees a later one, so a block reads the frontier only as far as its own last row.
    frontier_ends = plan.places[blocks.sum(1) - 1] + 1
    spans = np.column_stack([np.array(bounds)[owners], frontier_ends]).reshape(-1, 2, 2)
    plan.work[:] = plan_work(blocks, spans, shape.tiling(rows), layout.page_tokens)
    return flat


def plan_coarse(segments: Sequence[Segment], shape: RunnerShape, rows: int) -> Int[np.ndarray, "size"]:
    """Every offloaded chunk must have its 4-bit copy."""
    shapes, page_tokens = coarse_plan_shapes(shape, rows), shape.layout.page_tokens
    flat = np.zeros(flat_size(shapes), np.int32)
    (codes, scales, work), spans, end = split_plan(flat, shapes), [], 0
    for segment in segments:
        copies: list[Any] = [chunk.quantised for chunk in segment.history.offloaded_chunks()]
        start, end = end, end + len(copies) * shape.layout.chunk_pages
        codes[start:end] = [place for copy in copies for place in copy.codes]
        scales[start:end] = [place for copy in copies for place in copy.scales]
        sinks, exact = (copies[0].sinks[0], SINK_TOKENS) if copies and copies[0].sinks else (0, 0)
        spans.append([(start * page_tokens + exact, end * page_tokens), (sinks, sinks + exact)])
    blocks, owners = _query_blocks(segments, shape, rows)
    work[:] = plan_work(blocks, np.array(spans)[owners], shape.tiling(rows), page_tokens)
    return flat


def cohorts(segments: Sequence[Segment], slots: int) -> list[list[Chunk]]:
    """Fills transfer batches with the offloaded chunks of any requests. A chunk that several share crosses once."""
    return batch_chunks(dict.fromkeys(chunk for part in segments for chunk in part.history.offloaded_chunks()), slots)


def batch_chunks(chunks: Collection[Chunk], slots: int) -> list[list[Chunk]]:
    """The rare chunk that could not be packed travels alone, so that few programs are needed for it."""
    usual = [chunk for chunk in chunks if not chunk.raw]
    batches = [usual[first : first + slots] for first in range(0, len(usual), slots or 1)]
    return batches + [[chunk] for chunk in chunks if chunk.raw]


def plan_transfers(
    segments: Sequence[Segment], batches: Sequence[list[Chunk]], shape: RunnerShape, rows: int
) -> list[Transfer]:
    blocks, owners = _query_blocks(segments, shape, rows)
    held = [set(segment.history.chunks) for segment in segments]
    transfers = []
    for chunks in batches:
        spans = np.zeros((len(segments), shape.staging_slots, 2), np.int32)
        spans[:, : len(chunks), 1] = [[shape.layout.chunk_tokens * (chunk in own) for chunk in chunks] for own in held]
        transfers.append(
            Transfer(chunks, plan_work(blocks, spans[owners], shape.tiling(rows), shape.layout.page_tokens))
        )
    return transfers


def _positions(segment: Segment) -> list[int]:
    positions: list[int] = []
    for parent in segment.parents:
        positions.append(segment.history.length if parent < 0 else positions[parent] + 1)
    return positions


def _query_blocks(
    segments: Sequence[Segment], shape: RunnerShape, rows: int
) -> tuple[Int[np.ndarray, "blocks 2"], list[int]]:
    """Each block's first row and row count, and the segment that it belongs to."""
    size, blocks, owners, end = shape.tiling(rows).query_rows, [], [], 0
    for owner, segment in enumerate(segments):
        start, end = end, end + segment.rows
        for first in range(start, end, size):
            blocks.append((first, min(size, end - first)))
            owners.append(owner)
    return np.array(blocks), owners
