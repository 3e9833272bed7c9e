"""Drafts from the speculative streams at the node that the last round accepted (Bhendawade et al., 2024)."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Array, Float

from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.proposal import NO_TOKEN, Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter
from specstream_jax.executor import Executor

Levels = Sequence[Mapping[int, float]]  # for each stream, its best tokens with their chances


class _Streams(NamedTuple):
    hidden: Float[Array, "max_tokens hidden"]
    rows: Sequence[int]


class StreamDrafter(Drafter):
    """Runs no pass and keeps no KV. It proposes `surplus` times the width, since the target's pass prunes."""

    name = "streams"

    def __init__(self, target: Executor, surplus: float) -> None:
        self._target = target
        # The lower layers never have more rows than the top ones.
        self._surplus = min(surplus, target.shape.model.rows_per_node)
        self._streams: dict[Request, _Streams] = {}

    def close(self, request: Request) -> None:
        self._streams.pop(request, None)

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        by_pass: dict[int, list[Request]] = {}
        for request, width in zip(requests, widths, strict=True):
            if width > 1 and request in self._streams:
                by_pass.setdefault(id(self._streams[request].hidden), []).append(request)
        levels: dict[Request, Levels] = {}
        for group in by_pass.values():
            levels |= self._score(group)
        proposals = []
        for request, width in zip(requests, widths, strict=True):
            own = levels.get(request, [])[: width - 1]
            proposals.append(likeliest_paths(request.tokens[-1], own, math.ceil(self._surplus * width)))
        return proposals

    def observe(self, batch: Batch, result: RoundResult) -> None:
        for entry, accepted in zip(batch.entries, result.accepted, strict=True):
            self.close(entry.request)
            if accepted.stream_rows:
                self._streams[entry.request] = _Streams(result.hidden, accepted.stream_rows)

    def recover(self) -> None:
        self._streams.clear()

    def shut_down(self) -> None:
        self._streams.clear()

    def _score(self, requests: Sequence[Request]) -> dict[Request, Levels]:
        """Of requests from one pass, under the noise that the target will have at each position."""
        rows: list[int] = []
        nodes: list[Node] = []
        for request in requests:
            own = self._streams[request].rows
            rows += own
            nodes += (Node(request, (NO_TOKEN,) * ahead) for ahead in range(len(own)))
        scored = iter(self._target.score_rows(self._streams[requests[0]].hidden, rows, nodes))
        return {request: list(itertools.islice(scored, len(self._streams[request].rows))) for request in requests}


def likeliest_paths(root: int, levels: Levels, count: int) -> Proposal:
    """The best `count` nodes of the tree in which every node has the next level's tokens as its children."""
    tokens: list[int] = []
    parents = []
    chances = []
    queue = [(-1.0, -1, root, 1.0, 0)]
    while queue and len(tokens) < count:
        reach, parent, token, chance, depth = heapq.heappop(queue)
        if depth < len(levels):
            for child, share in levels[depth].items():
                heapq.heappush(queue, (reach * share, len(tokens), child, share, depth + 1))
        tokens.append(token)
        parents.append(parent)
        chances.append(chance)
    return Proposal(tokens, parents, chances)
