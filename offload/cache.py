"""Decides which tier holds each chunk, and shares prefixes between requests. It moves no bytes itself."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxtyping import Array

from offload.history import Chunk, History, PrefixKeys
from offload.layout import KVLayout
from offload.pages import PageAllocator
from offload.quantised_copies import QuantisedSlots
from offload.store import KVStore


@dataclass(frozen=True)
class Tiering:
    tail_tokens: int
    host_chunks: int  # most chunks in host memory; more fit when they are packed
    eager: bool  # offload all that can be offloaded, rather than only under pressure
    share_prefixes: bool

    def packed_host_chunks(self, layout: KVLayout) -> int:
        """That host memory holds if every chunk packs."""
        return self.host_chunks * layout.chunk_bytes // layout.offloaded_bytes


class KVCache:
    def __init__(self, store: KVStore, tiering: Tiering) -> None:
        self.store, self.tiering, self.layout = store, tiering, store.layout
        self.keeps_quantised = False  # a chunk that is offloaded leaves a 4-bit copy on the device, if there is room
        self._host_budget = tiering.host_chunks * self.layout.chunk_bytes
        self.clear()

    def clear(self) -> None:
        """Forgets every history and all that is cached."""
        self.pages = PageAllocator(self.store.pool_pages)
        self.histories: list[History] = []
        self.quantised_slots = QuantisedSlots(self.layout, self.pages)
        self.host_bytes = self.cached_host_bytes = 0  # for each device; the first includes the second
        self._chunks: dict[bytes, Chunk] = {}
        self._cached: OrderedDict[bytes, Chunk] = (
            OrderedDict()
        )  # offloaded and held by nobody, in the order of eviction

    def may_offload(self, lengths: Iterable[int]) -> bool:
        """Whether histories of these lengths need the host."""
        return self.tiering.eager or sum(map(self.layout.pages_for, lengths)) > self.pages.count

    def keys_for(self, tokens: Sequence[int]) -> PrefixKeys:
        return PrefixKeys(tokens, self.layout.page_tokens, self.tiering.share_prefixes)

    def open(self, keys: PrefixKeys, max_length: int = 0) -> History:
        self.histories.append(History(keys, max_length))
        return self.histories[-1]

    def reuse_prefix(self, history: History, most_tokens: int) -> int:
        """Extends the history, up to `most_tokens`, with KV that is already there. Returns the tokens gained."""
        layout, start = self.layout, history.length
        while True:
            index, full_pages = len(history.chunks), history.length // layout.page_tokens
            whole = (index + 1) * layout.chunk_tokens <= most_tokens
            if whole and (chunk := self._chunks.get(self._chunk_key(history, index))):
                self._append_chunk(history, chunk)
                history.length = (index + 1) * layout.chunk_tokens
                continue
            end = (full_pages + 1) * layout.page_tokens
            page = self.pages.find(history.keys[full_pages]) if end <= most_tokens else None
            if page is None:
                return history.length - start
            kept = full_pages - index * layout.chunk_pages
            self.pages.hold([page])
            self.pages.release(history.pages[kept:])
            history.pages[kept:] = [page]
            self._grow(history, end - history.length)
            self.offload()

    def close(self, history: History) -> None:
        self.histories.remove(history)
        self.pages.release(history.pages)
        for chunk in reversed(history.chunks):
            chunk.references -= 1
            if chunk.references:
                continue
            if chunk.pages is not None:
                self.pages.release(chunk.pages)
                del self._chunks[chunk.key]
            elif self.tiering.share_prefixes:
                self._cached[chunk.key] = chunk
                self.cached_host_bytes += self._host_bytes(chunk)
            else:
                self._drop(chunk)
        history.length, history.chunks, history.pages = 0, [], []

    def reserve(self, history: History, tokens: int) -> bool:
        """Makes room to commit so many more tokens. False if both tiers are full."""
        held = len(history.chunks) * self.layout.chunk_pages + len(history.pages)
        missing = self.layout.pages_for(history.length + tokens) - held
        if missing <= 0:
            return True
        # Copies are given up before offloading if they are not in use, and otherwise last of all.
        if not (self._free_pages(missing, self.keeps_quantised) or self._free_pages(missing, keep_quantised=False)):
            return False
        history.pages += self.pages.take(missing)
        return True

    def add_quantised(self, history: History, spare_pages: int, fetch: Callable[[Chunk], Iterable[Array]]) -> None:
        """Gives all its offloaded chunks a 4-bit copy, if there can be room for that and for `spare_pages`.

        `fetch` brings the layers of a chunk to the device.
        """
        if not (lacking := [chunk for chunk in history.offloaded_chunks() if not chunk.quantised]):
            return
        layout, needed = self.layout, spare_pages + self.quantised_slots.pages_needed(len(lacking), lacking[0].first)
        host_room = (self._host_budget - self.host_bytes + self.cached_host_bytes) // layout.chunk_bytes
        offloadable = min(len(set(self._offloadable())), host_room)
        idle = sum(chunk.quantised is not None for chunk in self._cached.values())
        gain = layout.chunk_pages * (offloadable * (1 - layout.quantised_share) + idle * layout.quantised_share)
        if needed <= self.pages.free + gain and self._free_pages(needed, keep_quantised=True):
            for chunk in lacking:
                self._coarsen(chunk, fetch(chunk))

    def commit(self, rows: int, accepted: Sequence[tuple[History, Sequence[int]]]) -> None:
        """Appends the given rows of the frontier to each history, in reserved room."""
        page_tokens, sources, places = self.layout.page_tokens, [], []  # type: ignore[var-annotated]
        for history, frontier_rows in accepted:
            start = history.length - len(history.chunks) * self.layout.chunk_tokens
            sources += frontier_rows
            for token in range(start, start + len(frontier_rows)):
                places.append(history.pages[token // page_tokens] * page_tokens + token % page_tokens)
        self.store.commit(rows, sources, places)
        for history, frontier_rows in accepted:
            self._grow(history, len(frontier_rows))

    def offload(self) -> None:
        """Under eager tiering, moves all that is older than the tail to the host, as far as there is room."""
        if self.tiering.eager:
            for chunk in self._offloadable():
                if not self._offload(chunk, self.keeps_quantised):
                    return

    def restore(self, spare_pages: int) -> None:
        """Under lazy tiering, brings offloaded chunks back to the device while `spare_pages` stay free."""
        if self.tiering.eager or self.host_bytes == self.cached_host_bytes:
            return
        for history in self.histories:
            for index, chunk in enumerate(history.chunks):
                if chunk.host is not None:
                    if not self._drop_copies(self.layout.chunk_pages + spare_pages, self.keeps_quantised):
                        return
                    chunk.pages = self.pages.take(self.layout.chunk_pages)
                    self.store.copy_from_host(chunk.host, chunk.pages, chunk.raw)
                    self._leave_host(chunk)
                    for page_index, page in enumerate(chunk.pages, index * self.layout.chunk_pages):
                        self.pages.publish(page, history.keys[page_index])

    def offloadable_chunks(self, tokens: int) -> int:
        """The paper's equation 5, in chunks: the whole chunks of a history that are older than its tail."""
        return max(0, tokens - self.tiering.tail_tokens) // self.layout.chunk_tokens

    def chunk_keys(self, keys: PrefixKeys, chunks: int) -> list[bytes]:
        return [keys[(index + 1) * self.layout.chunk_pages - 1] for index in range(chunks)]

    def _chunk_key(self, history: History, index: int) -> bytes:
        return history.keys[(index + 1) * self.layout.chunk_pages - 1]

    def _offloadable(self) -> Iterator[Chunk]:
        # The youngest request gives way first, so that the oldest keep their speed and finish.
        for history in reversed(self.histories):
            for chunk in history.chunks[: self.offloadable_chunks(history.length)]:
                if chunk.pages is not None:
                    yield chunk

    def _drop_copies(self, count: int, keep_quantised: bool) -> bool:
        """Until so many pages are free. With `keep_quantised`, only the copies that no request holds."""
        in_use = () if keep_quantised else (chunk for each in reversed(self.histories) for chunk in each.chunks)
        for chunk in itertools.chain(self._cached.values(), in_use):
            if self.pages.free >= count or not self.quantised_slots.rows_used:
                break
            self._drop_coarse(chunk)
        return self.pages.free >= count

    def _free_pages(self, count: int, keep_quantised: bool) -> bool:
        self._drop_copies(count, keep_quantised)
        for chunk in self._offloadable():
            if self.pages.free >= count or not self._offload(chunk, keep_quantised):
                break
        return self.pages.free >= count

    def _offload(self, chunk: Chunk, coarsen: bool) -> bool:
        assert chunk.pages is not None
        while self.host_bytes + self._host_bytes(chunk) > self._host_budget:
            if not self._cached:
                return False
            self._drop(next(iter(self._cached.values())))
        chunk.host = self.store.copy_to_host(chunk.pages, chunk.raw)
        if chunk.host is None:
            chunk.raw = True
            return self._offload(chunk, coarsen)
        self.host_bytes += self._host_bytes(chunk)
        pages, chunk.pages = chunk.pages, None
        self.pages.release(pages)
        if coarsen:
            self._coarsen(chunk, self.store.read(pages))
        return True

    def _coarsen(self, chunk: Chunk, layers: Iterable[Array]) -> None:
        if self.quantised_slots.pages_needed(1, chunk.first) <= self.pages.free:
            chunk.quantised = self.quantised_slots.take(chunk.first)
            self.store.write_quantised(layers, chunk.quantised)

    def _host_bytes(self, chunk: Chunk) -> int:
        return self.layout.chunk_bytes if chunk.raw else self.layout.offloaded_bytes

    def _drop(self, chunk: Chunk) -> None:
        del self._chunks[chunk.key]
        self._uncache(chunk)
        self._leave_host(chunk)

    def _uncache(self, chunk: Chunk) -> None:
        if self._cached.pop(chunk.key, None):
            self.cached_host_bytes -= self._host_bytes(chunk)

    def _leave_host(self, chunk: Chunk) -> None:
        chunk.host, self.host_bytes = None, self.host_bytes - self._host_bytes(chunk)
        self._drop_coarse(chunk)

    def _drop_coarse(self, chunk: Chunk) -> None:
        if chunk.quantised:
            self.quantised_slots.release(chunk.quantised)
            chunk.quantised = None

    def _grow(self, history: History, tokens: int) -> None:
        layout, first_page = self.layout, len(history.chunks) * self.layout.chunk_pages
        old_pages = history.length // layout.page_tokens
        history.length += tokens
        if self.tiering.share_prefixes:
            for index in range(old_pages, history.length // layout.page_tokens):
                self.pages.publish(history.pages[index - first_page], history.keys[index])
        while history.length >= (len(history.chunks) + 1) * layout.chunk_tokens:
            key = self._chunk_key(history, len(history.chunks))
            if key not in self._chunks:
                self._chunks[key] = Chunk(key, history.pages[: layout.chunk_pages], first=not history.chunks)
                self.pages.hold(history.pages[: layout.chunk_pages])
            self._append_chunk(history, self._chunks[key])

    def _append_chunk(self, history: History, chunk: Chunk) -> None:
        """The chunk takes the place of the pages that the history had for the same tokens."""
        self._uncache(chunk)
        chunk.references += 1
        history.chunks.append(chunk)
        self.pages.release(history.pages[: self.layout.chunk_pages])
        del history.pages[: self.layout.chunk_pages]
