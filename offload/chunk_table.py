"""Every chunk's record, and the move of one chunk between the pool and host memory."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from jaxtyping import Array

from offload.history import Chunk
from offload.pages import PageAllocator
from offload.quantised_copies import QuantisedSlots
from offload.store import HostCopy, KVStore


class _Leaving(NamedTuple):
    copy: HostCopy
    quantise: bool


class ChunkTable:
    """Bytes are those of one device."""

    def __init__(self, store: KVStore, pages: PageAllocator, host_budget: int, keeps_unused: bool) -> None:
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
        self.quantised_slots = QuantisedSlots(self._layout, pages)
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

    def hold(self, chunk: Chunk) -> None:
        self._use(chunk)
        chunk.references += 1

    def release(self, chunk: Chunk) -> None:
        if chunk.references == 1 and chunk in self.leaving:
            self.settle()
        chunk.references -= 1
        if chunk.references:
            return
        if chunk.pages is not None:
            self._pages.release(chunk.pages)
            del self.by_key[chunk.key]
        elif self._keeps_unused:
            self.unused[chunk.key] = chunk
            self.unused_host_bytes += self._size(chunk)
        else:
            self._forget(chunk)

    def offload(self, chunk: Chunk, quantise: bool) -> bool:
        """Waits for nothing, so a packed chunk frees its pages only in `settle`. False if the host is full."""
        assert chunk.pages is not None
        if self._size(chunk) > self.host_room:
            return False
        while self._size(chunk) > self._host_free:
            self._forget(next(iter(self.unused.values())))
        copy = self._store.copy_to_host(chunk.pages, chunk.raw)
        if copy.flags:
            self.leaving[chunk] = _Leaving(copy, quantise)
        else:
            self._leave_pool(chunk, copy, quantise)
        return True

    def settle(self) -> None:
        """Reads the flags of the chunks that are leaving. After a round's result, they are already there."""
        for chunk in list(self.leaving):
            copy, quantise = self.leaving.pop(chunk)
            if copy.is_whole():
                self._leave_pool(chunk, copy, quantise)
            else:
                chunk.raw = True
                self.offload(chunk, quantise)

    def load_back(self, chunk: Chunk) -> list[int]:
        """Into free pages, which it returns."""
        assert chunk.host is not None
        chunk.pages = self._pages.take(self._layout.chunk_pages)
        self._store.copy_from_host(chunk.host, chunk.pages)
        self._leave_host(chunk)
        chunk.raw = False  # so that it leaves again as it first did, a round after it starts to
        return chunk.pages

    def quantise(self, chunk: Chunk, layers: Iterable[Array]) -> None:
        """Gives it a 4-bit copy, if there are free pages for one."""
        if self.quantised_slots.pages_needed(1, chunk.first) <= self._pages.free:
            chunk.quantised = self.quantised_slots.take(chunk.first)
            self._store.write_quantised(layers, chunk.quantised)

    def drop_quantised(self, chunk: Chunk) -> None:
        if chunk.quantised:
            self.quantised_slots.release(chunk.quantised)
            chunk.quantised = None

    @property
    def _host_free(self) -> int:
        return self._host_budget - self.host_bytes - len(self.leaving) * self._layout.offloaded_bytes

    def _size(self, chunk: Chunk) -> int:
        return self._layout.chunk_bytes if chunk.raw else self._layout.offloaded_bytes

    def _leave_pool(self, chunk: Chunk, copy: HostCopy, quantise: bool) -> None:
        pages = chunk.pages
        assert pages is not None
        chunk.pages = None
        chunk.host = copy.layers
        self.host_bytes += self._size(chunk)
        self._pages.release(pages)
        if quantise:
            self.quantise(chunk, self._store.read(pages))

    def _leave_host(self, chunk: Chunk) -> None:
        chunk.host = None
        self.host_bytes -= self._size(chunk)
        self.drop_quantised(chunk)

    def _use(self, chunk: Chunk) -> None:
        if self.unused.pop(chunk.key, None):
            self.unused_host_bytes -= self._size(chunk)

    def _forget(self, chunk: Chunk) -> None:
        del self.by_key[chunk.key]
        self._use(chunk)
        self._leave_host(chunk)
