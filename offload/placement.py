"""Decides which chunks of the open histories are in the pool, and how much of it the draft copy borrows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from offload.chunk_table import ChunkTable
from offload.draft_copy.directory import Directory
from offload.draft_copy.sizing import best_division, divide
from offload.history import Chunk, History, offloaded_chunks
from offload.layout import KVLayout
from offload.pages import PageAllocator

_LEAST_GAIN = 1.03  # for which resident history makes way for the draft copy

CopyPays = Callable[[Sequence[History]], bool]


@dataclass(frozen=True)
class Tiering:
    tail_tokens: int
    host_chunks: int  # most chunks in host memory; more fit when they are packed
    eager: bool  # offload all that is older than the tail, and not only when the pool runs short
    share_prefixes: bool
    snapshots: int = 0  # most snapshots of recurrent state in host memory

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
    draft_copy: Directory | None
    copy_pays: CopyPays | None = None  # whether these histories are to have a draft copy

    def make_room(self, pages: int) -> bool:
        """Until so many pages are free, offloading no more than that takes. False if both tiers are full."""
        self._offload_until(lambda: self.pages.free >= pages)
        if self.draft_copy and self.pages.free < pages:
            self.draft_copy.resize(len(self.draft_copy.pages) - (pages - self.pages.free))
        return self.pages.free >= pages

    def offload_ahead(self, spare_pages: int) -> None:
        """Starts to offload, so that `spare_pages` are free by the time that they are needed."""
        for chunk in self._resident():
            soon_free = self.pages.free + len(self.chunks.leaving) * self.layout.chunk_pages
            if soon_free >= spare_pages and not self.tiering.eager:
                return
            if not self._offload(chunk):
                return

    def load_back(self, spare_pages: int) -> None:
        """Under lazy tiering, brings chunks back to the device while `spare_pages` stay free."""
        if self.tiering.eager or not self.chunks.any_in_use:
            return
        if copy := self.draft_copy:
            offloaded = offloaded_chunks(self.histories)
            if self.pages.free + copy.held_pages >= len(offloaded) * self.layout.chunk_pages + spare_pages:
                copy.resize(0)  # it alone would keep the last chunks out
        for history in self.histories:
            for index, chunk in enumerate(history.chunks):
                if chunk.host is None:
                    continue
                if self.pages.free < self.layout.chunk_pages + spare_pages:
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
        if self.draft_copy:
            self.draft_copy.resize(0)
        self.chunks.settle()
        if self.tiering.eager or not self.chunks.host_bytes:
            return
        order = list(dict.fromkeys(self._offloadable()))
        offloaded = sum(chunk.host is not None for chunk in order)
        missing_pages = spare_pages - self.pages.free + offloaded * self.layout.chunk_pages
        count = max(0, -(-missing_pages // self.layout.chunk_pages))
        for chunk in order[:count]:
            if chunk.host is None:
                self._offload(chunk)
        self.chunks.settle()
        staying = set(order[count:])
        for history in self.histories:
            for index, chunk in enumerate(history.chunks):
                if chunk.host is not None and chunk in staying and self.pages.free >= self.layout.chunk_pages:
                    self._load_back(history, index)

    def fit_copy(self, readers: Sequence[History], spare_pages: int) -> None:
        """Sizes the draft copy for the histories that draft, so that `spare_pages` stay free."""
        copy = self.draft_copy
        if copy is None:
            return
        streamed = offloaded_chunks(readers)
        if not (streamed and self.copy_pays and self.copy_pays(readers)):
            copy.resize(0)
            return
        resident = self._movable(readers)
        chunks = len(streamed) + resident
        room = self.pages.free + len(copy.pages) + resident * self.layout.chunk_pages - spare_pages
        division = divide(copy.shape, chunks, room, len(streamed))
        if not self.tiering.eager:
            best = best_division(copy.shape, chunks, room, most_streamed=chunks)
            if best.streamed_chunks and best.speed > _LEAST_GAIN * division.speed:
                division = best
                self._offload_until(lambda: self.pages.free + len(copy.pages) >= spare_pages + best.copy_pages)
        copy.aim_at(division.copy_pages, most=len(copy.pages) + self.pages.free - spare_pages)

    def _movable(self, histories: Sequence[History]) -> int:
        """How many of their resident chunks that could be offloaded. Eager tiering does that unasked."""
        if self.tiering.eager:
            return 0
        found = {chunk for history in histories for chunk in self._before_tail(history) if chunk.host is None}
        return min(len(found), len(self.chunks.leaving) + self.chunks.host_room // self.layout.offloaded_bytes)

    def _before_tail(self, history: History) -> list[Chunk]:
        return history.chunks[: self.tiering.offloadable_chunks(self.layout, history.length)]

    def _offloadable(self) -> Iterator[Chunk]:
        # The youngest request gives way first, so that the oldest keep their speed and finish.
        for history in reversed(self.histories):
            yield from self._before_tail(history)

    def _resident(self) -> Iterator[Chunk]:
        """The next to be offloaded."""
        return (chunk for chunk in self._offloadable() if chunk.host is None and chunk not in self.chunks.leaving)

    def _offload_until(self, enough: Callable[[], bool]) -> None:
        if enough():
            return
        self.chunks.settle()
        for chunk in self._resident():
            if enough() or not self._offload(chunk):
                break
            self.chunks.settle()

    def _offload(self, chunk: Chunk) -> bool:
        """A history that drafts would miss the chunk until the next pass, so it joins the copy on its way out."""
        copy = self.draft_copy
        holders = (history for history in self.histories if chunk in history.chunks)
        return self.chunks.offload(chunk, joins_copy=bool(copy and copy.pages and any(map(copy.covers, holders))))

    def _load_back(self, history: History, index: int) -> None:
        pages = self.chunks.load_back(history.chunks[index])
        for page_index, page in enumerate(pages, index * self.layout.chunk_pages):
            self.pages.publish(page, history.keys[page_index])
