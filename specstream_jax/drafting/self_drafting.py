"""The target drafts for itself, from a 4-bit copy of its offloaded history and the exact tail, with no transfers.

TriForce (Sun et al., 2024) nests speculation in this way, QuantSpec (Tiwari et al., 2025) drafts from a quantised KV
cache, and VeriCache verifies against the exact one in host memory while other requests draft.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from jaxtyping import Array, Float

from offload import History
from pallas_kernels.runtime import Program
from specstream_jax.core.options import MAX_WIDTH
from specstream_jax.core.proposal import Proposal, accept
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter, Outcome, Proposer
from specstream_jax.drafting.frontier import Frontier, Need
from specstream_jax.engine.width import Load, Measurement, WidthController
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Node, Sampler
from specstream_jax.executor.shapes import LOGIT_TILE, bucket

INNER_WIDTHS = (2, 4, 8)
FEWEST_ROWS = 8  # of an inner pass; fewer are no faster
IDLE_ROUNDS = 64  # without self-drafting, after which no more copies are made

_log = logging.getLogger("specstream")


class SelfDrafter(Drafter):
    """The inner passes are speculative too, fed by `inner`, which also serves the rounds that are not self-drafted."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        inner: Proposer,
        history_of: Callable[[Request], History | None],
        least_width: int,
        insists: bool,
    ) -> None:
        """It drafts for rounds of `least_width` or more. Unless it `insists`, copies are first made when one comes."""
        self._runner, self._sampler, self._inner, self._history_of = runner, sampler, inner, history_of
        self._least_width, self._insists, self._warned = least_width, insists, False
        self._inner_widths = WidthController(INNER_WIDTHS)
        self._guesses: dict[Request, list[int]] = {}
        self._able: list[Request] = []  # to draft for themselves, in this round or for the next
        self._resting: list[Request] = []  # those of them that are not in this round
        self._width, self._verified_rows, self._idle_rounds = 1, 0, IDLE_ROUNDS
        self._token_seconds = float("inf")  # to draft one token for every request
        runner.cache.keeps_quantised = insists

    def open(self, request: Request) -> None:
        self._inner.open(request)

    def close(self, request: Request) -> None:
        self._inner.close(request)
        self._guesses.pop(request, None)

    def prepare(self, requests: Sequence[Request], width: int, transfer_seconds: float) -> int:
        cache, wanted = self._runner.cache, width >= self._least_width and transfer_seconds > 0
        self._width, self._idle_rounds = width, 0 if wanted else self._idle_rounds + 1
        cache.keeps_quantised = self._insists or self._idle_rounds < IDLE_ROUNDS
        growth = len(requests) * (cache.layout.pages_for(width) + 1)
        for request in requests if wanted else ():
            cache.add_quantised(self._history(request), growth, self._runner.fetch)
        self._able = list(requests) if wanted else []
        # Two groups read the weights twice, which pays only if their drafting then hides behind the link.
        hides = self._token_seconds * width < transfer_seconds and 2 * width <= self._runner.shape.max_rows
        return 2 if wanted and hides else 1

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        self._able = [request for request in self._able if self._has_copies(request)]
        width_of, able = dict(zip(requests, widths, strict=True)), set(self._able)
        self._resting = [request for request in self._able if request not in width_of]
        wanted = {request: width - 1 for request, width in width_of.items() if request in able}
        start, compiled, fresh = time.perf_counter(), Program.compiled, not any(map(self._guesses.get, wanted))
        self._draft(wanted, first_row=0)
        if wanted and fresh and compiled == Program.compiled:
            self._token_seconds = (time.perf_counter() - start) / self._width
        others = {request: width for request, width in width_of.items() if request not in able}
        trees = dict(zip(others, self._inner.propose(list(others), list(others.values())), strict=True))
        for request, count in wanted.items():
            trees[request] = Proposal.chain(request.tokens[-1:] + self._guesses[request][:count])
        self._verified_rows = sum(len(tree.tokens) for tree in trees.values())
        return [trees[request] for request in requests]

    def verifying(self, target: Pass) -> None:
        """The requests that sit this round out draft for the next, in the rows of the frontier that are left."""
        room = (self._runner.shape.max_rows - self._verified_rows) // self._width
        wanted = {each: min(self._width, each.max_length - len(each.tokens)) - 1 for each in self._resting[:room]}
        self._draft(wanted, self._verified_rows, beside=target)

    def observe(self, outcomes: Sequence[Outcome], hidden: Float[Array, "rows hidden"]) -> None:
        self._inner.observe(outcomes, hidden)
        for outcome in outcomes:
            self._guesses.pop(outcome.request, None)

    def programs(self, rows: int) -> list[Program]:
        return self._inner.programs(rows)

    def offloading_programs(self, rows: int, requests: int) -> list[Program]:
        runner, programs = self._runner, pass_programs(self._runner.shape, rows)
        own, sampling = runner.store.coarsening_programs(), self._sampler.programs(min(rows, LOGIT_TILE))
        # A group that has drafted ahead computes its guess again if the next round is wider.
        if FEWEST_ROWS <= rows <= bucket(requests * MAX_WIDTH // 2 if requests > 1 else INNER_WIDTHS[-1]):
            own += [programs.embed(), programs.coarse(), programs.logits(self._sampler.vocab_size)]
            own += [sampling.adjust, sampling.pick, *[programs.coarse(runner.shape.staging_slots)] * (requests > 1)]
        return own + [programs.step(0)] * (requests > 1)

    @property
    def runners(self) -> list[Runner]:
        return self._inner.runners

    def recover(self) -> None:
        self._guesses.clear()
        self._inner.recover()

    def shut_down(self) -> None:
        self._inner.shut_down()

    def _history(self, request: Request) -> History:
        history = self._history_of(request)
        assert history
        return history

    def _has_copies(self, request: Request) -> bool:
        """A request with nothing offloaded is better served by the inner drafter alone."""
        history = self._history_of(request)
        offloaded = history.offloaded_chunks() if history else []
        lacking = not all(chunk.quantised for chunk in offloaded)
        if lacking and self._insists and not self._warned:
            self._warned = True
            _log.warning(
                "The device has no room for a 4-bit copy of every request's history, so some cannot draft for "
                "themselves. The output is the same, but slower. Raise device_kv_bytes, or lower max_num_seqs."
            )
        return bool(offloaded) and not lacking

    def _draft(self, wanted: Mapping[Request, int], first_row: int, beside: Pass | None = None) -> None:
        """Extends the guesses to the lengths that are wanted. The frontier must have one row for each token."""
        frontier = Frontier(range(first_row, self._runner.shape.max_rows), len(wanted))
        frontier.place({request: Need(self._history(request), count, count) for request, count in wanted.items()})
        missing = {request: count - len(self._guesses.setdefault(request, [])) for request, count in wanted.items()}
        while missing := {request: count for request, count in missing.items() if count > 0 and self._goes_on(request)}:
            for request, tokens in zip(missing, self._inner_round(missing, frontier, beside), strict=True):
                self._guesses[request] += tokens
                missing[request] = missing[request] - len(tokens) if tokens else 0

    def _goes_on(self, request: Request) -> bool:
        return request.stop_tokens.isdisjoint(self._guesses[request])

    def _inner_round(self, missing: Mapping[Request, int], frontier: Frontier, beside: Pass | None) -> list[list[int]]:
        """Propose, verify and accept, as the engine does. Returns each request's new tokens."""
        runner, starts = self._runner, [Node(request, tuple(self._guesses[request])) for request in missing]
        load = Load(len(missing), sum(len(request.tokens) for request in missing), 0.0)
        width, compiled, began = self._inner_widths.choose(load), Program.compiled, time.perf_counter()
        widths = [min(width, count) for count in missing.values()]
        # Chains, since what is accepted of them already lies in the right rows of the frontier.
        chains, proposed = self._inner.guess(starts, widths, branching=False), time.perf_counter()
        trees, nodes = {}, list[Node]()
        for (request, guess), chain in zip(starts, chains, strict=True):
            trees[request] = (Proposal.chain([request.tokens[-1], *guess, *chain.tokens[1:]]), len(chain.tokens))
            nodes += [Node(request, (*guess, *path)) for path in chain.paths()]
        segments, wanted = frontier.extend(trees)
        rows = runner.rows_for(max(FEWEST_ROWS, sum(segment.rows for segment in segments)))
        hidden = runner.start_coarse(segments, rows, beside).finish()
        picks = iter(self._sampler.pick(runner.logits(hidden, wanted, self._sampler.vocab_size), nodes, False))
        own_picks = [[next(picks).token for _ in chain.tokens] for chain in chains]
        paths = list(map(accept, chains, own_picks))
        if compiled == Program.compiled and not beside:
            seconds = (proposed - began, time.perf_counter() - proposed)
            self._inner_widths.record(width, load, Measurement(*seconds, list(zip(widths, paths, strict=True))))
        return [[own[node] for node in path if own[node] >= 0] for own, path in zip(own_picks, paths, strict=True)]
