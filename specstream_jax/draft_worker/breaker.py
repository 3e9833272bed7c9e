"""Stops a target from waiting for a draft worker that keeps failing it."""

MOST_MISSES = 3
FIRST_PAUSE = 0.5  # seconds before a probe
LONGEST_PAUSE = 30.0
PROBE_SECONDS = 0.5


class CircuitBreaker:
    """Closed, it lets drafts through. A worker that comes back is on trial: one more miss doubles the pause."""

    def __init__(self) -> None:
        self.closed = True
        self._misses = 0
        self._pause = FIRST_PAUSE
        self._next_probe = 0.0

    def succeeded(self) -> None:
        self._misses = 0
        self._pause = FIRST_PAUSE

    def missed(self) -> bool:
        """Whether that was one too many."""
        self._misses += 1
        return self._misses >= MOST_MISSES

    def open(self, now: float) -> None:
        self.closed = False
        self._next_probe = now + self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def probe_due(self, now: float) -> bool:
        if now < self._next_probe:
            return False
        self._next_probe = now + PROBE_SECONDS
        return True

    def close(self) -> None:
        self.closed = True
        self._misses = MOST_MISSES - 1
