"""Keeps the KV of a workload's prompts between runs, so that long prompts are computed only once."""

from collections.abc import Sequence

import jax
import numpy as np

from offload.chunk_store import Layers, States
from specstream_jax.core.request import Request
from specstream_jax.engine.engine import Engine


class PromptStore:
    """A `ChunkStore` in ordinary memory, for one model."""

    def __init__(self) -> None:
        self.filling = False
        self._chunks: dict[bytes, Layers] = {}
        self._states: dict[bytes, States] = {}

    def contains(self, key: bytes) -> bool:
        return key in self._chunks

    def load(self, key: bytes) -> Layers:
        return self._chunks[key]

    def wants(self, key: bytes) -> bool:
        return self.filling and key not in self._chunks

    def save(self, keys: Sequence[bytes], layers: Layers) -> None:
        own = [np.array(layer) for layer in layers]  # on a CPU, the originals are views of the device's arrays
        for key in keys:
            self._chunks.setdefault(key, own)

    def load_state(self, key: bytes) -> States | None:
        return self._states.get(key)

    def wants_state(self, key: bytes) -> bool:
        return self.filling and key not in self._states

    def save_state(self, key: bytes, states: States) -> None:
        self._states[key] = jax.tree.map(np.array, states)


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
    for store in stores:
        store.filling = False
    for executor in (engine.executor, *engine.drafter.executors):
        executor.recover()
