"""A draft model or an MTP head drafts a chain, or grows a tree of its likeliest continuations, a pass a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.calibration import Calibration
from specstream_jax.drafting.candidates import Candidate, as_proposal
from specstream_jax.drafting.chain_or_tree import ChainOrTree, Level
from specstream_jax.drafting.drafter import Proposer, SelfDrafted
from specstream_jax.drafting.scorer import Scorer
from specstream_jax.drafting.suffix import SuffixDrafter
from specstream_jax.executor import DraftStep, Executor


@dataclass
class _Growth:
    start: Node
    width: int
    root: Candidate
    base: int  # the request's length at the time
    scored: dict[Candidate, dict[int, float]] = field(default_factory=dict)  # the model's claims, in frontier order


class _Trial(NamedTuple):
    """A round in which either shape could have been proposed."""

    level: Level
    chains: bool
    draft_seconds: float | None


class ModelDrafter(Proposer):
    """With `suffixes`, the tree starts as their chain. A draft model scores that in one pass, and a head by levels."""

    def __init__(self, model: Scorer, prompt_ratio: float, shape: str, suffixes: SuffixDrafter | None = None) -> None:
        """`shape` is the option `proposal_shape`."""
        self.name = "mtp" if model.executor.shape.model.is_mtp_head else "model"
        self.branching = shape != "chain"
        self._always_chains = shape == "chain" and not suffixes
        self._may_chain = shape != "tree" and model.executor.shape.program_set.runs_ahead
        self._model = model
        self._prompt_ratio = prompt_ratio
        self._suffixes = suffixes
        self._latest: dict[Request, _Growth] = {}
        self._trial: _Trial | None = None
        self.forget()

    def open(self, request: Request) -> None:
        self._model.open(request, self._prompt_ratio)

    def close(self, request: Request) -> None:
        self._model.close(request)
        self._latest.pop(request, None)
        if self._suffixes:
            self._suffixes.close(request)

    def restore(self, request: Request, length: int) -> bool:
        return self._model.restore(request, length)

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        """A logits processor needs each token on the host, and so rules a chain on the device out."""
        if max(widths, default=1) == 1 or any(request.logits_processors for request in requests):
            return super().propose(requests, widths)
        if self._always_chains:
            return self._chains(requests, widths)
        if not self._may_chain or self._copying(requests):
            return super().propose(requests, widths)
        clock = self._model.executor.clock
        level = (max(widths), (len(requests) - 1).bit_length())
        chains = self._choice.wants_chain(level)
        mark = clock.mark()
        proposals = self._chains(requests, widths) if chains else super().propose(requests, widths)
        self._trial = _Trial(level, chains, clock.since(mark))
        return proposals

    def propose_from(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        growths = {start.request: self._seed(start, width) for start, width in zip(starts, widths, strict=True)}
        self._latest |= growths
        # The last node of a full tree is never scored, and so needs no row.
        waiting = {own.start: len(own.start.path) + own.width - 2 for own in growths.values() if self._asks(own)}
        for entries in self._model.held(waiting):
            while self._step(entries, branching):
                pass
        proposals = []
        for growth in growths.values():
            proposals.append(as_proposal([growth.start.token], growth.root.best(growth.width, branching)))
        return proposals

    def sources(self, request: Request, proposal: Proposal) -> list[str]:
        is_own_chain = proposal.sampled is not None
        if is_own_chain or len(proposal.tokens) == 1:
            return super().sources(request, proposal)
        growth = self._latest[request]
        nodes = [growth.root]
        for token, parent in zip(proposal.tokens[1:], proposal.parents[1:], strict=True):
            nodes.append(nodes[parent].children[token])
        return [self._source(growth, node) for node in nodes[1:]]

    def observe(self, batch: Batch, result: RoundResult) -> None:
        self._model.executor.resolve(result.deferred)
        trial = self._trial
        self._trial = None
        only_decoded = len(batch.decoding) == len(batch.entries)
        if trial and only_decoded and trial.draft_seconds is not None and result.seconds is not None:
            self._choice.record_seconds(trial.level, trial.chains, trial.draft_seconds + result.seconds)
        for entry in batch.entries:
            if growth := self._latest.pop(entry.request, None):
                self._learn(growth)
                if trial:
                    self._compare(growth)
        self._model.observe(batch, result)

    def observe_drafts(self, drafted: Sequence[SelfDrafted]) -> None:
        self._model.observe_drafts(drafted)

    def forget(self) -> None:
        self._choice = ChainOrTree()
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
        self._trial = None
        self._model.recover()

    def shut_down(self) -> None:
        self._model.shut_down()

    def _chains(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        executor = self._model.executor
        counts = {request: width - 1 for request, width in zip(requests, widths, strict=True) if width > 1}
        drafts: dict[Request, list[int]] = {}
        for entries in self._model.held({Node(request): count - 1 for request, count in counts.items()}):
            drafts |= executor.chain(entries, counts)
        chains = (Proposal.chain(request.tokens[-1:] + drafts.get(request, [])) for request in requests)
        return [chain._replace(sampled=executor.chained) for chain in chains]

    def _source(self, growth: _Growth, node: Candidate) -> str:
        """The model shares the credit for a copied token only if that was its first choice."""
        assert node.parent
        if not node.seeded:
            return self.name
        first_choice = next(iter(growth.scored.get(node.parent, ())), None)
        return f"{SuffixDrafter.name}+{self.name}" if first_choice == node.path[-1] else SuffixDrafter.name

    def _asks(self, growth: _Growth) -> bool:
        """A model that needs a pass for each token of a long copy is not asked about it."""
        suffixes = self._suffixes if self._model.level_by_level else None
        return growth.width > 1 and not (suffixes and suffixes.is_sure(growth.start))

    def _copying(self, requests: Sequence[Request]) -> bool:
        """Whether most are in a long copy, which takes one pass or none: fewer steps than any chain's."""
        suffixes = self._suffixes
        return suffixes is not None and 2 * sum(suffixes.is_sure(Node(each)) for each in requests) > len(requests)

    def _compare(self, growth: _Growth) -> None:
        """The model's own chain would have ended at the first token that was not its best."""
        committed = tuple(growth.start.request.tokens[growth.base :])
        by_chain = len(committed)
        for node, claimed in growth.scored.items():
            depth = len(node.path)
            if depth < by_chain and committed[:depth] == node.path and committed[depth] != next(iter(claimed), None):
                by_chain = depth + 1
        self._choice.record_tree(len(committed), by_chain)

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
        for (growth, node), claimed in zip(nodes, self._model.score(steps), strict=True):
            growth.scored[node] = claimed
            node.add_children(self._calibration.chances(claimed))
        return True

    def _promising(self, growth: _Growth, branching: bool, room: int) -> list[Candidate]:
        best = growth.root.best(growth.width - 1, branching)
        chances = {node: chance for node, chance in best.items() if node not in growth.scored}
        if self._model.level_by_level:
            chances = {
                node: chance for node, chance in chances.items() if not node.parent or node.parent in growth.scored
            }
        if not (branching or self._suffixes):  # the paper's chain, which always has its full length
            return list(chances)[:room]
        # The dearer a round is, the wider the controller makes it, and the less a step must promise to be worth it.
        worthy = [node for node, chance in chances.items() if chance >= 0.5 / growth.width][:room]
        return worthy if sum(chances[node] for node in worthy) >= 2 / growth.width else []
