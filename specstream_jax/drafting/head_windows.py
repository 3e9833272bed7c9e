"""Which pages of each request an MTP head keeps, within its memory and the window that the user has set.

Its KV is made from the target's hidden states, which are gone after a round, so a page that is lost cannot be computed
again. But a page depends on no other page of the head. So a window is any of a request's pages, each at its true
position: they slide at no cost, and after a hit in the target's prefix cache, whichever are still cached are of use.
"""

import itertools
import logging
from dataclasses import dataclass, field

from offload import KVCache, KVStore, PrefixKeys, Tier
from offload.history import HostChunk
from offload.tier.reading import Reading
from offload.tier.spans import Span, Spans
from specstream_jax.core.request import Request
from specstream_jax.executor.mtp_executor import NOWHERE, HeadHistory

_log = logging.getLogger("specstream")


@dataclass(eq=False)
class Window:
    following: list[int]  # for each row that the target has given or skipped, the token after it
    keys: PrefixKeys  # of those, and so of one more token than the target's
    seat: int  # among the open requests
    pages: dict[int, int] = field(default_factory=dict)  # in the pool, by their rising number in the request
    ahead: list[int] = field(default_factory=list)  # the tokens of further rows, from the target's own drafts
    reading: Reading | None = None  # of its pages in the tier below the cache

    @property
    def end(self) -> int:
        return len(self.following) + len(self.ahead)

    @property
    def committed_tip(self) -> int:
        """Which holds the target's hidden state for the last row of `following`."""
        return 2 * self.seat

    @property
    def tip(self) -> int:
        """The same for the last row of all."""
        return self.committed_tip + 1 if self.ahead else self.committed_tip


