"""Keeps compiled grammars, and refusals, so that a schema costs its time once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from specstream_jax.api.grammar.trial import POLL_SECONDS

T = TypeVar("T")

_MAX_ENTRIES = 128
_MAX_WEIGHT = 8_000_000  # characters of schemas


class Cache(Generic[T]):
    """The least recently used go first. Threads that want the same key wait for the one that makes it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[T | str, int]] = OrderedDict()  # a string is a refusal's message
        self._making: set[bytes] = set()
        self._changed = threading.Condition()

    def get(self, key: bytes, weight: int, make: Callable[[], T], check: Callable[[], None]) -> T:
        """`check` ends a wait by raising."""
        with self._changed:
            while key in self._making:
                check()
                self._changed.wait(POLL_SECONDS)
            if key in self._entries:
                self._entries.move_to_end(key)
                return _opened(self._entries[key][0])
            self._making.add(key)
        outcome: T | str | None = None
        try:
            outcome = make()
        except ValueError as error:
            outcome = str(error)
        finally:
            with self._changed:
                self._making.remove(key)
                if outcome is not None:
                    self._keep(key, outcome, weight)
                self._changed.notify_all()
        return _opened(outcome)

    def _keep(self, key: bytes, outcome: T | str, weight: int) -> None:
        self._entries[key] = (outcome, weight)
        while len(self._entries) > 1 and self._is_over():
            self._entries.popitem(last=False)

    def _is_over(self) -> bool:
        return len(self._entries) > _MAX_ENTRIES or sum(weight for _, weight in self._entries.values()) > _MAX_WEIGHT


def _opened(outcome: T | str) -> T:
    if isinstance(outcome, str):
        raise ValueError(outcome)
    return outcome
