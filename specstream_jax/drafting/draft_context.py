"""What the draft model keeps of each request, within its own context length and memory."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from offload import History, KVCache
from specstream_jax.core.request import Request

HEAD_TOKENS = 64  # the start of a prompt draws much attention, and holds the instructions
SMALLEST_WINDOW = 8

_log = logging.getLogger("specstream")


@dataclass
class Context:
    tokens: list[int]  # the request's, less `skipped` from the middle
    skipped: int
    history: History
    resume: int  # the tokens that a repeat of the prompt would find in the prefix cache
    seated: bool = False  # whether the cache has opened the history. A hybrid has only so many slots of state

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.history.length :]


class Contexts:
    """A request that does not fit is seen through a window. That costs acceptance, never correctness."""

    def __init__(self, cache: KVCache, max_context: int, warns: bool = True) -> None:
        self._cache = cache
        self._page_tokens = cache.layout.page_tokens
        self._pool_tokens = cache.pages.count * self._page_tokens
        self._longest = min(max_context, self._pool_tokens)
        self._contexts: dict[Request, Context] = {}
        self._warned = not warns

    def __getitem__(self, request: Request) -> Context:
        context = self._contexts[request]
        context.tokens += request.tokens[len(context.tokens) + context.skipped :]
        return context

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        """Below 1, `prompt_ratio` keeps that share of the prompt, half from each end."""
        kept = max(1, int(prompt_ratio / 2 * request.prompt_length))
        skipped = max(0, request.prompt_length - 2 * kept) if prompt_ratio < 1 else 0
        context = self._start(request, kept, skipped)
        if self.seat(request):
            self._cache.reuse_prefix(context.history, len(context.tokens) - 1)
        promised = sum(self._missing(other) for other in self._contexts.values() if other is not context)
        free = context.history.length + self._cache.pages.free * self._page_tokens - promised
        room = min(self._longest, max(free, self._pool_tokens // len(self._contexts)))
        if len(context.tokens) > room:
            self._narrow(request, max(room * 3 // 4, 1))

    def close(self, request: Request) -> None:
        context = self._contexts.pop(request)
        if context.seated:
            self._cache.close(context.history)

    def seat(self, request: Request) -> bool:
        """False while the request has to wait for another's slot, as a worker's may with many targets."""
        context = self._contexts[request]
        if not context.seated and self._cache.can_open:
            context.history = self._cache.open(context.history.keys)
            context.seated = True
            self._cache.plan_snapshots(context.history, context.resume, () if context.skipped else request.boundaries)
        return context.seated

    def clear(self) -> None:
        self._contexts.clear()

    def make_room(self, requests: Iterable[Request]) -> list[Request]:
        """Reserves pages for all their tokens, and returns those that got them."""
        wanting = list(filter(self.seat, requests))
        for context in map(self.__getitem__, wanting):
            # Not past the prompt, or a repeat would find its own output, and draft from KV that is rounded otherwise.
            self._cache.reuse_prefix(context.history, context.resume)
        # Room for one may be taken from another, which then asks again.
        while short := next((request for request in wanting if not self._reserve(request)), None):
            too_long = len(self[short].tokens) > self._longest
            seated = (request for request, context in self._contexts.items() if context.seated)
            crowded = short if too_long else max(seated, key=lambda other: len(self[other].tokens))
            if (window := len(self[crowded].tokens) // 2) >= SMALLEST_WINDOW:
                self._narrow(crowded, window)
            else:
                wanting.remove(short)
        return wanting

    def _reserve(self, request: Request) -> bool:
        context = self[request]
        missing = len(context.tokens) - context.history.length
        return len(context.tokens) <= self._longest and self._cache.reserve(context.history, missing)

    def _missing(self, context: Context) -> int:
        return max(0, len(context.tokens) - len(context.history.resident_pages()) * self._page_tokens)

    def _narrow(self, request: Request, window: int) -> None:
        # The cut moves in coarse steps, so that the next turn of a chat finds the same window in the prefix cache.
        step = 1 << max(0, window.bit_length() - 3)
        self.close(request)
        skipped = -((window - len(request.tokens)) // step) * step
        context = self._start(request, min(HEAD_TOKENS, window // 4), skipped)
        if self.seat(request):
            self._cache.reuse_prefix(context.history, context.resume)
        if not self._warned:
            self._warned = True
            _log.warning(
                "The draft model sees %d of a request's %d tokens, for lack of context length or KV memory. "
                "The output is the same, but fewer drafts will be accepted.",
                len(context.tokens),
                len(request.tokens),
            )

    def _start(self, request: Request, head: int, skipped: int) -> Context:
        tokens = request.tokens[:head] + request.tokens[head + skipped :]
        resume = max(0, request.prompt_length - skipped - 1) // self._page_tokens * self._page_tokens
        history = History(self._cache.keys_for(tokens, request.params.cache_salt))
        self._contexts[request] = Context(tokens, skipped, history, resume)
        return self._contexts[request]
