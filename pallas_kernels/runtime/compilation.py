"""Compiles many programs: while the caller waits, or behind its back."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from pallas_kernels.runtime.program import Program

_log = logging.getLogger("specstream")


def compile_together(programs: Iterable[Program]) -> Iterator[jax.stages.Compiled]:
    """On several threads, since the compiler leaves most cores idle."""
    threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        yield from threads.map(Program.compile, dict.fromkeys(programs))
    finally:
        threads.shutdown(cancel_futures=True)


class BackgroundCompilation:
    """One program at a time, which leaves the other cores to the requests that run meanwhile."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._cancelled = False
        self._thread = threading.Thread(target=self._compile, args=(programs,), name="compile")
        self._thread.start()

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, timeout: float) -> None:
        self._thread.join(timeout)

    def cancel(self) -> None:
        """Waits for the program in hand, since XLA cannot be interrupted."""
        self._cancelled = True
        self._thread.join()

    def _compile(self, programs: Sequence[Program]) -> None:
        for program in programs:
            if self._cancelled or not threading.main_thread().is_alive():
                return
            try:
                program.compile()
            except Exception:
                _log.exception("Compiling %s failed. It is tried again when a request needs it.", program.name)
