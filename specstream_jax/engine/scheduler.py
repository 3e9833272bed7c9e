"""Chooses the requests of each round and finds them memory. It deals in integers and lists alone."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from offload import History, KVCache, KVLayout, PrefixKeys, Tiering
from specstream_jax.core.request import Request


@dataclass(frozen=True)
class Limits:
    max_requests: int
    max_rows: int  # of a decoding round
    prefill_chunk_tokens: int  # of a prefill round
    max_width: int
    rows_per_node: int = 1  # more with speculative streams


class Work(NamedTuple):
    request: Request
    history: History
    rows: int  # prompt tokens to prefill, or the most nodes to verify; there is room to commit them all


@dataclass
class _Running:
    history: History
    prefilling: bool = True
    last_turn: int = 0


def longest_request(layout: KVLayout, pool_pages: int, tiering: Tiering, limits: Limits) -> int:
    """Most tokens that a request can hold with both tiers to itself."""
    on_device = pool_pages * layout.page_tokens
    can_offload = on_device >= _resident_tokens(layout, tiering, limits) + limits.prefill_chunk_tokens
    return on_device + can_offload * tiering.host_chunks * layout.chunk_tokens


def _resident_tokens(layout: KVLayout, tiering: Tiering, limits: Limits) -> int:
    return tiering.tail_tokens + layout.chunk_tokens + limits.max_width


class Scheduler:
    """First come, first served. Memory is found by offloading, then by queueing, and last by preempting."""

    def __init__(self, cache: KVCache, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Running] = {}  # oldest first
        self.preemptions = 0
        self._keys: dict[Request, PrefixKeys] = {}
        self._turns = itertools.count(1)
        self._prefilled_last = False

    def add(self, request: Request) -> None:
        self._keys[request] = self.cache.keys_for(request.tokens)
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.cache.close(self.running.pop(request).history)
        elif request in self._keys:
            self.waiting.remove(request)
        self._keys.pop(request, None)

    def requeue_all(self) -> None:
        """For when the cache has lost its contents."""
        for request in reversed(self.running):
            if request.done:
                del self._keys[request]
            else:
                self.waiting.appendleft(request)
        self.running.clear()

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_requests and self._fits(self.waiting[0]):
            request = self.waiting.popleft()
            self.running[request] = _Running(self.cache.open(self._keys[request], request.max_length))

    def history(self, request: Request) -> History | None:
        return self.running[request].history if request in self.running else None

    def decoding(self) -> list[Request]:
        return [request for request, state in self.running.items() if not state.prefilling]

    def prefill_is_next(self) -> bool:
        """Slices and decoding rounds take turns, so that neither holds the other up for long."""
        decoding = len(self.decoding())
        yields = decoding and self._prefilled_last and not self._awaits_a_follower()
        self._prefilled_last = decoding < len(self.running) and not yields
        return self._prefilled_last

    def schedule_prefill(self) -> list[Work]:
        left = {}
        for request, state in self.running.items():
            if state.prefilling:
                # Before every slice, since another request may have computed the same prefix meanwhile.
                reused = self.cache.reuse_prefix(state.history, len(request.tokens) - 1)
                if not request.output_length:
                    request.cached_tokens += reused
                left[request] = len(request.tokens) - state.history.length
        work = self._reserve(self._share_slice(left))
        for request, _, tokens in work:
            self.running[request].prefilling = tokens < left[request]
        return work

    def schedule_decode(self, width: int, groups: int = 1) -> list[Work]:
        """The requests that have waited longest, with those that share their document. `groups` take turns."""
        by_wait, documents = sorted(self.decoding(), key=lambda request: self.running[request].last_turn), {}  # type: ignore[var-annotated]
        for request in by_wait:
            documents.setdefault(self._document(request), []).append(request)
        chosen, room = list[Request](), max(1, self.limits.max_rows // (width * self.limits.rows_per_node))
        for readers in documents.values():
            if chosen and (len(chosen) + len(readers) > room // groups or len(chosen) * groups >= len(by_wait)):
                break
            chosen += readers[:room]
        for request in chosen:
            self.running[request].last_turn = next(self._turns)
        return self._reserve({request: min(width, request.max_length - len(request.tokens)) for request in chosen})

    def rebalance(self) -> None:
        """Offloads what is due, or brings history back if no request is about to need the room."""
        self.cache.offload()
        waits_for_room = self.waiting and len(self.running) < self.limits.max_requests
        if not waits_for_room and len(self.decoding()) == len(self.running):
            # Room for every request to grow, or a chunk would come back only to leave again.
            growth = self.cache.layout.pages_for(self.limits.max_width) + 1
            self.cache.restore(spare_pages=len(self.running) * growth)

    def _document(self, request: Request) -> object:
        """Equal for requests that share offloaded history, which crosses the link once if they share a round too."""
        return next((chunk for chunk in self.running[request].history.chunks if chunk.pages is None), request)

    def _awaits_a_follower(self) -> bool:
        """Whether one more slice lets a request join the first round of all that decode, on the same document."""
        decoding = self.decoding()
        if any(self.running[request].last_turn for request in decoding):
            return False
        documents = set(map(self._document, decoding))
        return any(
            state.prefilling
            and self._document(request) in documents
            and len(request.tokens) - state.history.length <= 2 * self.limits.prefill_chunk_tokens
            for request, state in self.running.items()
        )

    def _share_slice(self, left: dict[Request, int]) -> dict[Request, int]:
        """Oldest first. Much shorter prompts may take half, unless they are about to get an older one's KV."""

        def next_page(request: Request) -> object:
            page_tokens = self.cache.layout.page_tokens
            page = self.running[request].history.length // page_tokens
            return self._keys[request][page] if (page + 1) * page_tokens < len(request.tokens) else request

        leaders = {next_page(request): request for request in reversed(left)}
        left = {request: tokens for request, tokens in left.items() if leaders[next_page(request)] is request}
        oldest, room, rows = next(iter(left)), self.limits.prefill_chunk_tokens, dict.fromkeys(left, 0)
        for request in sorted(left, key=left.__getitem__):
            if 2 * left[request] <= left[oldest]:
                rows[request] = min(left[request], room - self.limits.prefill_chunk_tokens // 2)
                room -= rows[request]
        for request in left:
            more = min(left[request] - rows[request], room)
            rows[request], room = rows[request] + more, room - more
        return {request: tokens for request, tokens in rows.items() if tokens}

    def _reserve(self, rows: dict[Request, int]) -> list[Work]:
        work = []
        for request in [request for request in self.running if request in rows]:
            while request in self.running and not self.cache.reserve(self.running[request].history, rows[request]):
                self._preempt_youngest()
            if request in self.running:
                work.append(Work(request, self.running[request].history, rows[request]))
        return work

    def _preempt_youngest(self) -> None:
        assert len(self.running) > 1, "a request that cannot fit alone is refused when it arrives"
        request, state = self.running.popitem()
        self.cache.close(state.history)
        self.waiting.appendleft(request)
        self.preemptions += 1
        if not request.output_length:
            request.cached_tokens = 0

    def _fits(self, candidate: Request) -> bool:
        """Whether all tokens so far, and a little growth, fit in the two tiers. Future output reserves nothing."""
        if not self.running:
            return True
        cache, layout = self.cache, self.cache.layout
        most_resident = _resident_tokens(layout, cache.tiering, self.limits)
        total = resident = slice_pages = 0
        chunks: set[bytes] = set()
        for request in (*self.running, candidate):
            tokens = min(request.max_length, len(request.tokens) + self.limits.max_width + layout.page_tokens)
            keys = cache.chunk_keys(self._keys[request], cache.offloadable_chunks(len(request.tokens) - 1))
            total += layout.pages_for(tokens) - len(keys) * layout.chunk_pages
            resident += layout.pages_for(min(tokens, most_resident))
            chunks.update(keys)
            if tokens > most_resident:
                slice_pages = layout.pages_for(self.limits.prefill_chunk_tokens)
        on_device = total + max(0, len(chunks) - cache.tiering.packed_host_chunks(layout)) * layout.chunk_pages
        everything = total + len(chunks) * layout.chunk_pages
        return everything <= cache.pages.count or max(on_device, resident + slice_pages) <= cache.pages.count
