"""The thread that owns the engine, and the event loop's way to it."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from specstream_jax.core.request import Request
from specstream_jax.core.results import Delta
from specstream_jax.protocols.errors import ApiError, queue_is_full, request_failed
from specstream_jax.serving.metrics import Metrics, Timeline
from specstream_jax.serving.request_log import current_work

if TYPE_CHECKING:
    from specstream_jax.engine.engine import Engine
    from specstream_jax.serving.side_job import SideJob

_log = logging.getLogger("specstream")


class Mailbox:
    """The output of one call's requests. It never blocks the engine, and holds at most their whole output."""

    def __init__(self, choices: int, stream: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.stream = stream
        self.unfinished = choices
        self._deltas: list[tuple[int, Delta]] = []
        self._error: ApiError | None = None
        self._work = current_work()
        self._filled = asyncio.Event()

    def put(self, index: int, item: Delta | ApiError) -> None:
        if isinstance(item, ApiError):
            self._error = item
            self._work.failure = item.status
        else:
            self._deltas.append((index, item))
        self._filled.set()

    async def take(self, timeout: float | None = None) -> list[tuple[int, Delta]]:
        """All that has come, by choice. Nothing, if the time runs out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._filled.wait()
        if self._error:
            raise self._error
        deltas = self._deltas
        self._deltas = []
        self._filled.clear()
        self.unfinished -= sum(delta.finish_reason is not None for _, delta in deltas)
        return deltas


class _Open(NamedTuple):
    mailbox: Mailbox
    index_in_call: int
    timeline: Timeline


class Worker:
    """The public methods belong to one event loop. They pass orders to the thread, which obeys between rounds."""

    def __init__(self, engine: "Engine", metrics: Metrics, capacity: int, side_job: "SideJob | None" = None) -> None:
        self._engine = engine
        self._metrics = metrics
        self._capacity = capacity
        self._reserved = 0
        self._side_job = side_job
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._open: dict[Request, _Open] = {}
        self._held_back: dict[Mailbox, deque[Request]] = {}  # open, and not yet given to the engine
        self._ending = threading.Lock()  # so that no request is queued after the thread's last look
        self._end: str | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if self._end:
            raise ApiError(503, self._end)

    @contextlib.contextmanager
    def reserving(self, requests: int) -> Iterator[None]:
        """Holds places in the queue, from before tokenising until the last byte is sent."""
        self.check_health()
        if requests > self._capacity:
            raise ApiError(400, f"n times the prompts is {requests}, and at most {self._capacity} can be open.", "n")
        if self._reserved + requests > self._capacity:
            self._metrics.refused()
            raise queue_is_full()
        self._reserved += requests
        try:
            yield
        finally:
            self._reserved -= requests

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request], stream: bool, arrival: float) -> Iterator[Mailbox]:
        """Leaving cancels whatever has not ended."""
        mailbox = Mailbox(len(requests), stream)
        timelines = [Timeline(arrival) for _ in requests]
        with self._ending:
            self.check_health()
            self._orders.put(partial(self._add, requests, mailbox, timelines))
        work = current_work()
        work.requests = requests
        work.timelines = timelines
        try:
            yield mailbox
        finally:
            if mailbox.unfinished:
                self._orders.put(partial(self._cancel, requests, mailbox))

    def stop(self) -> None:
        """Open requests get an error once the round in progress ends."""
        self._refuse_more("The server is shutting down.")
        self._orders.put(lambda: None)

    def join(self) -> None:
        self._thread.join()

    def _refuse_more(self, reason: str) -> None:
        with self._ending:
            self._end = self._end or reason

    def _run(self) -> None:
        status = 503
        try:
            while not self._end:
                self._obey(wait=not (self._engine.busy or self._side_job))
                if not (self._side_job and self._side_job.takes_turn(self._engine.busy)):
                    self._round()
        except BaseException:
            _log.exception("The engine has failed")
            status = 500
            self._refuse_more("The engine has failed; the server's log says why. Restart the server.")
        self._obey(wait=False)
        _post([(entry, ApiError(status, str(self._end))) for entry in self._open.values()])

    def _obey(self, wait: bool) -> None:
        if wait:
            self._orders.get()()
        while not self._orders.empty():
            self._orders.get()()

    def _add(self, requests: Sequence[Request], mailbox: Mailbox, timelines: Sequence[Timeline]) -> None:
        self._open |= {request: _Open(mailbox, index, timelines[index]) for index, request in enumerate(requests)}
        self._held_back[mailbox] = deque(requests)
        self._metrics.held_back += len(requests)
        # The rest join the queue as these end, so that other calls do not wait behind them all.
        for _ in requests[: self._engine.scheduler.limits.max_requests]:
            self._release_next(mailbox)

    def _release_next(self, mailbox: Mailbox) -> None:
        held_back = self._held_back.get(mailbox)
        if held_back and not self._end:
            self._engine.add(held_back.popleft(), call=mailbox)
            self._metrics.held_back -= 1
            if not held_back:
                del self._held_back[mailbox]

    def _cancel(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        held_back = set(self._held_back.pop(mailbox, ()))
        self._metrics.held_back -= len(held_back)
        for request in requests:
            if self._open.pop(request, None) and not self._end:
                if request not in held_back:
                    self._engine.remove(request)
                self._metrics.ended("abort")

    def _round(self) -> None:
        start = time.perf_counter()
        requests = self._engine.step() if self._engine.busy and not self._end else []
        self._metrics.record(start, [(request, self._open[request].timeline) for request in requests])
        mail: list[tuple[_Open, Delta | ApiError]] = []
        for request in requests:
            entry = self._open.pop(request) if request.done else self._open[request]
            if request.done:
                self._release_next(entry.mailbox)
            if request.error:
                mail.append((entry, request_failed(request.error)))
            elif (request.done or entry.mailbox.stream) and (delta := request.take_delta()):
                mail.append((entry, delta))
        _post(mail)


def _post(mail: Sequence[tuple[_Open, Delta | ApiError]]) -> None:
    """Wakes the loop once for a whole round."""

    def deliver() -> None:
        for entry, item in mail:
            entry.mailbox.put(entry.index_in_call, item)

    if mail:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
            mail[0][0].mailbox.loop.call_soon_threadsafe(deliver)
