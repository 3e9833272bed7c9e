"""The limits on the schemas of one request. docs/limits.md states them."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import CancelledError
from typing import Any

LIMITS = {
    "JSON values": 250_000,
    "characters": 4_000_000,
    "properties": 10_000,
    "enum values": 20_000,
    "$ref targets": 2_500,
}
MAX_PATTERN_CHARACTERS = 20_000
MAX_SECONDS = 10  # of CPU time, so that a busy machine refuses nothing more
MAX_BYTES = 2 * 2**30


class LimitError(ValueError):
    """Its message goes on from the name of the field at fault."""


def too_costly() -> LimitError:
    return LimitError(
        f"takes more than {MAX_SECONDS} s or {MAX_BYTES // 2**30} GiB to compile. Simplify the schema: "
        "the usual causes are thousands of optional properties, and allOf over many alternatives."
    )


class Budget:
    """Belongs to the thread that made it."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self._cancelled = cancelled
        self._deadline = time.thread_time() + MAX_SECONDS
        self._spent: Counter[str] = Counter()

    def again(self) -> "Budget":
        """For a second pass over the same schemas."""
        self._spent.clear()
        return self

    def check(self) -> None:
        if self._cancelled and self._cancelled.is_set():
            raise CancelledError
        if time.thread_time() > self._deadline:
            raise too_costly()

    def spend(self, what: str, count: int) -> None:
        self._spent[what] += count
        if self._spent[what] > LIMITS[what]:
            raise LimitError(f"has more than {LIMITS[what]:,} {what} in its schemas. Make them smaller.")

    def measure(self, schema: Any) -> None:
        """Counts a part each time that it occurs, since a Python program's dicts may be shared."""
        pending = [schema]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                self.spend("characters", len(value))
            elif isinstance(value, Mapping | list | tuple):
                self.spend("JSON values", len(value))
                pending += [*value, *value.values()] if isinstance(value, Mapping) else value
