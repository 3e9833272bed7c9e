"""A request's `LogitsProcessor` under a grammar. Threads compute its masks, so that a slow one delays nobody else."""

import logging
import time
from collections.abc import Sequence
from concurrent import futures

import numpy as np

from specstream_jax.api.grammar.masks import Masks
from specstream_jax.api.grammar.vocabulary import Mask
from specstream_jax.core.logits_processors import LogitsEdit

_ROUND_SECONDS = 0.02  # how long a round waits for one request's masks
_PATIENT_SECONDS = 1.0

Job = futures.Future[Mask | str | None]

_log = logging.getLogger("specstream")


class Workers:
    """Threads start only when none is idle. Grammars that have proved slow share two, and so two cores."""

    def __init__(self) -> None:
        self.quick = futures.ThreadPoolExecutor(256, "mask")
        self.slow = futures.ThreadPoolExecutor(2, "slow-mask")


class Constraint:
    """A mask that is late changes no token. A draft node then allows none, and is the next round's root instead."""

    def __init__(self, masks: Masks, prompt_length: int, workers: Workers) -> None:
        self._masks = masks
        self._workers = workers
        self._seen = prompt_length
        self._uncommitted: list[int] = []  # what `_masks` has yet to hear of
        self._jobs: dict[tuple[int, ...], Job] = {}  # by path
        self._running: Job | None = None  # the last that a thread got; one runs at a time
        self._allowance: float | None = None  # what is left of the round's wait; None for no limit
        self._patient = False
        self._failure: str | None = None

    def ready(self, tokens: Sequence[int], patient: bool) -> bool:
        """Before each round. A `patient` one serves nobody else, so its course need not depend on timing."""
        self._patient = patient
        self._allowance = _PATIENT_SECONDS if patient else _ROUND_SECONDS
        self._commit(tokens)
        return self._finished((), self._allowance) is not None

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        self._commit(tokens)
        job = self._finished(tuple(path), self._allowance if path else None)
        mask = job.result() if job else "late"
        return LogitsEdit(allowed=np.zeros(self._masks.size, bool) if isinstance(mask, str) else mask)

    def fault(self, tokens: Sequence[int]) -> str | None:
        self._commit(tokens)
        job = self._finished((), None)
        mask = job and job.result()
        return mask if isinstance(mask, str) else None

    def _commit(self, tokens: Sequence[int]) -> None:
        if new := tuple(tokens[self._seen :]):
            self._seen = len(tokens)
            self._uncommitted += new
            self._jobs = {path[len(new) :]: job for path, job in self._jobs.items() if path[: len(new)] == new}

    def _finished(self, path: tuple[int, ...], seconds: float | None) -> Job | None:
        """The node's job, if it ends within `seconds`."""
        if self._running and (seconds is None or self._patient):
            futures.wait([self._running], seconds)
        if path not in self._jobs:
            if seconds is None:
                job: Job = futures.Future()
                job.set_result(self._compute(self._take_uncommitted(), path))
                self._jobs[path] = job
            elif not self._running or self._running.done():
                self._start(path, seconds)
        return self._jobs[path] if path in self._jobs and self._jobs[path].done() else None

    def _start(self, path: tuple[int, ...], seconds: float) -> None:
        compiled = self._masks.compiled
        slow = compiled.slow and not self._patient
        if path and (slow or seconds <= 0):
            return
        pool = self._workers.slow if slow else self._workers.quick
        self._running = self._jobs[path] = pool.submit(self._compute, self._take_uncommitted(), path)
        if not slow:
            began = time.perf_counter()
            if futures.wait([self._running], seconds).not_done:
                compiled.slow = True  # so that the other choices of its request are not waited for
            self._allowance = seconds - (time.perf_counter() - began)

    def _take_uncommitted(self) -> list[int]:
        tokens = self._uncommitted
        self._uncommitted = []
        return tokens

    def _compute(self, new: list[int], path: tuple[int, ...]) -> Mask | str | None:
        if self._failure:
            return self._failure
        began = time.thread_time()
        try:
            self._masks.commit(new)
            mask = self._masks.at(path)
        except Exception:  # in a round, it would end the engine and all other requests
            _log.exception("A grammar's mask has failed")
            self._failure = f"{self._masks.compiled.owner} cannot be enforced on this reply; the log says why."
            return self._failure
        self._masks.compiled.slow = time.thread_time() - began > _ROUND_SECONDS
        return mask
