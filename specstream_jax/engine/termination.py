"""Finishes the disk tier's writes on SIGTERM, in a program that has no handler of its own and would die at once."""

import os
import signal
import threading
import weakref

from specstream_jax.engine.engine import Engine

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_finished = threading.Event()
os.register_at_fork(after_in_child=_engines.clear)  # a child has none of their threads


def finish_on_sigterm(engine: Engine) -> None:
    """The process then dies of the signal, as it would have. Only the main thread can install a handler."""
    _engines.add(engine)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)


def _terminate(*_: object) -> None:
    if _engines and not _finished.is_set():
        # The code that the signal interrupted may hold a lock that writing needs, so it must be able to go on.
        threading.Thread(target=_finish, args=(list(_engines), threading.get_ident()), name="terminate").start()
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _finish(engines: list[Engine], main_thread: int) -> None:
    try:
        for engine in engines:
            engine.close_disk()
    finally:
        _finished.set()
        signal.pthread_kill(main_thread, signal.SIGTERM)
