"""A drafter's provisional KV, which it carries from pass to pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload import History
from specstream_jax.core.proposal import Proposal, follow
from specstream_jax.core.request import Request
from specstream_jax.executor.metadata import Segment

_EMPTY = Proposal([], [])


class Need(NamedTuple):
    history: History
    rows: int  # for the next pass
    planned_rows: int  # for all those that are to follow


@dataclass
class _Region:
    """Rows of the frontier. The first ones hold the KV of `nodes`, which continue `history`."""

    history: History
    length: int  # of the history, which reuse of a prefix may change
    start: int
    end: int
    nodes: Proposal = _EMPTY

    def continues(self, history: History) -> bool:
        return self.history is history and self.length == history.length


class Frontier:
    """Only a cache: nodes that lose their rows are computed again in the next pass."""

    def __init__(self, rows: range, max_requests: int) -> None:
        self.rows, self._max_requests = rows, max_requests
        self._regions: dict[Request, _Region] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._regions

    def drop(self, request: Request) -> None:
        self._regions.pop(request, None)

    def clear(self) -> None:
        self._regions.clear()

    def capacity(self, request: Request) -> int:
        return self._regions[request].end - self._regions[request].start

    def place(self, needs: Mapping[Request, Need]) -> list[Request]:
        """Those of the requests that fit in one pass. If any of them lacks a region, all are laid out anew."""
        sizes, room = dict[Request, int](), len(self.rows)
        for request, need in needs.items():
            size = min(need.planned_rows, len(self.rows))
            if need.rows <= size <= room and len(sizes) < self._max_requests:
                sizes[request], room = size, room - size
        if not all(self._holds(request, needs[request]) for request in sizes):
            # Spare rows are shared out, because a region creeps forward as its tokens are committed.
            self._regions, start = {}, self.rows.start
            for request, size in sizes.items():
                history, end = needs[request].history, start + size + room // len(sizes)
                self._regions[request], start = _Region(history, history.length, start, end), end
        return list(sizes)

    def extend(self, trees: Mapping[Request, tuple[Proposal, int]]) -> tuple[list[Segment], list[int]]:
        """A pass that gives the trees their KV, and the rows in it of each one's last so many nodes."""
        segments, wanted_rows, end = list[Segment](), list[int](), 0
        for request, (tree, wanted) in trees.items():
            region = self._regions[request]
            known, region.nodes = min(_agreement(region.nodes, tree), len(tree.tokens) - wanted), tree
            segments.append(Segment(region.history, tree.tokens, tree.parents, region.start, known))
            end += segments[-1].rows
            wanted_rows += range(end - wanted, end)
        return segments, wanted_rows

    def take(self, request: Request, history: History, tokens: Sequence[int]) -> list[int]:
        """The rows that hold the KV of the first of these tokens, which the caller is to commit to the history."""
        region = self._regions.pop(request)
        if not (region.continues(history) and tokens and region.nodes.tokens[:1] == [tokens[0]]):
            return []
        path, nodes, parents = follow(region.nodes, tokens[1:]), region.nodes.tokens, region.nodes.parents
        rest = Proposal(nodes[len(path) :], [parent - len(path) for parent in parents[len(path) :]])
        # What is left stays of use if it is a chain that goes on from there.
        goes_on = path[-1] == len(path) - 1 and rest.parents == list(range(-1, len(rest.tokens) - 1))
        start = region.start + len(path) * goes_on
        self._regions[request] = _Region(
            history, history.length + len(path), start, region.end, rest if goes_on else _EMPTY
        )
        return [region.start + node for node in path]

    def _holds(self, request: Request, need: Need) -> bool:
        region = self._regions.get(request)
        return bool(region and region.continues(need.history) and need.rows <= region.end - region.start)


def _agreement(left: Proposal, right: Proposal) -> int:
    pairs = zip(*(zip(tree.tokens, tree.parents, strict=True) for tree in (left, right)), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(left.tokens), len(right.tokens)))
