"""Unloads programs that have long been unused.

On a CPU each kernel takes memory mappings of its own, some 150 for a program. Linux allows a process 65,530, and XLA
crashes when they run out, which some twenty LLMs of different sizes would bring about.
"""

import gc
import sys
import threading
import weakref
from pathlib import Path
from typing import Protocol

MOST_MAPPINGS = 32_000
KEPT_PROGRAMS = 96  # more than an engine runs


class Unloadable(Protocol):
    last_use: int

    def unload(self) -> None: ...


_loaded: "weakref.WeakSet[Unloadable]" = weakref.WeakSet()
_lock = threading.Lock()


def note_loaded(program: Unloadable) -> None:
    with _lock:
        _loaded.add(program)
        stale = sorted(_loaded, key=lambda each: each.last_use)[:-KEPT_PROGRAMS]
        # Many at a time, since a collection is slow.
        if 3 * len(stale) < KEPT_PROGRAMS or mappings() <= MOST_MAPPINGS:
            return
        for each in stale:
            each.unload()
            _loaded.remove(each)
    gc.collect()


def mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n") if sys.platform == "linux" else 0
