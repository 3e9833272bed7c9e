"""A draft model's guess at how each request goes on, grown a token at a time and kept from round to round."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.frontier import Need
from specstream_jax.drafting.small_model import DraftModel
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Node, Sampler
from specstream_jax.executor.shapes import LOGIT_TILE, buckets


@dataclass
class _Chain:
    base: int  # the request's length when the guess was last checked against it
    guess: list[int] = field(default_factory=list)


class Chains(DraftModel):
    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        super().__init__(runner, sampler)
        self._chains: dict[Request, _Chain] = {}

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        super().open(request, prompt_ratio)
        self._chains[request] = _Chain(len(request.tokens))

    def close(self, request: Request) -> None:
        super().close(request)
        del self._chains[request]

    def clear(self) -> None:
        super().clear()
        self._chains.clear()

    def programs(self) -> list[Program]:
        """Every program that can run."""
        programs = []
        for rows in buckets(self.runner.shape.max_rows):
            sampling = self.sampler.programs(min(rows, LOGIT_TILE))
            programs += [*self.pass_programs(rows), sampling.adjust, sampling.pick]
        return programs

    def guess(self, request: Request) -> list[int]:
        return self._chains[request].guess

    def reconcile(self, requests: Iterable[Request]) -> None:
        """Takes in newly committed tokens. Guess and KV are kept as far as the first difference."""
        grown = [request for request in requests if len(request.tokens) > self._chains[request].base]
        for request in grown:
            chain = self._chains[request]
            chain.guess, chain.base = rest_of(chain.guess, request.tokens[chain.base :]), len(request.tokens)
        self.commit(grown)

    def step(self, wanted: Mapping[Request, int]) -> list[Request]:
        """Adds a token to guesses shorter than wanted, as many as fit in one pass. Returns whose guess has grown."""
        needs = {}
        for request, length in wanted.items():
            if len(self.guess(request)) < length:
                history, pending = self.contexts[request].history, self.pending(request)
                needs[request] = Need(history, pending + len(self.guess(request)), pending + length - 1)
        if not (requests := self.frontier.place(needs)):
            return []
        trees = {each: (Proposal.chain(self.contexts[each].pending + self.guess(each)), 1) for each in requests}
        picks = self.sampler.pick(self.logits(trees), [Node(each, self.guess(each)) for each in requests], False)
        grown = {request: pick.token for request, pick in zip(requests, picks, strict=True) if pick.token >= 0}
        for request, token in grown.items():
            self.guess(request).append(token)
        return list(grown)


def rest_of(guess: list[int], committed: list[int]) -> list[int]:
    """What is left of a guess once these tokens are committed: nothing, unless it began with them."""
    return guess[len(committed) :] if guess[: len(committed)] == committed else []
