"""Reads records ahead of their use, into pinned memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import jax

from offload.chunk_store import ChunkStore
from offload.disk import Record
from offload.history import HostChunk
from offload.store import KVStore
from offload.tier.spans import Span

_AHEAD_BYTES = 256 << 20  # for each history, on each device
_LEAST_AHEAD = 2  # records: one is uploaded while two are read


class _Read(NamedTuple):
    span: Span
    load: Future[Record | None]
    pinned: Future[HostChunk | None]


class Reading:
    """Of one history's records, which come out in order."""

    def __init__(self, store: KVStore, chunk_store: ChunkStore, spans: Iterable[Span]) -> None:
        self._store = store
        self._chunk_store = chunk_store
        self._later = deque(spans)
        self._reads: deque[_Read] = deque()
        self.keys = {span.key for span in self._later}  # of those that have not come out
        self._read_ahead()

    @property
    def awaited(self) -> Future[HostChunk | None] | None:
        """None once all have come out."""
        return self._reads[0].pinned if self._reads else None

    def arrivals(self) -> Iterator[tuple[Span, HostChunk | None]]:
        """With None for a miss. Only reads that have begun, so that a fast disk does not keep a round waiting."""
        for _ in range(len(self._reads)):
            if not self._reads[0].pinned.done():
                return
            span, _, pinned = self._reads.popleft()
            self.keys.remove(span.key)
            self._read_ahead()
            yield span, pinned.result()

    def cancel(self) -> None:
        self._later.clear()
        while self._reads:
            self._reads.pop().load.cancel()

    def _read_ahead(self) -> None:
        most_pages = _AHEAD_BYTES // self._store.layout.page_bytes
        pages = sum(len(read.span.pages) for read in self._reads)
        while self._later and (len(self._reads) < _LEAST_AHEAD or pages < most_pages):
            self._reads.append(self._start(self._later.popleft()))
            pages += len(self._reads[-1].span.pages)

    def _start(self, span: Span) -> _Read:
        pinned: Future[HostChunk | None] = Future()
        store = self._store

        def pin(load: Future[Record | None]) -> None:
            """On the thread that read it."""
            try:
                record = None if load.cancelled() else load.result()
                pinned.set_result(_pinned(store, span, record) if record else None)
            except Exception as error:
                pinned.set_exception(error)

        load = self._chunk_store.load(span.key)
        load.add_done_callback(pin)
        return _Read(span, load, pinned)


def _pinned(store: KVStore, span: Span, record: Record) -> HostChunk:
    layout = store.layout
    arrays = [record.arrays[str(index)] for index in range(len(record.arrays))]
    if span.kind == "state":
        assert store.state
        specs = [*store.state.shape.layout.snapshot_spec] * store.state.shape.layout.layers
    elif span.kind == "page":
        specs = [layout.page_spec]
    else:
        is_packed = arrays[0].ndim == 1
        layer = layout.host_spec() if is_packed else layout.spec(layout.chunk_pages, host=True)
        specs = [layer] * len(arrays)
    return tuple(jax.device_put(arrays, [spec.sharding for spec in specs]))
