"""Makes SIGTERM, which schedulers and `docker stop` send, end a command as Ctrl-C does."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

# `timeout` and job schedulers signal a process and also its group. A second Ctrl-C would not wait for the save.
_SAME_REQUEST_SECONDS = 10


class Terminated(KeyboardInterrupt):
    """The interrupt came from SIGTERM."""


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """It goes through SIGINT's handler, so that whatever defers Ctrl-C defers this too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    terminated_at = -math.inf

    def terminate(*_: object) -> None:
        nonlocal terminated_at
        if time.monotonic() - terminated_at > _SAME_REQUEST_SECONDS:
            terminated_at = time.monotonic()
            signal.raise_signal(signal.SIGINT)

    def interrupt_if_terminated(*_: object) -> None:
        if terminated_at > -math.inf:
            raise KeyboardInterrupt

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if previous[signal.SIGINT] == signal.SIG_IGN:  # as in a script's background job
        signal.signal(signal.SIGINT, interrupt_if_terminated)
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt:
        if terminated_at > -math.inf:
            raise Terminated from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
