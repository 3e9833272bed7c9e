"""What lies below the prefix cache, and outlives what the pool and pinned memory hold."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from offload.disk import Record


class ChunkStore(Protocol):
    """One model's records, such as `offload.disk.Records`. No method waits."""

    @property
    def failing(self) -> bool:
        """Whether saves are refused for a reason that waiting would not cure."""

    def contains(self, key: bytes) -> bool:
        """False once a load of it has missed."""

    def load(self, key: bytes) -> Future[Record | None]: ...

    def has_room(self, nbytes: int) -> bool:
        """Whether `save` would take so much now."""

    def save(
        self, key: bytes, arrays: Mapping[str, Any], *, kind: str, tokens: int = 0, parent: bytes | None = None
    ) -> bool: ...

    def touch(self, keys: Iterable[bytes]) -> None: ...
