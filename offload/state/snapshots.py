"""Recurrent state as it was at the ends of some pages, which a hit in the prefix cache needs beside the KV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from offload.history import History
from offload.layout import KVLayout
from offload.state.positions import likely_resumes, shared_pages
from offload.state.store import Snapshot, StateStore
from offload.state.table import SnapshotTable


@dataclass
class _Plan:
    resume: int  # where a repeat of the prompt would go on; nothing later is due
    positions: set[int]
    cached: int = 0  # where it leaves the KV that the cache holds. It moves while another request reads the same text


class Snapshots:
    """They are taken only between prefill chunks, so none holds a draft, or a token past a stop.

    For a model without recurrent layers, none is ever due.
    """

    def __init__(self, layout: KVLayout, state: StateStore | None, capacity: int) -> None:
        self._layout = layout
        self._state = state
        self._table = SnapshotTable(capacity)
        self._plans: dict[History, _Plan] = {}

    def __len__(self) -> int:
        return len(self._table)

    @property
    def host_bytes(self) -> int:
        """For each device."""
        return len(self) * self._state.shape.layout.slot_bytes if self._state else 0

    def plan(self, history: History, most_tokens: int, boundaries: Sequence[int], kept_below: bool) -> None:
        """For a prompt of which so many tokens can be reused, and whose messages end at `boundaries`."""
        if self._state is None:
            return
        resume = most_tokens - most_tokens % self._layout.page_tokens
        if self._table.capacity:
            self._plans[history] = _Plan(resume, likely_resumes(self._layout, resume, boundaries))
            self._plan_fork(history)
        elif kept_below:  # by a tier, though memory has no room for any
            self._plans[history] = _Plan(resume, {resume})

    def note_match(self, history: History, length: int) -> None:
        """The cache holds its KV so far. Where two requests have forked, a third is likely to."""
        if self._table.capacity and (plan := self._plans.get(history)):
            plan.cached = min(max(plan.cached, length), plan.resume)

    def forget(self, history: History) -> None:
        self._plans.pop(history, None)

    def due(self, history: History) -> list[int]:
        """The lengths, in order, at which its prefill has yet to pause."""
        plan = self._plans.get(history)
        if plan is None:
            return []
        return sorted(length for length in {*plan.positions, plan.cached} if length > history.length)

    def take(self, history: History) -> Snapshot:
        """Of its slot, which must be exactly at its length."""
        assert self._state
        key = self._key(history, history.length)
        if self._table.capacity:
            # One that is already there was rounded with other KV, which has since been evicted.
            self._table.make_room(key)
        snapshot = self._state.save(history.slot)
        if self._table.capacity:
            self._table.put(key, snapshot, history.length)
        return snapshot

    def adopt(self, history: History, snapshot: Snapshot) -> None:
        """Brings its slot to its length, by a snapshot from elsewhere."""
        assert self._state
        self._state.restore(history.slot, snapshot)
        if self._table.capacity:
            key = self._key(history, history.length)
            self._table.make_room(key)
            self._table.put(key, snapshot, history.length)

    def find(self, key: bytes) -> Snapshot | None:
        """That does not count as a use."""
        return self._table.get(key)

    def lengths(self, history: History, most_tokens: int) -> Iterator[int]:
        """Past its own, those at which its text has a snapshot, the longest first."""
        page_tokens = self._layout.page_tokens
        lengths = range(most_tokens - most_tokens % page_tokens, history.length, -page_tokens)
        return (length for length in lengths if self._key(history, length) in self._table)

    def restore(self, history: History) -> Snapshot:
        """Brings its slot to its length."""
        assert self._state
        snapshot = self._table.use(self._key(history, history.length), history.length)
        self._state.restore(history.slot, snapshot)
        return snapshot

    def _plan_fork(self, history: History) -> None:
        """Whichever comes first to the end of what they share leaves a snapshot there for the others."""
        plan = self._plans[history]
        page_tokens = self._layout.page_tokens
        forks = {}
        for other, other_plan in self._plans.items():
            if other is not history and other.length < other_plan.resume:
                most_pages = min(plan.resume, other_plan.resume) // page_tokens
                forks[other] = shared_pages(history.keys, other.keys, most_pages) * page_tokens
        deepest = max(forks.values(), default=0)
        plan.positions.add(deepest)
        for other, fork in forks.items():
            if fork == deepest:
                self._plans[other].positions.add(fork)

    def _key(self, history: History, length: int) -> bytes:
        return history.keys[length // self._layout.page_tokens - 1]
