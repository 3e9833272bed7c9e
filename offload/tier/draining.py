"""Empties backlogs where no round does."""

import logging
import threading
import time
from collections.abc import Sequence

from offload.tier.backlog import Backlog

_PAUSE_SECONDS = 0.005
_PATIENCE_SECONDS = 30.0  # with a store that takes nothing

_log = logging.getLogger("specstream")


class Drain:
    """Whoever changes the caches holds `lock`."""

    def __init__(self, backlogs: Sequence[Backlog]) -> None:
        self.lock = threading.RLock()
        self._backlogs = backlogs
        self._in_background = False

    def advance(self) -> int:
        """Waits for nothing. Returns how many records are left."""
        with self.lock:
            for backlog in self._backlogs:
                backlog.advance()
            return sum(map(len, self._backlogs))

    def start(self) -> None:
        """As `finish`, on a thread for which the interpreter waits at its exit."""
        with self.lock:
            if self.advance() and not self._in_background:
                self._in_background = True
                threading.Thread(target=self._run, name="specstream-drain", daemon=False).start()

    def finish(self) -> None:
        """Returns once the stores have all, or have stalled."""
        before = 0
        deadline = 0.0
        while left := self.advance():
            if left != before:
                before = left
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                self._give_up(left)
            time.sleep(_PAUSE_SECONDS)

    def _run(self) -> None:
        try:
            self.finish()
        finally:
            self._in_background = False
        self.start()  # in case more came just then

    def _give_up(self, left: int) -> None:
        _log.warning("The disk has taken no KV for %.0f s, so %d records are not written.", _PATIENCE_SECONDS, left)
        with self.lock:
            for backlog in self._backlogs:
                backlog.lost += len(backlog)
                backlog.clear()
