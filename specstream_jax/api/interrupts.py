"""Lets a round end before Ctrl-C takes effect, since one that is cut short loses every request's KV."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferring_interrupt() -> Iterator[None]:
    """A second Ctrl-C does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    caught: list[object] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def defer(_number: int, frame: object) -> None:
        caught.append(frame)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        signal.raise_signal(signal.SIGINT)
