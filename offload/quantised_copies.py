"""Where the 4-bit copies of offloaded chunks lie. They borrow pages of the pool, so no memory is set aside for them."""

from collections import Counter, defaultdict
from typing import NamedTuple

from offload.layout import KVLayout
from offload.pages import PageAllocator
from pallas_kernels import quantised_kv

SINK_TOKENS = 4  # a text's first tokens draw much attention and lie far from all others, so they stay exact


class QuantisedCopy(NamedTuple):
    """Slots in the pool: `page * page_tokens + row`."""

    codes: list[int]  # one for each page of the chunk
    scales: list[int]
    sinks: list[int]  # one for a history's first chunk, else none


class QuantisedSlots:
    """Cuts pages into runs of rows, all of one length in a page. A page goes back when its last run does."""

    def __init__(self, layout: KVLayout, pages: PageAllocator) -> None:
        self._layout = layout
        self._pages = pages
        self._lengths = (layout.code_rows, quantised_kv.SCALE_ROWS, SINK_TOKENS)
        self._free: defaultdict[int, dict[int, None]] = defaultdict(dict)  # by length, in the order of use
        self.rows_used = 0

    def pages_needed(self, chunks: int, first_chunks: int) -> int:
        """Beyond what is free in the pages already cut."""
        runs = Counter[int]()
        for length, count in zip(self._lengths, self._counts(chunks, first_chunks), strict=True):
            runs[length] += count
        return sum(self._layout.pages_for(max(0, runs[length] - len(self._free[length])) * length) for length in runs)

    def take(self, first_chunk: bool) -> QuantisedCopy:
        counts = zip(self._lengths, self._counts(1, first_chunk), strict=True)
        return QuantisedCopy(*([self._take(length) for _ in range(count)] for length, count in counts))

    def release(self, copy: QuantisedCopy) -> None:
        for length, slots in zip(self._lengths, copy, strict=True):
            for slot in slots:
                page = slot // self._layout.page_tokens
                free = self._free[length]
                free[slot] = None
                self.rows_used -= length
                self._pages.release([page])
                if not self._pages.references[page]:
                    for run in self._runs(page, length):
                        del free[run]

    def _take(self, length: int) -> int:
        free = self._free[length]
        if free:
            self._pages.hold([next(iter(free)) // self._layout.page_tokens])
        else:
            free.update(dict.fromkeys(self._runs(self._pages.take(1)[0], length)))
        slot = next(iter(free))
        del free[slot]
        self.rows_used += length
        return slot

    def _counts(self, chunks: int, first_chunks: int) -> tuple[int, int, int]:
        return chunks * self._layout.chunk_pages, chunks * self._layout.chunk_pages, first_chunks

    def _runs(self, page: int, length: int) -> range:
        return range(page * self._layout.page_tokens, (page + 1) * self._layout.page_tokens, length)
