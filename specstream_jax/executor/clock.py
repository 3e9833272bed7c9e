"""Time, as everything that chooses a width sees it."""

import time
from typing import NamedTuple

from pallas_kernels.runtime import Program

_TICKS = 2**30  # in a second


class Mark(NamedTuple):
    wall: float
    charged: float
    compiled: int


class Clock:
    """Either the wall's time, or the sum of what the cost table says of each pass that has run.

    In 16 bits another width rounds differently. So for a call to give the same tokens again, its widths must follow
    the table, which neither a busy machine nor a restart moves.
    """

    def __init__(self) -> None:
        self.follows_table = True
        self._charged = 0.0
        self._last_result = 0.0

    def restart(self) -> None:
        self._charged = 0.0

    def charge(self, seconds: float) -> None:
        # In whole ticks the sums are exact, so a round takes the same time to the last bit after any prefill.
        self._charged += round(seconds * _TICKS) / _TICKS

    def mark(self) -> Mark:
        return Mark(time.perf_counter(), self._charged, Program.compiled)

    def since(self, mark: Mark) -> float | None:
        """None if the time would include the compiler's."""
        now = self.mark()
        if self.follows_table:
            return now.charged - mark.charged
        return now.wall - mark.wall if now.compiled == mark.compiled else None

    def round_seconds(self, submitted: Mark, issued: Mark) -> float | None:
        """Of a round whose result has just been read. It may have been queued behind another, and another behind it."""
        began = submitted._replace(wall=max(submitted.wall, self._last_result))
        self._last_result = time.perf_counter()
        return issued.charged - submitted.charged if self.follows_table else self.since(began)
