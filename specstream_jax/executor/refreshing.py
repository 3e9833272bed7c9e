"""How an exact pass keeps the draft copy fresh, from the chunks that it has in staging anyway."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from offload import PROBE_ROWS, Buffer, Chunk, Directory, Holdings, KVStore, Probes, Visit
from pallas_kernels import SoftmaxState
from pallas_kernels.state import reference_point
from specstream_jax.executor.metadata import Segments
from specstream_jax.executor.shapes import PassShape


class Directions(NamedTuple):
    """For one transfer batch."""

    holdings: Holdings
    visit: Visit


class Refresher:
    """The part of a bucket's programs that precedes the fold of a staging buffer. This one has no copy to refresh.

    Such a program takes what `lend` gives, which is donated, and what `direct` gives. Its result goes to `collect`.
    """

    lent_spec: Any = None
    directions_spec: Any = None
    result_spec: Any = None

    def lend(self, store: KVStore, layer: int) -> Any:
        return None

    def direct(self, directions: Directions | None) -> Any:
        return None

    def in_program(self, attention: Any, buffer: Buffer, lent: Any, directions: Any) -> Any:
        """`attention` is as it was before the fold."""
        return None

    def collect(self, store: KVStore, layer: int, buffer: Buffer, directions: Directions | None, result: Any) -> None:
        pass


class _Probing(Refresher):
    def __init__(self, shape: PassShape, slots: int) -> None:
        self._shape = shape
        self._slots = slots
        self._refresh = shape.executor.refresh(slots)

    def _probes(self, attention: Any, rows: Int[Array, "slots probe_rows"]) -> Probes:
        splits = self._shape.tiling.lines if self._shape.tiling.parallel_lines > 1 else 1
        return Probes(attention.queries[:, rows], _log_totals(attention.state, attention.merges[rows], splits))


class _Inside(_Probing):
    """For a pass that waits for the link, which would idle during a program of the refresh's own."""

    def __init__(self, shape: PassShape, slots: int) -> None:
        super().__init__(shape, slots)
        executor = shape.executor
        copy = self._refresh.copy
        self.lent_spec = self.result_spec = (executor.layout.spec(executor.pool_pages), copy.table_spec())
        self.directions_spec = Directions(copy.holdings_spec(), Visit.spec(copy, shape.large_batch))

    def lend(self, store: KVStore, layer: int) -> Any:
        return store.pool[layer], store.tables[layer]

    def direct(self, directions: Directions | None) -> Any:
        return directions or self._nothing

    def in_program(self, attention: Any, buffer: Buffer, lent: Any, directions: Directions) -> Any:
        visit = Visit(*(part[: self._slots] for part in directions.visit))
        pool, table = lent
        return self._refresh(pool, table, directions.holdings, buffer, visit, self._probes(attention, visit.rows))

    def collect(self, store: KVStore, layer: int, buffer: Buffer, directions: Directions | None, result: Any) -> None:
        store.pool[layer], store.tables[layer] = result

    @functools.cached_property
    def _nothing(self) -> Directions:
        """A GPU cannot branch around the refresh, so it is told of no pages and no chunks."""
        directions = Directions(self._refresh.copy.no_holdings(), Visit.empty(self._shape.large_batch))
        return self._shape.executor.model.devices.upload(directions)


class _After(_Probing):
    """For a pass that computes all the while. Its programs only pick the probes, so the refresh can be left out."""

    def __init__(self, shape: PassShape, slots: int) -> None:
        super().__init__(shape, slots)
        self.directions_spec = Visit.spec(self._refresh.copy, slots).rows
        self.result_spec = self._refresh.probes_spec

    def direct(self, directions: Directions | None) -> Any:
        return directions.visit.rows if directions else self._no_rows

    def in_program(self, attention: Any, buffer: Buffer, lent: Any, directions: Array) -> Any:
        return self._probes(attention, directions)

    def collect(self, store: KVStore, layer: int, buffer: Buffer, directions: Directions | None, result: Any) -> None:
        if directions:
            store.refresh_copy(layer, directions.holdings, buffer, directions.visit, result)

    @functools.cached_property
    def _no_rows(self) -> Array:
        return self._shape.executor.model.devices.upload(np.zeros((self._slots, PROBE_ROWS), np.int32))


def refresher(shape: PassShape, slots: int) -> Refresher:
    """For programs that fold so many slots."""
    if shape.executor.copy is None:
        return Refresher()
    return _Inside(shape, slots) if shape.refreshes_inside else _After(shape, slots)


def plan_refresh(
    directory: Directory | None,
    segments: Segments,
    ranking: Sequence[int],
    batches: Sequence[Sequence[Chunk]],
    shape: PassShape,
) -> list[Directions | None]:
    """For each transfer batch. The copy is chosen for the segments that are `ranking`, by their last rows."""
    if not (directory and directory.pages and ranking):
        return [None] * len(batches)
    directory.trim()
    ends = segments.counts.cumsum()
    readers: dict[Chunk, list[range]] = {}
    before: dict[Chunk, Chunk | None] = {}
    for owner in ranking:
        offloaded = segments.histories[owner].offloaded_chunks()
        before.update(zip(offloaded, [None, *offloaded], strict=False))
        for chunk in offloaded:
            readers.setdefault(chunk, []).append(range(ends[owner] - segments.counts[owner], ends[owner]))
    if directory.holds_all_of(readers):
        return [None] * len(batches)

    visits: list[Visit | None] = []
    last = None
    for batch in batches:
        visit = Visit.empty(shape.large_batch)
        for slot, chunk in enumerate(batch):
            if chunk in readers and (listing := directory.add(chunk)):
                visit.chunks[slot], visit.sinks[slot] = listing
                visit.follows[slot] = last is not None and before[chunk] is last
                visit.rows[slot], visit.weights[slot] = _probe_rows(tuple(readers[chunk]))
                last = chunk
        visits.append(visit if (visit.chunks >= 0).any() else None)
    directory.refreshed(readers)
    holdings, visits = shape.executor.model.devices.upload((directory.holdings(), visits))
    return [Directions(holdings, visit) if visit else None for visit in visits]


@functools.lru_cache(maxsize=256)
def _probe_rows(readers: tuple[range, ...]) -> tuple[list[int], list[float]]:
    """The readers share the rows evenly. Of a prompt the last rows count, and of a proposal some from all along it."""
    readers = readers[:PROBE_ROWS]
    each = PROBE_ROWS // len(readers)
    rows: list[int] = []
    weights: list[float] = []
    for own in readers:
        recent = own[-2 * PROBE_ROWS :]
        chosen = recent[:: -(-len(recent) // each)]
        rows += chosen
        weights += [1 / len(chosen)] * len(chosen)
    padding = [0] * (PROBE_ROWS - len(rows))
    return rows + padding, weights + padding


def _log_totals(
    state: SoftmaxState, merges: Int[Array, "*rows fields"], most_splits: int
) -> Float[Array, "kv_heads *rows group"]:
    first, stride, count = (merges[..., field, None] for field in range(3))
    splits = jnp.arange(most_splits)
    rows = first + jnp.minimum(splits, count - 1) * stride
    maxima = jnp.where((splits < count)[..., None], state.maximum[:, rows], -jnp.inf)
    reference = reference_point(maxima.max(-2))
    return reference + jnp.log2((state.total[:, rows] * jnp.exp2(maxima - reference[..., None, :])).sum(-2))
