"""One model's tier."""

from collections.abc import Iterable

from offload.cache import KVCache
from offload.chunk_store import ChunkStore
from offload.history import History
from offload.state.store import Snapshot
from offload.store import KVStore
from offload.tier.backlog import Backlog
from offload.tier.reading import Reading
from offload.tier.restoring import Restorer
from offload.tier.saving import Saver
from offload.tier.spans import Span
from offload.watcher import Watcher


class Tier(Watcher):
    """Saves what the cache tells it of. Restoring is driven by whoever runs the histories."""

    keeps_snapshots = True

    def __init__(self, cache: KVCache, store: KVStore, chunk_store: ChunkStore) -> None:
        self.chunk_store = chunk_store
        self.backlog = Backlog(cache, store, chunk_store)
        self.saver = Saver(cache.layout, self.backlog)
        self.restorer = Restorer(cache, store, chunk_store)
        self._store = store
        cache.watcher = self

    @property
    def restored_tokens(self) -> int:
        return self.restorer.tokens

    @property
    def lost_records(self) -> int:
        """That left memory before the store had room for them."""
        return self.backlog.lost

    def read(self, spans: Iterable[Span]) -> Reading:
        return Reading(self._store, self.chunk_store, spans)

    def planned(self, history: History, most_tokens: int) -> None:
        self.saver.follow(history, most_tokens)

    def grew(self, history: History) -> None:
        self.saver.catch_up(history)

    def snapshot(self, history: History, snapshot: Snapshot) -> None:
        self.saver.save_snapshot(history, snapshot)

    def closing(self, history: History) -> None:
        self.restorer.forget(history)
        self.saver.save_tail(history)
        self.saver.forget(history)

    def cleared(self) -> None:
        self.restorer.clear()
        self.saver.clear()
        self.backlog.clear()
