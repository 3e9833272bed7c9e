"""Keeps a request out of the rounds while its KV comes back from the tier below the prefix cache."""

import time
from collections.abc import Callable, Container
from concurrent import futures

from offload import History, Tier
from specstream_jax.core.request import Request
from specstream_jax.drafting import Drafter
from specstream_jax.engine.scheduler import Scheduler

_PAUSE_SECONDS = 0.01  # the most that a new request waits while all others wait for the disk
_POLL_SECONDS = 0.001


class Restoring:
    """First the target's KV, and then the drafter's."""

    def __init__(
        self, tier: Tier, scheduler: Scheduler, drafter: Drafter, open_draft: Callable[[Request, History], None]
    ) -> None:
        self._restorer = tier.restorer
        self._scheduler = scheduler
        self._drafter = drafter
        self._open_draft = open_draft
        self._settled: dict[History, bool] = {}  # whether the drafter has been offered all that the target has
        self._waited: set[Request] = set()  # before the last round

    def advance(self, in_flight: Container[Request]) -> bool:
        """Before each round, so that a prompt also goes on past a gap that it has computed. True if any waits."""
        scheduler = self._scheduler
        self._settled = {
            state.history: self._settled.get(state.history, False)
            for state in scheduler.running.values()
            if state.prefilling
        }
        # Reads under way come first. An older request may wait for them, and its pause would leave them untaken.
        prefilling = sorted(scheduler.prefilling().items(), key=lambda item: item[0] not in self._waited)
        self._waited = set()
        for request, history in prefilling:
            if request not in in_flight and self._waits(request, history):
                self._waited.add(request)
                scheduler.hold(request)
                if scheduler.paused:
                    break
        return bool(self._waited)

    def has_more(self) -> bool:
        """Whether a prompt could go on from the store, which it cannot with a chunk in flight."""
        unheld = self._scheduler.prefilling().items()
        return any(self._restorer.has_more(history, request.reusable_tokens) for request, history in unheld)

    def pause(self) -> None:
        """For when no request can run."""
        if awaited := self._restorer.awaited:
            futures.wait(awaited, _PAUSE_SECONDS, futures.FIRST_COMPLETED)
        else:
            time.sleep(_POLL_SECONDS)

    def _waits(self, request: Request, history: History) -> bool:
        start = history.length
        if not self._restorer.is_restoring(history):
            self._scheduler.cache.reuse_prefix(history, request.reusable_tokens)
        waits = self._restorer.advance(history, request.reusable_tokens)
        if history.length > start:
            self._settled[history] = False
            request.count_cached(history.length - start)
        if not (waits or self._settled[history]):
            self._open_draft(request, history)
            waits = self._drafter.restore(request, history.length)
            self._settled[history] = not waits
        return waits
