"""Which rows of the frontier hold whose draft tokens, so that a drafter's KV lasts from pass to pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from offload import History
from specstream_jax.core.batch import Entry
from specstream_jax.core.proposal import Proposal, follow
from specstream_jax.core.request import Request
from specstream_jax.executor.metadata import Segment

_EMPTY = Proposal([], [])


@dataclass
class _Region:
    """Rows of the frontier. The first ones hold the KV of `tree`, which continues `history`."""

    history: History
    length: int  # of the history, which reuse of a prefix may change
    rows: range
    tree: Proposal = _EMPTY

    def continues(self, history: History) -> bool:
        return self.history is history and self.length == history.length


class Frontier:
    """Only a cache: nodes that lose their rows are computed again in the next pass."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._regions: dict[Request, _Region] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._regions

    def drop(self, request: Request) -> None:
        self._regions.pop(request, None)

    def clear(self) -> None:
        self._regions.clear()

    def place(self, entries: Sequence[Entry], rows: range) -> list[Entry]:
        """Those that fit in these rows, each with the drafts that it has room for.

        If any of them lacks a region, all are laid out anew.
        """
        chosen: list[tuple[Entry, int]] = []
        room = len(rows)
        for entry in entries:
            size = min(entry.max_tokens, len(rows))
            if len(entry.known) <= size <= room and len(chosen) < self._max_requests:
                chosen.append((entry, size))
                room -= size
        if not all(self._holds(entry, size, rows) for entry, size in chosen):
            self._regions.clear()
            start = rows.start
            for entry, size in chosen:
                # Spare rows are shared out, because a region creeps forward as its tokens are committed.
                end = start + size + room // len(chosen)
                self._regions[entry.request] = _Region(entry.history, entry.history.length, range(start, end))
                start = end
        placed = []
        for entry, _ in chosen:
            capacity = len(self._regions[entry.request].rows)
            placed.append(entry._replace(max_drafts=capacity - len(entry.known)))
        return placed

    def missing(self, request: Request, tree: Proposal, wanted: int) -> int:
        """The tokens that a pass must compute, to give the tree its KV and its last `wanted` nodes their logits."""
        return max(len(tree.tokens) - _agreement(self._regions[request].tree, tree), wanted)

    def extend(self, request: Request, tree: Proposal, wanted: int) -> Segment:
        """The request's part of that pass, which must then be run."""
        region = self._regions[request]
        assert len(tree.tokens) <= len(region.rows)
        computed = len(tree.tokens) - self.missing(request, tree, wanted)
        region.tree = tree
        return Segment(region.history, tree, region.rows.start, computed)

    def resolve(self, sampled: Sequence[int]) -> None:
        """Gives the deferred tokens their values."""
        for region in self._regions.values():
            region.tree = region.tree.resolved(sampled)

    def take(self, request: Request, history: History, tokens: Sequence[int]) -> list[int]:
        """The rows that hold the KV of the first of these tokens, which the caller is to commit to the history."""
        region = self._regions.pop(request)
        tree = region.tree
        if not (region.continues(history) and tokens and tree.tokens and tree.tokens[0] == tokens[0]):
            return []
        path = follow(tree, tokens[1:])
        taken = len(path)
        # What is left stays of use if it is a chain that goes on from there.
        goes_on = path[-1] == taken - 1 and list(tree.parents[taken:]) == list(range(taken - 1, len(tree.tokens) - 1))
        length = history.length + taken
        if goes_on:
            self._regions[request] = _Region(history, length, region.rows[taken:], Proposal.chain(tree.tokens[taken:]))
        else:
            self._regions[request] = _Region(history, length, region.rows)
        return [region.rows[node] for node in path]

    def _holds(self, entry: Entry, size: int, rows: range) -> bool:
        region = self._regions.get(entry.request)
        if region is None or not region.continues(entry.history):
            return False
        return size <= len(region.rows) and region.rows.start >= rows.start


def _agreement(left: Proposal, right: Proposal) -> int:
    """How many leading nodes are the same."""
    shorter = min(len(left.tokens), len(right.tokens))
    for node in range(shorter):
        if left.tokens[node] != right.tokens[node] or left.parents[node] != right.parents[node]:
            return node
    return shorter
