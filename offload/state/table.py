"""The snapshots in host memory, and which of them gives way."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

from offload.state.store import Snapshot


class _Kept(NamedTuple):
    snapshot: Snapshot
    worth: int


class SnapshotTable:
    """By the key of the page at whose end each was taken.

    Of the half that was used least recently, the one that spares the fewest tokens gives way. So a burst of short
    prompts does not cost a long document its hits. Each eviction ages the rest, so none stays for ever.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._kept: OrderedDict[bytes, _Kept] = OrderedDict()  # the least recently used first
        self._age = 0

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept

    def get(self, key: bytes) -> Snapshot | None:
        return self._kept[key].snapshot if key in self._kept else None

    def make_room(self, key: bytes) -> None:
        self._kept.pop(key, None)
        if len(self) == self.capacity:
            older = itertools.islice(self._kept, (len(self) + 1) // 2)
            victim = min(older, key=lambda each: self._kept[each].worth)
            self._age = max(self._age, self._kept.pop(victim).worth)

    def put(self, key: bytes, snapshot: Snapshot, tokens: int) -> None:
        self._kept[key] = _Kept(snapshot, self._age + tokens)

    def use(self, key: bytes, tokens: int) -> Snapshot:
        snapshot = self._kept.pop(key).snapshot
        self.put(key, snapshot, tokens)
        return snapshot
