"""Time, as everything that chooses a width sees it."""

import time
from typing import NamedTuple

from pallas_kernels.runtime import Program

_TICKS = 2**30  # in a second


class Mark(NamedTuple):
    seconds: float
    compiled: int


class Clock:
    """Either the wall's time, or the sum of what the cost table says of each pass that has run.

    In 16 bits another width rounds differently. So for a call to give the same tokens again, its widths must follow
    the table, which neither a busy machine nor a restart moves.
    """

    def __init__(self) -> None:
        self.follows_table = True
        self._charged = 0.0

    def restart(self) -> None:
        self._charged = 0.0

    def charge(self, seconds: float) -> None:
        # In whole ticks the sums are exact, so a round takes the same time to the last bit after any prefill.
        self._charged += round(seconds * _TICKS) / _TICKS

    def mark(self) -> Mark:
        return Mark(self._charged if self.follows_table else time.perf_counter(), Program.compiled)

    def since(self, mark: Mark) -> float | None:
        """None if the time would include the compiler's."""
        now = self.mark()
        if now.compiled != mark.compiled and not self.follows_table:
            return None
        return now.seconds - mark.seconds
