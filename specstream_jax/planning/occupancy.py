"""Where the engine puts the KV of equal requests that share no prefix, if every chunk packs."""

import bisect
from dataclasses import dataclass

from offload import KVLayout
from offload.draft_copy.sizing import Division, best_division, divide
from specstream_jax.engine.admission import most_resident_tokens
from specstream_jax.engine.memory import MemoryPlan


@dataclass(frozen=True)
class Occupancy:
    memory: MemoryPlan
    requests: int
    tokens: int  # of each

    @property
    def admitted(self) -> bool:
        """The scheduler's rule."""
        return self._fits(0) or (self.tails_fit and self._fits(self._most_chunks))

    @property
    def tails_fit(self) -> bool:
        """Whether the pool holds what cannot be offloaded, whatever room the host has."""
        layout = self._layout
        limits = self.memory.limits
        tail = most_resident_tokens(layout, self.memory.tiering, limits)
        pages = self.requests * layout.pages_for(min(self.tokens, tail))
        if self.tokens > tail:
            pages += layout.pages_for(limits.prefill_chunk_tokens)
        return pages <= self.memory.target.pool_pages

    @property
    def offloaded_chunks(self) -> int:
        """With no draft copy."""
        if self.memory.tiering.eager:
            return self._most_chunks
        return bisect.bisect(range(self._most_chunks), False, key=self._fits)

    @property
    def with_copy(self) -> Division | None:
        """As the engine divides the pool. The draft copy takes pages of it, and so may push more history out."""
        copy = self.memory.target.copy
        if not (copy and self.offloaded_chunks):
            return None
        chunks = self._most_chunks
        if self.memory.tiering.eager:
            division = divide(copy, chunks, self._copy_room, chunks)
        else:
            division = best_division(copy, chunks, self._copy_room, chunks)
        return division if division.copy_pages else None

    @property
    def holds_whole_copy(self) -> bool:
        """Whether there is room for a copy of every page that is offloaded."""
        copy = self.memory.target.copy
        chunks = self._most_chunks
        return not self.offloaded_chunks or (
            copy is not None and divide(copy, chunks, self._copy_room, chunks).page_share == 1
        )

    @property
    def _copy_room(self) -> int:
        """With all offloaded that can be, and room for every request to grow."""
        growth = self.requests * (self._layout.pages_for(self.memory.limits.max_width) + 1)
        return self.memory.target.pool_pages - self._pages(self._most_chunks) - growth

    def _fits(self, chunks: int) -> bool:
        """With so many chunks offloaded."""
        return self._pages(chunks) <= self.memory.target.pool_pages

    def _pages(self, chunks: int) -> int:
        return self.requests * self._layout.pages_for(self.tokens) - chunks * self._layout.chunk_pages

    @property
    def _own_chunks(self) -> int:
        """That one request can offload."""
        return self.memory.tiering.offloadable_chunks(self._layout, self.tokens - 1)

    @property
    def _most_chunks(self) -> int:
        return min(self.requests * self._own_chunks, self.memory.tiering.packed_host_chunks(self._layout))

    @property
    def _layout(self) -> KVLayout:
        return self.memory.target.layout
