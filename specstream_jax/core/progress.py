"""Progress of the slow steps: as log records for a program that listens, and otherwise as a bar for a person."""

import logging
import sys
from typing import Any, NamedTuple

TIMED_LINES = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")  # for a server's log

_DELAY_SECONDS = 1.0  # a step that ends sooner shows nothing

_log = logging.getLogger("specstream.progress")


class Progress(NamedTuple):
    label: str
    done: int
    total: int
    unit: str


class _Bar:
    def __init__(self) -> None:
        self._tqdm: Any = None
        self._step: tuple[str, int] | None = None

    def show(self, progress: Progress) -> None:
        from tqdm import tqdm

        label, done, total, unit = progress
        if (label, total) != self._step:
            self.clear()
            self._step = label, total
            # What came from a cache at once must not count toward the speed, and so toward the time left.
            self._tqdm = tqdm(
                desc=label, total=total, initial=done, unit=f" {unit}s", leave=False, delay=_DELAY_SECONDS, miniters=0
            )
        self._tqdm.update(done - self._tqdm.n)
        if done == total:
            self.clear()

    def clear(self) -> None:
        if self._step:
            self._tqdm.close()
        self._step = None


_bar = _Bar()


def report_progress(label: str, done: int, total: int, unit: str) -> None:
    progress = Progress(label, done, total, unit)
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s: %d of %d %ss", label, done, total, unit, extra={"progress": progress})
    elif _log.level == logging.NOTSET and _someone_watches():
        _bar.show(progress)


def clear_progress() -> None:
    """For a step that will not reach its end."""
    _bar.clear()


def _someone_watches() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
