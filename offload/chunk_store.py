"""A tier below the prefix cache, which outlives what the pool and pinned memory hold."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Shaped

Layers = Sequence[Shaped[np.ndarray, "chunk_pages 2 kv_heads page_tokens head_dim"]]
States = Sequence[tuple[np.ndarray, ...]]  # of one slot, for each recurrent layer


class ChunkStore(Protocol):
    """Of one model. A chunk is found by the key of any of its full pages, so it may be a history's unfinished last."""

    def contains(self, key: bytes) -> bool: ...

    def load(self, key: bytes) -> Layers: ...

    def wants(self, key: bytes) -> bool:
        """Whether a chunk that ends with this page should be saved."""

    def save(self, keys: Sequence[bytes], layers: Layers) -> None:
        """`keys` are those of the chunk's full pages. The pages after them hold anything."""

    def load_state(self, key: bytes) -> States | None:
        """As it was at the end of this page. Without it, a model with recurrent layers has no use for the KV."""

    def wants_state(self, key: bytes) -> bool: ...

    def save_state(self, key: bytes, states: States) -> None: ...
