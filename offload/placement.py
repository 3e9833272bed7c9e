"""Decides which chunks of the open histories are in the pool, and which have a 4-bit copy there."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jaxtyping import Array

from offload.chunk_table import ChunkTable
from offload.history import Chunk, History
from offload.layout import KVLayout
from offload.pages import PageAllocator


@dataclass(frozen=True)
class Tiering:
    tail_tokens: int
    host_chunks: int  # most chunks in host memory; more fit when they are packed
    eager: bool  # offload all that is older than the tail, and not only when the pool runs short
    share_prefixes: bool

    def packed_host_chunks(self, layout: KVLayout) -> int:
        """That host memory holds if every chunk packs."""
        return self.host_chunks * layout.chunk_bytes // layout.offloaded_bytes

    def offloadable_chunks(self, layout: KVLayout, tokens: int) -> int:
        """The paper's equation 5, in chunks: the whole chunks of a history that are older than its tail."""
        return max(0, tokens - self.tail_tokens) // layout.chunk_tokens


@dataclass
class Placement:
    layout: KVLayout
    tiering: Tiering
    pages: PageAllocator
    chunks: ChunkTable
    histories: list[History]  # the open ones, oldest first
    keeps_quantised: bool = False  # a chunk that is offloaded leaves a 4-bit copy on the device, if there is room

    def make_room(self, pages: int) -> bool:
        """Until so many pages are free, offloading no more than that takes. False if both tiers are full."""
        # Copies are given up before offloading if they are not in use, and otherwise last of all.
        return self._free(pages, self.keeps_quantised) or self._free(pages, keep_quantised=False)

    def offload_ahead(self, spare_pages: int) -> None:
        """Starts to offload, so that `spare_pages` are free by the time that they are needed."""
        self._drop_copies(spare_pages, self.keeps_quantised)
        for chunk in self._resident():
            soon_free = self.pages.free + len(self.chunks.leaving) * self.layout.chunk_pages
            if soon_free >= spare_pages and not self.tiering.eager:
                return
            if not self.chunks.offload(chunk, self.keeps_quantised):
                return

    def load_back(self, spare_pages: int) -> None:
        """Under lazy tiering, brings chunks back to the device while `spare_pages` stay free."""
        if self.tiering.eager or not self.chunks.any_in_use:
            return
        for history in self.histories:
            for index, chunk in enumerate(history.chunks):
                if chunk.host is None:
                    continue
                if not self._drop_copies(self.layout.chunk_pages + spare_pages, self.keeps_quantised):
                    return
                self._load_back(history, index)

    def load_back_tail(self, history: History) -> None:
        """A cached prefix may come from a longer text, which had offloaded what is now the tail."""
        for index in range(self.tiering.offloadable_chunks(self.layout, history.length), len(history.chunks)):
            chunk = history.chunks[index]
            if chunk.host is not None and chunk.references == 1 and self.make_room(self.layout.chunk_pages):
                self._load_back(history, index)

    def normalise(self, spare_pages: int) -> None:
        """Makes the placement depend on the open histories alone, and not on how they came to be cached.

        A pass rounds differently when a chunk is streamed than when it is resident.
        """
        self.chunks.settle()
        if self.tiering.eager or not self.chunks.host_bytes:
            return
        for chunk in self.chunks.by_key.values():
            self.chunks.drop_quantised(chunk)
        order = list(dict.fromkeys(self._offloadable()))
        offloaded = sum(chunk.host is not None for chunk in order)
        missing_pages = spare_pages - self.pages.free + offloaded * self.layout.chunk_pages
        count = max(0, -(-missing_pages // self.layout.chunk_pages))
        for chunk in order[:count]:
            if chunk.host is None:
                self.chunks.offload(chunk, quantise=False)
        self.chunks.settle()
        staying = set(order[count:])
        for history in self.histories:
            for index, chunk in enumerate(history.chunks):
                if chunk.host is not None and chunk in staying and self.pages.free >= self.layout.chunk_pages:
                    self._load_back(history, index)

    def add_quantised(self, history: History, spare_pages: int, fetch: Callable[[Chunk], Iterable[Array]]) -> None:
        """Gives all its offloaded chunks a 4-bit copy, if there can be room for that and for `spare_pages`.

        `fetch` brings the layers of a chunk to the device.
        """
        lacking = [chunk for chunk in history.offloaded_chunks() if not chunk.quantised]
        if not lacking:
            return
        needed = spare_pages + self.chunks.quantised_slots.pages_needed(len(lacking), lacking[0].first)
        offloadable = min(len(set(self._resident())), self.chunks.host_room // self.layout.chunk_bytes)
        idle_copies = sum(chunk.quantised is not None for chunk in self.chunks.unused.values())
        share = self.layout.quantised_share
        gain = self.layout.chunk_pages * (offloadable * (1 - share) + idle_copies * share)
        if needed <= self.pages.free + gain and self._free(needed, keep_quantised=True):
            for chunk in lacking:
                self.chunks.quantise(chunk, fetch(chunk))

    def _offloadable(self) -> Iterator[Chunk]:
        # The youngest request gives way first, so that the oldest keep their speed and finish.
        for history in reversed(self.histories):
            yield from history.chunks[: self.tiering.offloadable_chunks(self.layout, history.length)]

    def _resident(self) -> Iterator[Chunk]:
        """The next to be offloaded."""
        return (chunk for chunk in self._offloadable() if chunk.host is None and chunk not in self.chunks.leaving)

    def _free(self, pages: int, keep_quantised: bool) -> bool:
        if self._drop_copies(pages, keep_quantised):
            return True
        self.chunks.settle()
        for chunk in self._resident():
            if self.pages.free >= pages or not self.chunks.offload(chunk, keep_quantised):
                break
            self.chunks.settle()
        return self.pages.free >= pages

    def _drop_copies(self, pages: int, keep_quantised: bool) -> bool:
        """Until so many pages are free. With `keep_quantised`, only the copies that no request holds."""
        holders = () if keep_quantised else reversed(self.histories)
        in_use = itertools.chain.from_iterable(history.chunks for history in holders)
        for chunk in itertools.chain(self.chunks.unused.values(), in_use):
            if self.pages.free >= pages or not self.chunks.quantised_slots.rows_used:
                break
            self.chunks.drop_quantised(chunk)
        return self.pages.free >= pages

    def _load_back(self, history: History, index: int) -> None:
        pages = self.chunks.load_back(history.chunks[index])
        for page_index, page in enumerate(pages, index * self.layout.chunk_pages):
            self.pages.publish(page, history.keys[page_index])
