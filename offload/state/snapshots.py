"""Recurrent state as it was at the ends of some pages, which a hit in the prefix cache needs beside the KV."""

from collections import OrderedDict

from offload.state.store import Snapshot


class Snapshots:
    """By the key of the page at whose end each was taken. The least recently used give way."""

    def __init__(self, capacity: int, snapshot_bytes: int) -> None:
        self.capacity = capacity
        self._snapshot_bytes = snapshot_bytes
        self._by_key: OrderedDict[bytes, Snapshot] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def host_bytes(self) -> int:
        """For each device."""
        return len(self) * self._snapshot_bytes
