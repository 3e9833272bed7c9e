"""A hash of every byte that loading sends to the devices."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import xxhash

_MOST_WAITING = 16  # arrays, about two layers. Each stays in host memory until it is hashed


class WeightDigest:
    """It hashes on a thread of its own, while the loader prepares the next array."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._thread = ThreadPoolExecutor(1, "weight-digest")
        self._waiting: deque[Future[None]] = deque()

    def add(self, arrays: Any) -> None:
        """A tree of contiguous NumPy arrays, which must not change until `finish`."""
        for array in jax.tree.leaves(arrays):
            if len(self._waiting) == _MOST_WAITING:
                self._waiting.popleft().result()
            self._waiting.append(self._thread.submit(self._update, array))

    def finish(self) -> bytes:
        self._thread.shutdown()
        for hashed in self._waiting:
            hashed.result()
        return self._hash.digest()

    def _update(self, array: np.ndarray) -> None:
        self._hash.update(f"{array.dtype.name}{array.shape}".encode())
        self._hash.update(array.reshape(-1).view(np.uint8).data)
