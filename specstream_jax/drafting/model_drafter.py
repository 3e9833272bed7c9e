"""A small model in the same process grows a tree of its likeliest continuations, a pass for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.calibration import Calibration
from specstream_jax.drafting.candidates import Candidate, as_proposal
from specstream_jax.drafting.draft_model import DraftModel
from specstream_jax.drafting.drafter import Proposer
from specstream_jax.drafting.suffix import SuffixDrafter
from specstream_jax.executor import DraftStep, Executor

MOST_PENDING = 8  # tokens that a step takes in on its way; more get a pass of their own


@dataclass
class _Growth:
    start: Node
    width: int
    root: Candidate
    base: int  # the request's length at the time
    scored: dict[Candidate, dict[int, float]] = field(default_factory=dict)  # the model's claims, in frontier order


class ModelDrafter(Proposer):
    """With `suffixes`, the tree starts as their chain, all of which the model then scores in one pass."""

    def __init__(
        self, model: DraftModel, prompt_ratio: float, branching: bool, suffixes: SuffixDrafter | None = None
    ) -> None:
        self.branching = branching
        self._model = model
        self._prompt_ratio = prompt_ratio
        self._suffixes = suffixes
        self._calibration = Calibration()
        self._latest: dict[Request, _Growth] = {}

    def open(self, request: Request) -> None:
        self._model.open(request, self._prompt_ratio)
        if self._suffixes:
            self._suffixes.open(request)

    def close(self, request: Request) -> None:
        self._model.close(request)
        self._latest.pop(request, None)
        if self._suffixes:
            self._suffixes.close(request)

    def propose_from(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        model = self._model
        growths = {start.request: self._seed(start, width) for start, width in zip(starts, widths, strict=True)}
        self._latest |= growths
        # The last node of a full tree is never scored, and so needs no row.
        waiting = {each: len(own.start.path) + own.width - 2 for each, own in growths.items() if own.width > 1}
        while model.prefill({request: 1 for request in waiting if model.pending(request) > MOST_PENDING}):
            pass
        while entries := model.hold(waiting):
            while self._step(entries, branching):
                pass
            for entry in entries:
                del waiting[entry.request]
        proposals = []
        for growth in growths.values():
            proposals.append(as_proposal([growth.start.token], growth.root.best(growth.width, branching)))
        return proposals

    def observe(self, batch: Batch, result: RoundResult) -> None:
        if self._suffixes:
            self._suffixes.observe(batch, result)
        for entry in batch.entries:
            if growth := self._latest.pop(entry.request, None):
                self._learn(growth)
        running = [entry for entry in batch.entries if not entry.request.done]
        self._model.commit(entry.request for entry in running)
        # The draft prefills in step with the target, so that no decoding round has to wait for a whole prompt.
        leave = {entry.request: self._to_leave(entry) for entry in running if not entry.request.rounds}
        while self._model.prefill(leave):
            pass

    def forget(self) -> None:
        self._calibration = Calibration()
        if self._suffixes:
            self._suffixes.forget()

    @property
    def executors(self) -> list[Executor]:
        return [self._model.executor]

    def recover(self) -> None:
        if self._suffixes:
            self._suffixes.recover()
        self._latest.clear()
        self._model.recover()

    def shut_down(self) -> None:
        self._model.shut_down()

    def _to_leave(self, entry: Entry) -> int:
        """The prompt's last tokens wait for the first of the output, as they would after a hit in the prefix cache."""
        request = entry.request
        target_lacks = len(request.tokens) - entry.history.length
        return target_lacks if request.output_length else max(target_lacks, self._model.past_resume(request))

    def _seed(self, start: Node, width: int) -> _Growth:
        root = self._suffixes.candidates(start, width) if self._suffixes else Candidate(())
        return _Growth(start, width, root, len(start.request.tokens))

    def _learn(self, growth: _Growth) -> None:
        committed = tuple(growth.start.request.tokens[growth.base :])
        for node, claimed in growth.scored.items():
            path = (*growth.start.path, *node.path)
            if claimed and len(path) < len(committed) and committed[: len(path)] == path:
                self._calibration.record(claimed, committed[len(path)])

    def _step(self, entries: Sequence[Entry], branching: bool) -> bool:
        """Finds the children of the most promising nodes. False if there are none."""
        steps = []
        nodes: list[tuple[_Growth, Candidate]] = []
        for entry in entries:
            growth = self._latest[entry.request]
            room = entry.max_drafts + 1 - len(growth.start.path) - len(growth.scored)
            promising = self._promising(growth, branching, max(room, 0))
            for node in promising:
                growth.scored[node] = {}
                nodes.append((growth, node))
            if promising:
                stem = [entry.known[-1], *growth.start.path]
                steps.append(DraftStep(entry, as_proposal(stem, growth.scored), len(promising)))
        if not steps:
            return False
        for (growth, node), claimed in zip(nodes, self._model.executor.score(steps), strict=True):
            growth.scored[node] = claimed
            node.add_children(self._calibration.chances(claimed))
        return True

    def _promising(self, growth: _Growth, branching: bool, room: int) -> list[Candidate]:
        best = growth.root.best(growth.width - 1, branching)
        chances = {node: chance for node, chance in best.items() if node not in growth.scored}
        if not (branching or self._suffixes):  # the paper's chain, which always has its full length
            return list(chances)[:room]
        # The dearer a round is, the wider the controller makes it, and the less a step must promise to be worth it.
        worthy = [node for node, chance in chances.items() if chance >= 0.5 / growth.width][:room]
        return worthy if sum(chances[node] for node in worthy) >= 2 / growth.width else []
