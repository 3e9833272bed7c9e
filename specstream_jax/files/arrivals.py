"""Reads a pipe without waiting for its writer."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def as_they_arrive(items: Iterable[Item], ahead: int, busy: Callable[[], bool]) -> Iterator[Item | None]:
    """Where the next item has not come, gives None while the caller is `busy`, and otherwise waits for it."""
    arrived: queue.Queue[Item | Exception] = queue.Queue(ahead)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(StopIteration())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()  # nothing can call off a read that waits
    while True:
        item = None if busy() and arrived.empty() else arrived.get()
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
