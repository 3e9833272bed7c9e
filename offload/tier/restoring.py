"""Brings a history's KV back from the store, a few records at each call."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from offload.cache import KVCache
from offload.chunk_store import ChunkStore
from offload.history import History, HostChunk
from offload.state.layout import State
from offload.store import KVStore
from offload.tier.reading import Reading
from offload.tier.spans import Span, Spans

_MOST_RESTORES = 4  # at once, which bounds the pinned memory that is read ahead


class _Plan(NamedTuple):
    spans: list[Span]  # to read
    end: int  # in pages, with what memory has


class _Restore(NamedTuple):
    reading: Reading
    # With recurrent layers this is a fork, since KV is of no use unless all of it and the snapshot arrive.
    filled: History
    end: int  # in tokens


class Restorer:
    def __init__(self, cache: KVCache, store: KVStore, chunk_store: ChunkStore) -> None:
        self._cache = cache
        self._store = store
        self._chunk_store = chunk_store
        self._layout = cache.layout
        self._restores: dict[History, _Restore] = {}
        self._crowded_out: set[History] = set()  # they compute the rest, for which the scheduler can make room
        self.tokens = 0

    @property
    def awaited(self) -> list[Future[Any]]:
        return [future for restore in self._restores.values() if (future := restore.reading.awaited)]

    def is_restoring(self, history: History) -> bool:
        return history in self._restores

    def has_more(self, history: History, most_tokens: int) -> bool:
        return bool(self._plan(history, most_tokens).spans)

    def advance(self, history: History, most_tokens: int) -> bool:
        """True while more is to come. Until then, no pass may read or extend the history."""
        while True:
            if history not in self._restores:
                plan = self._plan(history, most_tokens)
                if not plan.spans:
                    return False
                if any(plan.spans[0].key in other.reading.keys for other in self._restores.values()):
                    return True  # it will find that in memory
                if len(self._restores) == _MOST_RESTORES:
                    return True
                self._start(history, plan, most_tokens)
            if self._take_arrivals(history):
                return True
            self._cancel(history)
            self._cache.reuse_prefix(history, most_tokens)
            self._cache.placement.load_back_tail(history)

    def forget(self, history: History) -> None:
        self._cancel(history)
        self._crowded_out.discard(history)

    def clear(self) -> None:
        for restore in self._restores.values():
            restore.reading.cancel()
        self._restores.clear()
        self._crowded_out.clear()

    def _plan(self, history: History, most_tokens: int) -> _Plan:
        start = history.length // self._layout.page_tokens
        if history in self._crowded_out:
            return _Plan([], start)
        plan = self._plan_kv(history, most_tokens // self._layout.page_tokens)
        if not self._store.state:
            return plan
        spans = Spans(self._layout, history.keys)
        for end in range(plan.end, start, -1):
            state = spans.state(end)
            in_memory = self._cache.snapshots.find(history.keys[end - 1])
            on_disk = self._chunk_store.contains(state.key)
            if (in_memory or on_disk) and (kv := self._plan_kv(history, end)).end == end:
                return _Plan([*kv.spans, state] if on_disk and (kv.spans or not in_memory) else kv.spans, end)
        return _Plan([], start)

    def _plan_kv(self, history: History, most_pages: int) -> _Plan:
        """Past the first record it prefers the store, since the uploads may evict what memory has."""
        spans = Spans(self._layout, history.keys)
        chunk_pages = self._layout.chunk_pages
        page_tokens = self._layout.page_tokens
        found: list[Span] = []
        end = self._cache.cached_length(history, most_pages * page_tokens) // page_tokens
        while end < most_pages:
            index = end // chunk_pages
            chunk = spans.chunk(index) if (index + 1) * chunk_pages <= most_pages else None
            if chunk and self._chunk_store.contains(chunk.key):
                found.append(chunk)
                end = chunk.pages.stop
            elif chunk and history.keys[chunk.pages[-1]] in self._cache.chunks.by_key:
                end = chunk.pages.stop
            elif self._chunk_store.contains((page := spans.page(end)).key):
                found.append(page)
                end += 1
            elif self._cache.pages.find(history.keys[end]) is not None:
                end += 1
            else:
                break
        return _Plan(found, end)

    def _start(self, history: History, plan: _Plan, most_tokens: int) -> None:
        page_tokens = self._layout.page_tokens
        filled = history
        if self._store.state:
            matched = self._plan_kv(history, most_tokens // page_tokens).end
            self._cache.snapshots.note_match(history, matched * page_tokens)
            filled = self._cache.fork(history)
        reading = Reading(self._store, self._chunk_store, plan.spans)
        self._restores[history] = _Restore(reading, filled, plan.end * page_tokens)

    def _cancel(self, history: History) -> None:
        if restore := self._restores.pop(history, None):
            restore.reading.cancel()
            if restore.filled is not history:
                self._cache.close(restore.filled)

    def _take_arrivals(self, history: History) -> bool:
        """False once the restore is over. After a miss the next plan ends there, as the store has dropped the key."""
        reading, filled, end = self._restores[history]
        snapshot = None
        for span, arrays in reading.arrivals():
            if arrays is None:
                return False
            if span.kind == "state":
                snapshot = tuple(map(State, arrays[::2], arrays[1::2]))
            elif not self._put(filled, span, arrays, end):
                self._crowded_out.add(history)
                return False
        if reading.awaited:
            return True
        if filled is not history:
            self._cache.extend(filled, end)
            snapshot = snapshot or self._cache.snapshots.find(history.keys[end // self._layout.page_tokens - 1])
            if snapshot and filled.length == end:
                self.tokens += end - history.length
                self._cache.resume_from(history, filled, snapshot)
            else:
                self._crowded_out.add(history)
        return False

    def _put(self, history: History, span: Span, arrays: HostChunk, end: int) -> bool:
        """False if memory has no room for it, or has evicted what comes before it."""
        cache = self._cache
        page_tokens = self._layout.page_tokens
        cache.extend(history, span.pages.stop * page_tokens)
        missing = span.pages.stop * page_tokens - history.length
        if missing <= 0:
            return True
        if history.length < span.pages.start * page_tokens:
            return False
        if not (span.kind == "chunk" and self._belongs_on_host(history, end) and cache.put_offloaded(history, arrays)):
            if not cache.placement.make_room(len(span.pages)):
                return False
            pages = cache.pages.take(len(span.pages))
            self._store.restore(arrays, pages, whole_chunk=span.kind == "chunk")
            cache.put_pages(history, span.pages.start, pages)
            cache.placement.offload_ahead(spare_pages=0)
        if history in self._restores:  # a fork's count only once they are of use
            self.tokens += missing
        return True

    def _belongs_on_host(self, history: History, end: int) -> bool:
        """Of its next chunk. The oldest are offloaded, as they would be by a prefill."""
        cache = self._cache
        if len(history.chunks) >= cache.tiering.offloadable_chunks(self._layout, end):
            return False
        return cache.tiering.eager or cache.missing_pages(history, end + 1 - history.length) > cache.pages.free
