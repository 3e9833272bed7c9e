"""Keeps the KV of a workload's prompts between runs, so that long prompts are computed only once."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from offload.disk import Record, Records
from specstream_jax.core.request import Request
from specstream_jax.engine.engine import Engine


class PromptStore:
    """A `ChunkStore` in ordinary memory, for one model."""

    def __init__(self) -> None:
        self.filling = False
        self._records: dict[bytes, Record] = {}
        self._disk: Records | None = None

    def back_with(self, disk: Records | None) -> None:
        """Filling then reads and writes the disk too. Memory starts empty, since these may be another mode's."""
        self._records.clear()
        self._disk = disk

    @property
    def failing(self) -> bool:
        """So that a timed run copies nothing for it."""
        return not self.filling

    def contains(self, key: bytes) -> bool:
        """What the disk has is read at once, so that a timed run finds all in memory."""
        unread = self.filling and key not in self._records
        if unread and self._disk and (record := self._disk.load(key).result()):
            self._records[key] = record
        return key in self._records

    def load(self, key: bytes) -> Future[Record | None]:
        loaded: Future[Record | None] = Future()
        loaded.set_result(self._records[key])
        return loaded

    def has_room(self, nbytes: int) -> bool:
        return True

    def save(
        self, key: bytes, arrays: Mapping[str, Any], *, kind: str, tokens: int = 0, parent: bytes | None = None
    ) -> bool:
        own = {name: np.array(array) for name, array in arrays.items()}  # the originals are pinned
        self._records[key] = Record(own, kind, tokens, parent, {})
        if self._disk:
            if not self._disk.has_room(sum(array.nbytes for array in own.values())):
                self._disk.folder.flush()
            self._disk.save(key, own, kind=kind, tokens=tokens, parent=parent)
        return True

    def touch(self, keys: Iterable[bytes]) -> None:
        """Nothing is ever evicted."""


def store_prompts(engine: Engine, stores: Sequence[PromptStore], requests: Sequence[Request]) -> None:
    """Prefills what the engine's stores lack, and leaves its caches empty. It uses the requests up."""
    for store in stores:
        store.filling = True
    # One at a time, since a restoring mode has room only for as many as its run lets in.
    for request in requests:
        engine.add(request)
        while not (request.output_length or request.done):
            engine.step()
        engine.remove(request)
        engine.finish_writes()
    for store in stores:
        store.filling = False
    for executor in (engine.executor, *engine.drafter.executors):
        executor.recover()
