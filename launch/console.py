"""All that goes to stderr: progress, notices, and the closing line."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from specstream_jax.core.progress import TIMED_LINES, Progress
from specstream_jax.core.results import Result, Stats, summary
from specstream_jax.core.sizes import format_bytes

# Their bars say how long is left, and must outlast the others.
_JOB_UNITS = ("request", "question", "window", "prompt", "step")


class _Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.quiet = False  # while text streams to the same terminal
        self._bar: Any = None
        self._shown: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.quiet and record.levelno < logging.WARNING:
            return
        if progress := getattr(record, "progress", None):
            self._advance(progress)
        elif record.name != "specstream.compile":
            self._print(self.format(record))
        elif not (self._shown and self._shown.label == "Compiling"):
            self._advance(Progress("Compiling", 1, 0, "program"))
        elif not self._shown.total:
            self._advance(self._shown._replace(done=self._bar.n + 1))

    def clear(self) -> None:
        if self._shown:
            self._bar.close()
        self._shown = None

    @property
    def _shows_job(self) -> bool:
        return self._shown is not None and self._shown.unit in _JOB_UNITS

    def _print(self, message: str) -> None:
        if not self._shows_job:
            self.clear()
        elif sys.stderr.isatty():
            self._bar.clear()
        else:
            message = f"\n{message}"
        print(message, file=sys.stderr)

    def _advance(self, progress: Progress) -> None:
        from tqdm import tqdm

        label, done, total, unit = progress
        if self._shows_job and unit not in _JOB_UNITS:
            self._bar.set_postfix_str(label.lower() + f" {done}/{total}" * bool(total), refresh=False)
            self._bar.update(0)
            return
        if not self._shown or (label, total) != (self._shown.label, self._shown.total):
            self.clear()
            if unit == "token" and done == total:  # all but its end was cached
                return
            terminal, self._shown = sys.stderr.isatty(), progress
            self._bar = tqdm(
                desc=label,
                total=total or None,
                initial=done,
                unit=f" {unit}s",
                leave=not terminal,
                mininterval=0.1 if terminal else 10,
                miniters=0,
                smoothing=0,  # results come in bursts
            )
        self._bar.set_postfix_str("", refresh=False)
        self._bar.update(done - self._bar.n)
        if done == total > 0:
            self.clear()


_console = _Console()


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA's notes to its own developers
    logger = logging.getLogger("specstream")
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(_console)
    try:
        yield
    finally:
        _console.clear()
        logger.removeHandler(_console)
        logger.setLevel(level)
        logger.propagate = True


@contextlib.contextmanager
def with_times() -> Iterator[None]:
    """For a command that runs for days."""
    _console.setFormatter(TIMED_LINES)
    try:
        yield
    finally:
        _console.setFormatter(None)


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """While the user types."""
    _console.clear()
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = False


def write_stream(pieces: Iterator[str]) -> None:
    """Prints text as it comes, with no progress bars in between."""
    try:
        for piece in pieces:
            _console.clear()
            _console.quiet = True
            print(piece, end="", flush=True)
        print(flush=True)
    finally:
        _console.quiet = False


def say(message: str) -> None:
    _console.clear()
    print(message, file=sys.stderr)


def say_speed(result: Result, stats: Stats) -> None:
    say(f"[{summary(result)}; {describe_rounds(stats)}; seed {result.seed}]")


def describe_rounds(stats: Stats) -> str:
    return f"accept length {stats.accept_length:.2f}; {format_bytes(stats.streamed_bytes)} streamed"
