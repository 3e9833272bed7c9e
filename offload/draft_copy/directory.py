"""The host's record of the draft copy: the pages that it has borrowed, and the chunks that it draws on."""

from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from offload.draft_copy.table import NEVER, SINK_TOKENS, CopyShape, Holdings
from offload.history import Chunk, History
from offload.pages import PageAllocator


class Listing(NamedTuple):
    id: int
    sinks: int  # for a history's first chunk, the pool's slot for its first tokens, and else -1


class Directory:
    """All requests share one copy, so those on one document share its cells, and in a crowd each has fewer."""

    def __init__(self, shape: CopyShape, pages: PageAllocator) -> None:
        self.shape = shape
        self.pages: list[int] = []  # that are cut into cells
        self.listed: dict[Chunk, Listing] = {}
        self._allocator = pages
        self._free_ids = list(reversed(range(shape.most_chunks)))
        self._now = 0
        self._aim = 0
        self._is_whole = False  # it holds every page of every listed chunk
        _, _, self._pages_since, self._chunks_since = shape.no_holdings()

    @property
    def tokens(self) -> int:
        """The size of the copy, in tokens of exact KV."""
        return len(self.pages) * self.shape.layout.page_tokens + SINK_TOKENS * len(self._sinks)

    @property
    def held_pages(self) -> int:
        return len(self.pages) + len({slot // self.shape.layout.page_tokens for slot in self._sinks})

    def covers(self, history: History) -> bool:
        """Whether it has something offloaded, and the copy has been chosen from all of that."""
        offloaded = history.offloaded_chunks()
        return bool(offloaded) and all(chunk in self.listed for chunk in offloaded)

    def holds_all_of(self, chunks: Iterable[Chunk]) -> bool:
        """If so, a refresh from them has nothing to choose."""
        return self._is_whole and all(chunk in self.listed for chunk in chunks)

    def refreshed(self, chunks: Container[Chunk]) -> None:
        self._is_whole |= self._has_room_for_all and all(chunk in chunks for chunk in self.listed)

    def holdings(self) -> Holdings:
        pages = np.zeros(self.shape.most_pages, np.int32)
        pages[: len(self.pages)] = self.pages
        return Holdings(np.int32(self._now), pages, self._pages_since.copy(), self._chunks_since.copy())

    def aim_at(self, count: int, most: int) -> None:
        """As `resize`, but up to `most` pages stay until `trim`. The last pages' cells may be the best that it has."""
        self.resize(count and min(max(count, len(self.pages)), most))
        self._aim = count

    def trim(self) -> None:
        """For just before a refresh, which puts the best cells back."""
        if self._aim < len(self.pages):
            self.resize(self._aim)

    def resize(self, count: int) -> None:
        """To so many pages of cells, as far as there are free ones. With none, nothing is listed."""
        held = len(self.pages)
        count = max(0, min(count, held + self._allocator.free, self.shape.most_pages))
        self._aim = count
        if count > held:
            self._pages_since[held:count] = self._tick()
            self.pages += self._allocator.take(count - held)
        else:
            self._is_whole &= count == held
            self._pages_since[count:held] = NEVER
            self._allocator.release(self.pages[count:])
            del self.pages[count:]
        if not count:
            for chunk in list(self.listed):
                self.drop(chunk)

    def add(self, chunk: Chunk) -> Listing | None:
        """A refresh of every layer from this chunk must follow. None if there is no room for it."""
        if chunk not in self.listed and self.pages and self._free_ids:
            sinks = self._take_sinks() if chunk.first else -1
            if sinks is not None:
                self.listed[chunk] = Listing(self._free_ids.pop(), sinks)
                self._chunks_since[self.listed[chunk].id] = self._tick()
                self._is_whole &= self._has_room_for_all
        return self.listed.get(chunk)

    def extend(self, chunk: Chunk) -> Listing | None:
        """As `add`, with as many more pages as the other chunks have each."""
        if not self.listed:
            return None
        chunks = len(self.listed) + 1
        wanted = min(-(-len(self.pages) * chunks // len(self.listed)), self.shape.pages_for(chunks))
        self.resize(max(wanted, len(self.pages)))
        return self.add(chunk)

    def drop(self, chunk: Chunk) -> None:
        """Its cells are free from now on."""
        if listing := self.listed.pop(chunk, None):
            self._chunks_since[listing.id] = NEVER
            self._free_ids.append(listing.id)
            if listing.sinks >= 0:
                self._allocator.release([listing.sinks // self.shape.layout.page_tokens])

    @property
    def _has_room_for_all(self) -> bool:
        return len(self.pages) >= self.shape.pages_for_all(len(self.listed))

    @property
    def _sinks(self) -> list[int]:
        return [listing.sinks for listing in self.listed.values() if listing.sinks >= 0]

    def _take_sinks(self) -> int | None:
        """Several histories share a page, which goes back with the last of them."""
        page_tokens = self.shape.layout.page_tokens
        used = set(self._sinks)
        for page in sorted({slot // page_tokens for slot in used}):
            for slot in range(page * page_tokens, (page + 1) * page_tokens, SINK_TOKENS):
                if slot not in used:
                    self._allocator.hold([page])
                    return slot
        return self._allocator.take(1)[0] * page_tokens if self._allocator.free else None

    def _tick(self) -> int:
        self._now += 1
        return self._now