class Windows:
    """The first page stays longest, as the start of a prompt draws much attention. Of the others, the oldest goes."""

    def __init__(self, cache: KVCache, store: KVStore, tier: Tier | None, max_context: int, warns: bool) -> None:
        self._cache = cache
        self._store = store
        self._tier = tier
        self._page_tokens = cache.layout.page_tokens
        self._most_pages = cache.layout.pages_for(max_context)
        self._windows: dict[Request, Window] = {}
        self._warned = not warns

    def __getitem__(self, request: Request) -> Window:
        return self._windows[request]

    def open(self, request: Request) -> None:
        following: list[int] = []
        keys = self._cache.keys_for(following, f"{request.tokens[0]} {request.params.cache_salt or ''}")
        taken = {window.seat for window in self._windows.values()}
        seat = next(seat for seat in itertools.count() if seat not in taken)
        self._windows[request] = Window(following, keys, seat)

    def close(self, request: Request) -> None:
        window = self._windows.pop(request)
        if window.reading:
            window.reading.cancel()
        if self._tier:
            end = len(window.following) // self._page_tokens
            full = {number: page for number, page in window.pages.items() if number < end}
            self._tier.saver.save_scattered(window.keys, full, (request.prompt_length - 1) // self._page_tokens)
        self._cache.pages.release(list(window.pages.values()))

    def clear(self) -> None:
        for window in self._windows.values():
            if window.reading:
                window.reading.cancel()
        self._windows.clear()

    def skip_to(self, request: Request, position: int) -> None:
        """The target has the rows up to there from its prefix cache. Takes what the head's own has of them."""
        window = self._windows[request]
        first = len(window.following) // self._page_tokens
        end = position // self._page_tokens
        window.following += request.tokens[len(window.following) + 1 : position + 1]
        window.ahead = []
        self._drop_from(window, first)
        for number in range(first, end):
            if (page := self._cache.pages.find(window.keys[number])) is not None:
                self._cache.pages.hold([page])
                window.pages[number] = page
        while len(window.pages) > self._most_pages:
            self._slide(window)

    def restore(self, request: Request, position: int) -> bool:
        """As `skip_to`, and then from the tier below. True while more is to come."""
        window = self._windows[request]
        if self._tier and position > len(window.following):
            self.skip_to(request, position)
            if window.reading:
                window.reading.cancel()
            window.reading = self._tier.read(self._stored(self._tier, window, position // self._page_tokens))
        if window.reading is None:
            return False
        for span, arrays in window.reading.arrivals():
            if arrays:
                self._put(window, span, arrays)
        return window.reading.awaited is not None

    def make_room(self, window: Window, positions: range) -> None:
        """Finds a page for each of the rows that begins one, if need be at the cost of any window's oldest."""
        page_tokens = self._page_tokens
        for number in range(-(-positions.start // page_tokens), -(-positions.stop // page_tokens)):
            if number in window.pages:
                continue
            if _last_page(window) > number:  # of rows that are ahead
                self._drop_from(window, number)
            if self._free_a_page(window):
                window.pages[number] = self._cache.pages.take(1)[0]

    def slots(self, window: Window, positions: range) -> list[int]:
        """Room made for one window may be taken by another, so ask only once all have theirs."""
        page_tokens = self._page_tokens
        slots: list[int] = []
        while len(slots) < len(positions):
            number, offset = divmod(positions[len(slots)], page_tokens)
            count = min(page_tokens - offset, len(positions) - len(slots))
            if number in window.pages:
                first = window.pages[number] * page_tokens + offset
                slots += range(first, first + count)
            else:
                slots += [NOWHERE] * count
        return slots

    def publish(self, window: Window, positions: range, shares: bool) -> None:
        """The pages that these committed rows have filled. One that `shares` gives way to a cached twin."""
        if not self._cache.tiering.share_prefixes:
            return
        pages = self._cache.pages
        for number in range(positions.start // self._page_tokens, positions.stop // self._page_tokens):
            if number not in window.pages:
                continue
            twin = pages.find(window.keys[number])
            if twin is None:
                pages.publish(window.pages[number], window.keys[number])
            elif shares:
                pages.hold([twin])
                pages.release([window.pages[number]])
                window.pages[number] = twin

    def before_root(self, window: Window) -> HeadHistory:
        """The last row is the root of the drafts, and a pass computes it again for its logits."""
        root = window.end - 1
        last, offset = divmod(root, self._page_tokens)
        pages = list(window.pages.values())
        later = sum(1 for _ in itertools.takewhile(last.__le__, reversed(window.pages)))
        whole = len(pages) - later
        partial = offset if last in window.pages else 0
        length = whole * self._page_tokens + partial
        seen = pages[: whole + bool(partial)]
        return HeadHistory(window.keys, length, pages=seen, skipped=root - length, tip=window.tip)

    def _free_a_page(self, window: Window) -> bool:
        """False if every window is down to one page, and this one has none."""
        if len(window.pages) >= self._most_pages:
            self._slide(window)
        while not self._cache.pages.free:
            largest = max(self._windows.values(), key=lambda other: (len(other.pages), other is window))
            if not largest.pages or (len(largest.pages) == 1 and largest is not window):
                return False
            self._slide(largest)
        return True

    def _slide(self, window: Window) -> None:
        oldest = list(itertools.islice(window.pages, 3))
        spares_the_first = oldest[0] == 0 and len(oldest) == 3
        self._cache.pages.release([window.pages.pop(oldest[1] if spares_the_first else oldest[0])])
        if not self._warned:
            self._warned = True
            _log.warning(
                "The MTP head sees only a window of a request's tokens, for lack of KV memory. "
                "The output is the same, but fewer drafts may be accepted."
            )

    def _drop_from(self, window: Window, first: int) -> None:
        later = [number for number in window.pages if number >= first]
        self._cache.pages.release([window.pages.pop(number) for number in later])

    def _stored(self, tier: Tier, window: Window, end: int) -> list[Span]:
        """The records of pages that it lacks: of its first, and of as many of the last as it has room for."""
        spans = Spans(self._cache.layout, window.keys)
        chunk_pages = self._cache.layout.chunk_pages
        room = min(self._most_pages, len(window.pages) + self._cache.pages.free)
        found: dict[Span, None] = {}
        for number in range(end):
            if number in window.pages or 0 < number <= end - room:
                continue
            index = number // chunk_pages
            whole = [spans.chunk(index)] if (index + 1) * chunk_pages <= end else []
            stored = [span for span in (*whole, spans.page(number)) if tier.chunk_store.contains(span.key)]
            found.update(dict.fromkeys(stored[:1]))
        return list(found)

    def _put(self, window: Window, span: Span, arrays: HostChunk) -> None:
        pool = self._cache.pages
        while pool.free < len(span.pages) and len(window.pages) > 1:
            self._slide(window)
        if pool.free < len(span.pages):
            return
        pages = pool.take(len(span.pages))
        self._store.restore(arrays, pages, whole_chunk=span.kind == "chunk")
        for number, page in zip(span.pages, pages, strict=True):
            if window.pages.setdefault(number, page) != page:
                pool.release([page])
            elif self._cache.tiering.share_prefixes:
                pool.publish(page, window.keys[number])
        window.pages = dict(sorted(window.pages.items()))
        while len(window.pages) > self._most_pages:
            self._slide(window)


def _last_page(window: Window) -> int:
    return next(reversed(window.pages), -1)
