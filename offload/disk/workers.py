"""Threads for work on a disk that may stall. A blocked call cannot be interrupted, so its job is given up instead."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from offload.disk.format import Progress

_MIN_BYTES_PER_SECOND = 5e6

Value = TypeVar("Value")


@dataclasses.dataclass(eq=False)
class _Job:
    work: Callable[[Progress], Any]
    on_none: Callable[[], object]
    timeout: float
    future: Future = dataclasses.field(default_factory=Future)
    deadline: float = math.inf
    ending: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # taken for good by whoever ends it

    def progress(self, count: int) -> None:
        self.deadline = min(time.monotonic() + self.timeout, self.deadline + count / _MIN_BYTES_PER_SECOND)

    def finish(self, value: Any = None, error: Exception | None = None) -> None:
        if not self.ending.acquire(blocking=False) or self.future.cancelled():
            return
        if value is None:
            self.on_none()
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(value)


class Workers:
    """Daemon threads, since the exit would wait for those of a ThreadPoolExecutor."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count = count
        self._timeout = timeout
        self._waiting: collections.deque[_Job] = collections.deque()
        self._running: set[_Job] = set()
        self._changed = threading.Condition()
        self._stopped = False
        self.threads = [threading.Thread(target=self._serve, name="specstream-disk", daemon=True) for _ in range(count)]
        for thread in self.threads:
            thread.start()

    @property
    def available(self) -> bool:
        """False once stopped, and while every thread is in a job that was given up."""
        with self._changed:
            return not self._stopped and sum(job.ending.locked() for job in self._running) < self._count

    def submit(
        self, work: Callable[[Progress], Value], on_none: Callable[[], object] = lambda: None
    ) -> Future[Value | None]:
        """The job's clock starts at its first report of progress. One that is given up has the result None.

        `on_none` is called before anyone can see that result.
        """
        job = _Job(work, on_none, self._timeout)
        with self._changed:
            if not self._stopped:
                self._waiting.append(job)
                self._changed.notify()
                return job.future
        job.finish()
        return job.future

    def expire(self) -> bool:
        """Gives up the jobs that are late, and the waiting ones if no thread is left. Returns whether one was late."""
        with self._changed:
            late = [job for job in self._running if job.deadline < time.monotonic() and not job.ending.locked()]
        for job in late:
            job.finish()
        if not self.available:
            with self._changed:
                waiting = list(self._waiting)
                self._waiting.clear()
            for job in waiting:
                job.finish()
        return bool(late)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            jobs = [*self._running, *self._waiting]
            self._waiting.clear()
            self._changed.notify_all()
        for job in jobs:
            job.finish()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopped)
            if self._stopped:
                return False
            job = self._waiting.popleft()
            if not job.future.set_running_or_notify_cancel():
                return True
            self._running.add(job)
        try:
            value = job.work(job.progress)
        except Exception as error:
            self._leave(job)
            job.finish(error=error)
        else:
            self._leave(job)
            job.finish(value)
        return True

    def _leave(self, job: _Job) -> None:
        """Comes before the result is set, or the job would look given up."""
        with self._changed:
            self._running.remove(job)
