"""Drafts from the speculative streams at the node that the last round accepted (Bhendawade et al., 2024)."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence

from jaxtyping import Array, Float

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter, Outcome
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Node, Sampler
from specstream_jax.executor.sampling import NO_TOKEN


class StreamDrafter(Drafter):
    """Runs no pass and keeps no KV. It proposes `surplus` times the width, since the target's pass prunes."""

    def __init__(self, runner: Runner, sampler: Sampler, surplus: float) -> None:
        self._runner, self._sampler = runner, sampler
        # The lower layers never have more rows than the top ones.
        self._surplus = min(surplus, runner.shape.model.rows_per_node)
        self._streams: dict[Request, tuple[Float[Array, "rows hidden"], Sequence[int]]] = {}

    def close(self, request: Request) -> None:
        self._streams.pop(request, None)

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        by_pass: dict[int, list[Request]] = {}
        for request, width in zip(requests, widths, strict=True):
            if width > 1 and request in self._streams:
                by_pass.setdefault(id(self._streams[request][0]), []).append(request)
        ranked = {request: levels for group in by_pass.values() for request, levels in self._rank(group).items()}
        return [
            likeliest_paths(request.tokens[-1], ranked.get(request, [])[: width - 1], math.ceil(self._surplus * width))
            for request, width in zip(requests, widths, strict=True)
        ]

    def observe(self, outcomes: Sequence[Outcome], hidden: Float[Array, "rows hidden"]) -> None:
        for outcome in outcomes:
            self.close(outcome.request)
            if outcome.stream_rows:
                self._streams[outcome.request] = hidden, outcome.stream_rows

    def programs(self, rows: int) -> list[Program]:
        sampling = self._sampler.programs(self._runner.shape.logit_tile(rows))
        return [sampling.adjust, sampling.rank]

    def recover(self) -> None:
        self._streams.clear()

    def shut_down(self) -> None:
        self._streams.clear()

    def _rank(self, requests: Sequence[Request]) -> dict[Request, list[dict[int, float]]]:
        """Each stream's best tokens, under the noise that the target will have at that position."""
        hidden, rows = self._streams[requests[0]][0], {request: self._streams[request][1] for request in requests}
        nodes = [Node(request, (NO_TOKEN,) * ahead) for request, own in rows.items() for ahead in range(len(own))]
        logits = self._runner.logits(hidden, list(itertools.chain(*rows.values())), self._sampler.vocab_size)
        ranked = iter(self._sampler.rank(logits, nodes))
        return {request: [next(ranked) for _ in own] for request, own in rows.items()}


def likeliest_paths(root: int, levels: Sequence[Mapping[int, float]], count: int) -> Proposal:
    """The best `count` nodes of the tree in which every node has the next level's tokens as its children."""
    tokens, parents, chances = list[int](), list[int](), list[float]()
    queue = [(-1.0, -1, root, 1.0, 0)]
    while queue and len(tokens) < count:
        reach, parent, token, chance, depth = heapq.heappop(queue)
        for child, share in levels[depth].items() if depth < len(levels) else ():
            heapq.heappush(queue, (reach * share, len(tokens), child, share, depth + 1))
        tokens.append(token)
        parents.append(parent)
        chances.append(chance)
    return Proposal(tokens, parents, chances)
