"""The histories of the running requests: their pages, their chunks, and the prefixes that they share."""

from collections.abc import Iterable, Sequence

from offload.chunk_table import ChunkTable
from offload.draft_copy.directory import Directory
from offload.history import NO_SLOT, Chunk, History, HostChunk, PrefixKeys
from offload.pages import PageAllocator
from offload.placement import Placement, Tiering
from offload.state.slots import SlotAllocator
from offload.state.snapshots import Snapshots
from offload.state.store import Snapshot
from offload.store import KVStore
from offload.watcher import Watcher


class KVCache:
    def __init__(self, store: KVStore, tiering: Tiering) -> None:
        self._store = store
        self._state = store.state
        self.watcher = Watcher()
        self.tiering = tiering
        self.layout = store.layout
        self.clear()

    def clear(self) -> None:
        """Forgets every history and all that is cached. The store must forget its draft copy too, by `allocate`."""
        self.watcher.cleared()
        host_budget = self.tiering.host_chunks * self.layout.chunk_bytes
        self.pages = PageAllocator(self._store.pool_pages)
        copy_shape = self._store.copy_shape
        self.draft_copy = Directory(copy_shape, self.pages) if copy_shape else None
        self.chunks = ChunkTable(self._store, self.pages, host_budget, self.tiering.share_prefixes, self.draft_copy)
        self.slots = SlotAllocator(self._state.shape.slots if self._state else 0)
        snapshots = self.tiering.snapshots if self.tiering.share_prefixes else 0
        self.snapshots = Snapshots(self.layout, self._state, snapshots)
        self.histories: list[History] = []
        self.placement = Placement(self.layout, self.tiering, self.pages, self.chunks, self.histories, self.draft_copy)

    def may_offload(self, lengths: Iterable[int]) -> bool:
        """Whether histories of these lengths may need the host."""
        if not self.tiering.host_chunks:
            return False
        return self.tiering.eager or sum(map(self.layout.pages_for, lengths)) > self.pages.count

    def keys_for(self, tokens: Sequence[int], salt: str | None = None) -> PrefixKeys:
        return PrefixKeys(tokens, self.layout.page_tokens, self.tiering.share_prefixes, salt)

    @property
    def can_open(self) -> bool:
        return self._state is None or self.slots.free > 0

    def open(self, keys: PrefixKeys) -> History:
        self.histories.append(History(keys, slot=self.slots.take() if self._state else NO_SLOT))
        return self.histories[-1]

    def close(self, history: History) -> None:
        self.watcher.closing(history)
        self.histories.remove(history)
        self._empty(history)
        self.snapshots.forget(history)
        if history.slot != NO_SLOT:
            self.slots.release(history.slot)
        history.slot = NO_SLOT

    def reuse_prefix(self, history: History, most_tokens: int) -> int:
        """Extends the history, up to `most_tokens`, with KV that is already there. Returns the tokens gained.

        With recurrent layers, that is only as far as the deepest snapshot.
        """
        start = history.length
        if self._state:
            self._resume(history, most_tokens)
        else:
            self.extend(history, most_tokens)
        if history.length > start:
            self.watcher.grew(history)
            self.placement.offload_ahead(spare_pages=0)
        if history.length > start or self._state:  # `prefilled` may have taken an offloaded chunk too
            self.placement.load_back_tail(history)
        return history.length - start

    def plan_snapshots(self, history: History, most_tokens: int, boundaries: Sequence[int] = ()) -> None:
        """For a prompt of which so many tokens can be reused, and whose messages end at `boundaries`."""
        self.snapshots.plan(history, most_tokens, boundaries, self.watcher.keeps_snapshots)
        self.watcher.planned(history, most_tokens)

    def chunk_end(self, history: History, end: int) -> int:
        """Of its next prefill chunk: `end`, or earlier if a snapshot is due."""
        return min([end, *self.snapshots.due(history)])

    def coming_prefixes(self, history: History) -> list[int]:
        """The next lengths at which its prefill leaves something that other requests can go on from."""
        if self._state:
            return self.snapshots.due(history)
        return [(history.length // self.layout.page_tokens + 1) * self.layout.page_tokens]

    def prefilled(self, history: History, tokens: int) -> None:
        """As `grow`, for a prefill chunk that has been issued, and before any later pass is."""
        end = history.length + tokens
        due = self.snapshots.due(history)
        # It may have read cached text again for the state alone. A repeat will find the cache's KV, rounded otherwise.
        while due and (self._reuse_chunk(history, end) or self._reuse_page(history, end)):
            pass
        self.grow(history, end - history.length)
        if end in due:
            self.watcher.snapshot(history, self.snapshots.take(history))

    def missing_pages(self, history: History, tokens: int) -> int:
        """That it needs for so many more tokens."""
        held = len(history.chunks) * self.layout.chunk_pages + len(history.pages)
        return max(0, self.layout.pages_for(history.length + tokens) - held)

    def reserve(self, history: History, tokens: int) -> bool:
        """Makes room to commit so many more tokens. False if both tiers are full."""
        layout = self.layout
        held = len(history.chunks) * layout.chunk_tokens + len(history.pages) * layout.page_tokens
        if history.length + tokens <= held:
            return True
        missing = self.missing_pages(history, tokens)
        if not self.placement.make_room(missing):
            return False
        history.pages += self.pages.take(missing)
        return True

    def next_slots(self, history: History, tokens: int) -> list[int]:
        """Where in the pool its next tokens go, in reserved room."""
        page_tokens = self.layout.page_tokens
        start = history.length - len(history.chunks) * self.layout.chunk_tokens
        slots: list[int] = []
        while len(slots) < tokens:
            page, offset = divmod(start + len(slots), page_tokens)
            first = history.pages[page] * page_tokens
            slots += range(first + offset, first + min(offset + tokens - len(slots), page_tokens))
        return slots

    def grow(self, history: History, tokens: int) -> None:
        """Takes in so many tokens, whose KV is in their slots. What was written past them is never read."""
        layout = self.layout
        old_pages = history.length // layout.page_tokens
        history.length += tokens
        if history.length // layout.page_tokens == old_pages:
            return
        first_page = len(history.chunks) * layout.chunk_pages
        if self.tiering.share_prefixes:
            for index in range(old_pages, history.length // layout.page_tokens):
                self.pages.publish(history.pages[index - first_page], history.keys[index])
        while history.length >= (len(history.chunks) + 1) * layout.chunk_tokens:
            key = self._chunk_key(history.keys, len(history.chunks))
            chunk = self.chunks.complete(key, history.pages[: layout.chunk_pages], first=not history.chunks)
            self._append_chunk(history, chunk)
        self.watcher.grew(history)

    def put_pages(self, history: History, first: int, pages: list[int]) -> None:
        """Full pages that the caller holds become the history's last, from its page `first` on."""
        kept = first - len(history.chunks) * self.layout.chunk_pages
        self.pages.release(history.pages[kept : kept + len(pages)])
        history.pages[kept : kept + len(pages)] = pages
        history.length = first * self.layout.page_tokens
        self.grow(history, len(pages) * self.layout.page_tokens)

    def put_offloaded(self, history: History, layers: HostChunk) -> bool:
        """As its next chunk, which is in pinned memory and not yet cached. False if the host is full."""
        chunk = self.chunks.adopt(self._chunk_key(history.keys, len(history.chunks)), layers, first=not history.chunks)
        if chunk:
            self._append_chunk(history, chunk)
            history.length = len(history.chunks) * self.layout.chunk_tokens
        return chunk is not None

    def fork(self, history: History) -> History:
        """A history of its full pages, with no recurrent state. It is closed like any other."""
        self.histories.append(History(history.keys))
        self._share(history, self.histories[-1])
        return self.histories[-1]

    def resume_from(self, history: History, fork: History, snapshot: Snapshot) -> None:
        """The history takes the KV of a longer fork, and the recurrent state at its end."""
        self._empty(history)
        self._share(fork, history)
        self.snapshots.adopt(history, snapshot)
        self.watcher.snapshot(history, snapshot)

    def extend(self, history: History, most_tokens: int) -> None:
        """With the KV that memory has, whatever the recurrent state."""
        while self._reuse_chunk(history, most_tokens) or self._reuse_page(history, most_tokens):
            pass

    def cached_length(self, history: History, most_tokens: int) -> int:
        """To which `extend` would bring it."""
        layout = self.layout
        length = history.length
        while True:
            chunk = length // layout.chunk_tokens
            page = length // layout.page_tokens
            chunk_end = (chunk + 1) * layout.chunk_tokens
            page_end = (page + 1) * layout.page_tokens
            if chunk_end <= most_tokens and self._chunk_key(history.keys, chunk) in self.chunks.by_key:
                length = chunk_end
            elif page_end <= most_tokens and self.pages.find(history.keys[page]) is not None:
                length = page_end
            else:
                return length

    def offloadable_keys(self, keys: PrefixKeys, tokens: int) -> list[bytes]:
        """Of the chunks that a history of this length could offload."""
        return [self._chunk_key(keys, index) for index in range(self.tiering.offloadable_chunks(self.layout, tokens))]

    def _chunk_key(self, keys: PrefixKeys, index: int) -> bytes:
        return keys[(index + 1) * self.layout.chunk_pages - 1]

    def _share(self, source: History, empty: History) -> None:
        full_pages = source.length // self.layout.page_tokens
        for chunk in source.chunks:
            self._append_chunk(empty, chunk)
        empty.pages = source.pages[: full_pages % self.layout.chunk_pages]
        self.pages.hold(empty.pages)
        empty.length = full_pages * self.layout.page_tokens

    def _empty(self, history: History) -> None:
        self.pages.release(history.pages)
        for chunk in reversed(history.chunks):
            self.chunks.release(chunk)
        history.length = 0
        history.chunks = []
        history.pages = []

    def _resume(self, history: History, most_tokens: int) -> None:
        matched = self.cached_length(history, most_tokens)
        self.snapshots.note_match(history, matched)
        for length in self.snapshots.lengths(history, matched):
            if self.cached_length(history, length) == length:  # not so inside an offloaded chunk
                self.extend(history, length)
                self.watcher.snapshot(history, self.snapshots.restore(history))
                return

    def _reuse_chunk(self, history: History, most_tokens: int) -> bool:
        index = len(history.chunks)
        end = (index + 1) * self.layout.chunk_tokens
        chunk = self.chunks.by_key.get(self._chunk_key(history.keys, index)) if end <= most_tokens else None
        if chunk:
            self._append_chunk(history, chunk)
            history.length = end
        return chunk is not None

    def _reuse_page(self, history: History, most_tokens: int) -> bool:
        index = history.length // self.layout.page_tokens
        end = (index + 1) * self.layout.page_tokens
        page = self.pages.find(history.keys[index]) if end <= most_tokens else None
        if page is None:
            return False
        self.pages.hold([page])
        self.put_pages(history, index, [page])
        return True

    def _append_chunk(self, history: History, chunk: Chunk) -> None:
        """The chunk takes the place of the pages that the history had for the same tokens."""
        self.chunks.hold(chunk)
        history.chunks.append(chunk)
        self.pages.release(history.pages[: self.layout.chunk_pages])
        del history.pages[: self.layout.chunk_pages]
