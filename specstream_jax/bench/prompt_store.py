"""Keeps the KV of a workload's prompts between runs, so that long prompts are computed only once."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from offload.disk import Record
from specstream_jax.core.request import Request
from specstream_jax.engine.engine import Engine


class PromptStore:
    """A `ChunkStore` in ordinary memory, for one model."""

    def __init__(self) -> None:
        self.filling = False
        self._records: dict[bytes, Record] = {}

    @property
    def failing(self) -> bool:
        """So that a timed run copies nothing for it."""
        return not self.filling

    def contains(self, key: bytes) -> bool:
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
