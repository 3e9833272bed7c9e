"""Every chunk's record, and the move of one chunk between the pool and host memory."""

from collections import OrderedDict
from typing import NamedTuple

from offload.draft_copy.directory import Directory
from offload.history import Chunk, HostChunk
from offload.pages import PageAllocator
from offload.store import HostCopy, KVStore


class _Leaving(NamedTuple):
    copy: HostCopy
    joins_copy: bool


class ChunkTable:
    """Bytes are those of one device."""

    def __init__(
        self, store: KVStore, pages: PageAllocator, host_budget: int, keeps_unused: bool, draft_copy: Directory | None
    ) -> None:
        """With `keeps_unused`, an offloaded chunk that nobody holds stays until its room is needed."""
        self._store = store
        self._layout = store.layout
        self._pages = pages
        self._host_budget = host_budget
        self._keeps_unused = keeps_unused
        self.by_key: dict[bytes, Chunk] = {}
        self.unused: OrderedDict[bytes, Chunk] = OrderedDict()  # in the order of eviction
        # Packed chunks whose flags have not been read. They keep their pages, in case they did not fit.
        self.leaving: dict[Chunk, _Leaving] = {}
        self._draft_copy = draft_copy
        self.host_bytes = 0
        self.unused_host_bytes = 0  # a part of `host_bytes`

    @property
    def host_room(self) -> int:
        """Bytes that are free, or can be made so."""
        return self._host_free + self.unused_host_bytes

    @property
    def any_in_use(self) -> bool:
        """Whether an open history has a chunk in host memory."""
        return self.host_bytes > self.unused_host_bytes

    def complete(self, key: bytes, pages: list[int], first: bool) -> Chunk:
        """The record for pages that have just filled a chunk."""
        chunk = self.by_key.setdefault(key, Chunk(key, first=first))
        if not chunk.references:
            # A copy that an earlier request left in host memory gives way, or these tokens would leave the tail early.
            if chunk.host is not None:
                self._use(chunk)
                self._leave_host(chunk)
            chunk.raw = False
            chunk.pages = pages
            self._pages.hold(pages)
        return chunk

    def adopt(self, key: bytes, layers: HostChunk, first: bool) -> Chunk | None:
        """The record for a chunk that is in host memory from the start, to be held at once. None if that is full."""
        chunk = Chunk(key, host=layers, first=first, raw=self._layout.is_raw(layers[0]))
        if not self._make_host_room(chunk):
            return None
        self.by_key[key] = chunk
        self.host_bytes += self._size(chunk)
        return chunk

    def hold(self, chunk: Chunk) -> None:
        self._use(chunk)
        chunk.references += 1

    def release(self, chunk: Chunk) -> None:
        if chunk.references == 1 and chunk in self.leaving:
            self.settle()
        chunk.references -= 1
        if chunk.references:
            return
        self._unlist(chunk)
        if chunk.pages is not None:
            self._pages.release(chunk.pages)
            del self.by_key[chunk.key]
        elif self._keeps_unused:
            self.unused[chunk.key] = chunk
            self.unused_host_bytes += self._size(chunk)
        else:
            self._forget(chunk)
        self._release_idle_copy()

    def offload(self, chunk: Chunk, joins_copy: bool) -> bool:
        """Waits for nothing, so a packed chunk frees its pages only in `settle`. False if the host is full."""
        assert chunk.pages is not None
        if not self._make_host_room(chunk):
            return False
        copy = self._store.copy_to_host(chunk.pages, chunk.raw)
        if copy.flags:
            self.leaving[chunk] = _Leaving(copy, joins_copy)
        else:
            self._leave_pool(chunk, copy, joins_copy)
        return True

    def settle(self) -> None:
        """Reads the flags of the chunks that are leaving. After a round's result, they are already there."""
        for chunk in list(self.leaving):
            copy, joins_copy = self.leaving.pop(chunk)
            if copy.is_whole():
                self._leave_pool(chunk, copy, joins_copy)
            else:
                chunk.raw = True
                self.offload(chunk, joins_copy)

    def load_back(self, chunk: Chunk) -> list[int]:
        """Into free pages, which it returns."""
        assert chunk.host is not None
        chunk.pages = self._pages.take(self._layout.chunk_pages)
        self._store.copy_from_host(chunk.host, chunk.pages)
        self._leave_host(chunk)
        chunk.raw = False  # so that it leaves again as it first did, a round after it starts to
        self._release_idle_copy()
        return chunk.pages

    @property
    def _host_free(self) -> int:
        return self._host_budget - self.host_bytes - len(self.leaving) * self._layout.offloaded_bytes

    def _size(self, chunk: Chunk) -> int:
        return self._layout.chunk_bytes if chunk.raw else self._layout.offloaded_bytes

    def _make_host_room(self, chunk: Chunk) -> bool:
        if self._size(chunk) > self.host_room:
            return False
        while self._size(chunk) > self._host_free:
            self._forget(next(iter(self.unused.values())))
        return True

    def _leave_pool(self, chunk: Chunk, copy: HostCopy, joins_copy: bool) -> None:
        pages = chunk.pages
        assert pages is not None
        chunk.pages = None
        chunk.host = copy.layers
        self.host_bytes += self._size(chunk)
        self._pages.release(pages)
        if joins_copy and self._draft_copy and (listing := self._draft_copy.extend(chunk)):
            self._store.add_to_copy(pages, listing, self._draft_copy.holdings())

    def _leave_host(self, chunk: Chunk) -> None:
        chunk.host = None
        self.host_bytes -= self._size(chunk)
        self._unlist(chunk)

    def _unlist(self, chunk: Chunk) -> None:
        if self._draft_copy:
            self._draft_copy.drop(chunk)

    def _release_idle_copy(self) -> None:
        if self._draft_copy and not self.any_in_use:
            self._draft_copy.resize(0)

    def _use(self, chunk: Chunk) -> None:
        if self.unused.pop(chunk.key, None):
            self.unused_host_bytes -= self._size(chunk)

    def _forget(self, chunk: Chunk) -> None:
        del self.by_key[chunk.key]
        self._use(chunk)
        self._leave_host(chunk)
