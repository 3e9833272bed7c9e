"""A small model in the same process grows a tree of its likeliest continuations, a pass for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxtyping import Array, Float

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.calibration import Calibration
from specstream_jax.drafting.candidates import Candidate, as_proposal
from specstream_jax.drafting.drafter import Outcome, Proposer
from specstream_jax.drafting.frontier import Need
from specstream_jax.drafting.small_model import DraftModel
from specstream_jax.drafting.suffix import SuffixDrafter
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Node
from specstream_jax.executor.shapes import LOGIT_TILE

MOST_PENDING = 8  # tokens that a step takes in on its way; more get a pass of their own


@dataclass
class _Growth:
    start: Node
    width: int
    root: Candidate
    stem: list[int]  # the tokens without KV in the pool, up to the root
    base: int  # the request's length at the time
    scored: dict[Candidate, dict[int, float]] = field(default_factory=dict)  # the model's claims, in frontier order


class ModelDrafter(Proposer):
    """With `suffixes`, the tree starts as their chain, all of which the model then scores in one pass."""

    def __init__(
        self, model: DraftModel, prompt_ratio: float, branching: bool, suffixes: SuffixDrafter | None = None
    ) -> None:
        self._model, self._prompt_ratio, self.branching, self._suffixes = model, prompt_ratio, branching, suffixes
        self._calibration, self._latest = Calibration(), dict[Request, _Growth]()

    def open(self, request: Request) -> None:
        self._model.open(request, self._prompt_ratio)
        if self._suffixes:
            self._suffixes.open(request)

    def close(self, request: Request) -> None:
        self._model.close(request)
        self._latest.pop(request, None)
        if self._suffixes:
            self._suffixes.close(request)

    def guess(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        model, asked = self._model, list(zip(starts, widths, strict=True))
        drafted = [start.request for start, width in asked if width > 1]
        while model.prefill({request: 1 for request in drafted if model.pending(request) > MOST_PENDING}):
            pass
        growths = {start.request: self._seed(start, width) for start, width in asked}
        self._latest |= growths
        needs = {}
        for request in drafted:
            stem, most = len(growths[request].stem), len(model.frontier.rows)
            rows = max(stem, min(stem + growths[request].width - 2, most))
            needs[request] = Need(model.contexts[request].history, rows, rows)
        while placed := model.frontier.place(needs):
            while self._step([growths[request] for request in placed], branching):
                pass
            needs = {request: need for request, need in needs.items() if request not in placed}
        return [as_proposal([each.start.token], each.root.best(each.width, branching)) for each in growths.values()]

    def observe(self, outcomes: Sequence[Outcome], hidden: Float[Array, "rows hidden"]) -> None:
        if self._suffixes:
            self._suffixes.observe(outcomes, hidden)
        for outcome in outcomes:
            if growth := self._latest.pop(outcome.request, None):
                self._learn(growth)
        self._model.commit(outcome.request for outcome in outcomes if not outcome.request.done)
        # The draft prefills in step with the target, so that no decoding round has to wait for a whole prompt.
        behind = {
            request: len(request.tokens) - computed
            for request, computed, _, _ in outcomes
            if not request.done and not request.rounds
        }
        while self._model.prefill(behind):
            pass

    def programs(self, rows: int) -> list[Program]:
        sampling = self._model.sampler.programs(min(rows, LOGIT_TILE))
        return [*self._model.pass_programs(rows), sampling.adjust, sampling.rank]

    @property
    def runners(self) -> list[Runner]:
        return [self._model.runner]

    def recover(self) -> None:
        if self._suffixes:
            self._suffixes.recover()
        self._latest.clear()
        self._model.clear()
        self._model.runner.recover()

    def shut_down(self) -> None:
        self._model.clear()
        self._model.runner.close()

    def _seed(self, start: Node, width: int) -> _Growth:
        root = self._suffixes.candidates(start, width) if self._suffixes else Candidate(())
        return _Growth(
            start, width, root, [*self._model.contexts[start.request].pending, *start.path], len(start.request.tokens)
        )

    def _learn(self, growth: _Growth) -> None:
        committed = tuple(growth.start.request.tokens[growth.base :])
        for node, claimed in growth.scored.items():
            path = (*growth.start.path, *node.path)
            if claimed and len(path) < len(committed) and committed[: len(path)] == path:
                self._calibration.record(claimed, committed[len(path)])

    def _step(self, growths: Sequence[_Growth], branching: bool) -> bool:
        """Finds the children of the most promising nodes. False if there are none."""
        trees, nodes, places = {}, list[tuple[_Growth, Candidate]](), list[Node]()
        for growth in growths:
            if promising := self._promising(growth, branching):
                request, path = growth.start
                growth.scored |= {node: {} for node in promising}
                trees[request] = (as_proposal(growth.stem, growth.scored), len(promising))
                nodes += [(growth, node) for node in promising]
                places += [Node(request, (*path, *node.path)) for node in promising]
        if nodes:
            claims = self._model.sampler.rank(self._model.logits(trees), places)
            for (growth, node), claimed in zip(nodes, claims, strict=True):
                growth.scored[node] = claimed
                node.add_children(self._calibration.chances(claimed))
        return bool(nodes)

    def _promising(self, growth: _Growth, branching: bool) -> list[Candidate]:
        room = self._model.frontier.capacity(growth.start.request) - len(growth.stem) + 1 - len(growth.scored)
        best = growth.root.best(growth.width - 1, branching)
        chances = {node: chance for node, chance in best.items() if node not in growth.scored}
        if not (branching or self._suffixes):  # the paper's chain, which always has its full length
            return list(chances)[:room]
        # The dearer a round is, the wider the controller makes it, and the less a step must promise to be worth it.
        worthy = [node for node, chance in chances.items() if chance >= 0.5 / growth.width][:room]
        return worthy if sum(chances[node] for node in worthy) >= 2 / growth.width else []
