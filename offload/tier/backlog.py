"""The records that are yet to be handed to the store."""

import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import jax

from offload.cache import KVCache
from offload.chunk_store import ChunkStore
from offload.state.store import Snapshot
from offload.store import HostCopy, KVStore
from offload.tier.spans import Span

_MOST_WAITING = 1 << 16
_COPIED_CHUNKS = 2  # whose bytes may wait in pinned memory for their flags, or for room in the store's queue

_log = logging.getLogger("specstream")


class Wanted(NamedTuple):
    span: Span
    cache_keys: list[bytes]  # by which the prefix cache knows its pages, or its snapshot
    tokens: int  # that no other record holds
    raw: bool = False  # it failed to pack


class _Copied(NamedTuple):
    wanted: Wanted
    copy: HostCopy
    size: int


class Backlog:
    """It notes keys, and copies the KV from wherever the cache has it once the store has room.

    So a slow disk costs neither time nor memory, and loses only what the cache has evicted by then.
    """

    def __init__(self, cache: KVCache, store: KVStore, chunk_store: ChunkStore) -> None:
        self._cache = cache
        self._store = store
        self._chunk_store = chunk_store
        self._waiting: OrderedDict[bytes, Wanted] = OrderedDict()  # parents first
        self._copied: OrderedDict[bytes, _Copied] = OrderedDict()
        self.lost = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._copied)

    def covers(self, key: bytes) -> bool:
        return key in self._waiting or key in self._copied or self._chunk_store.contains(key)

    def offer(self, wanted: Wanted, at_hand: Mapping[bytes, int | Snapshot]) -> None:
        """`at_hand` are the caller's pages or snapshot, by their cache keys. The cache may not list them."""
        key = wanted.span.key
        if self._chunk_store.contains(key):
            self._chunk_store.touch([key])
        elif not self.covers(key):
            if len(self._waiting) == _MOST_WAITING:
                self._lose()
                return
            self._waiting[key] = wanted
            self._advance(at_hand, waits=not self._cache.tiering.share_prefixes)

    def advance(self) -> None:
        """Hands over what it can, and waits for nothing."""
        self._advance({}, waits=False)

    def clear(self) -> None:
        self._waiting.clear()
        self._copied.clear()

    def _advance(self, at_hand: Mapping[bytes, int | Snapshot], waits: bool) -> None:
        """It `waits` for the device where the cache would not find the KV again."""
        if self._chunk_store.failing:  # which the store has reported
            self.clear()
        while self._hand_over(waits) or self._copy_next(at_hand):
            pass

    def _hand_over(self, waits: bool) -> bool:
        if not self._copied:
            return False
        wanted, copy, size = next(iter(self._copied.values()))
        span = wanted.span
        packed = all(flag.is_ready() for flag in copy.flags)  # type: ignore[attr-defined]
        if not (self._chunk_store.has_room(size) and (waits or packed)):
            return False
        if copy.is_whole():
            del self._copied[span.key]
            arrays = {str(index): array for index, array in enumerate(copy.layers)}
            self._chunk_store.save(span.key, arrays, kind=span.kind, tokens=wanted.tokens, parent=span.parent)
        else:
            self._copied[span.key] = self._copied[span.key]._replace(wanted=wanted._replace(raw=True))
            self._take_back()
        return True

    def _take_back(self) -> None:
        """What was copied goes to the front again, so that parents stay first."""
        while self._copied:
            key, copied = self._copied.popitem()
            self._waiting[key] = copied.wanted
            self._waiting.move_to_end(key, last=False)

    def _copy_next(self, at_hand: Mapping[bytes, int | Snapshot]) -> bool:
        copied_bytes = sum(copied.size for copied in self._copied.values())
        if not self._waiting or copied_bytes >= _COPIED_CHUNKS * self._store.layout.offloaded_bytes:
            return False
        wanted = next(iter(self._waiting.values()))
        span = wanted.span
        if span.kind == "chunk" and self._store.is_copying and not at_hand:
            return False
        del self._waiting[span.key]
        if self._chunk_store.contains(span.key) or (span.parent and not self.covers(span.parent)):
            return True  # a record without its parent is of no use, and that loss has been reported
        if copy := self._copy(wanted, at_hand):
            size = sum(array.nbytes for array in copy.layers) // self._store.layout.devices.count
            self._copied[span.key] = _Copied(wanted, copy, size)
        else:
            self._lose()
        return True

    def _copy(self, wanted: Wanted, at_hand: Mapping[bytes, int | Snapshot]) -> HostCopy | None:
        last = wanted.cache_keys[-1]
        if wanted.span.kind == "state":
            snapshot = at_hand.get(last) or self._cache.snapshots.find(last)
            return HostCopy(tuple(jax.tree.leaves(snapshot))) if snapshot else None
        chunk = self._cache.chunks.by_key.get(last) if wanted.span.kind == "chunk" else None
        if chunk and chunk.host is not None:
            return HostCopy(chunk.host)
        found = chunk.pages if chunk else [at_hand.get(key, self._cache.pages.find(key)) for key in wanted.cache_keys]
        pages = [page for page in found or () if isinstance(page, int)]
        if len(pages) < len(wanted.cache_keys):
            return None
        if wanted.span.kind == "page":
            return HostCopy((self._store.page_to_host(pages[0]),))
        return self._store.copy_to_host(pages, wanted.raw)

    def _lose(self) -> None:
        self.lost += 1
        if self.lost == 1:
            _log.warning(
                "The disk is too slow to take all new KV before memory needs the room. "
                "What it lacks is computed again when it is needed, and written then."
            )
