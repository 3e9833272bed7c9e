"""Threads for the work around a request, arranged so that slow work waits only behind its like."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from specstream_jax.protocols.errors import ApiError

# By the most bytes that a job reads or writes. Few for the large, since tokenising takes a hundred times a text's size.
THREADS = {64 << 10: 8, 2 << 20: 4, math.inf: 2}

_T = TypeVar("_T")


class Lanes:
    """For one kind of work, a pool of threads for each size. The methods belong to one event loop."""

    def __init__(self, name: str) -> None:
        self._pools = {size: ThreadPoolExecutor(count, thread_name_prefix=name) for size, count in THREADS.items()}
        self._awaited: set[asyncio.Future[Any]] = set()
        self._closed = False

    async def run(self, size: int, job: Callable[[], _T]) -> _T:
        """If the caller is cancelled, a job that has not begun never does."""
        pool = next(pool for largest, pool in self._pools.items() if size <= largest)
        outcome = asyncio.get_running_loop().run_in_executor(pool, job)
        self._awaited.add(outcome)
        try:
            return await outcome
        except asyncio.CancelledError:
            if self._closed:
                raise ApiError(503, "The server is shutting down.") from None
            raise
        finally:
            self._awaited.remove(outcome)

    def abandon(self) -> None:
        """Those who wait get an error."""
        self._closed = True
        for outcome in self._awaited:
            outcome.cancel()
