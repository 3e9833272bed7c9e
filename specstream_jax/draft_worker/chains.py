"""The worker's draft tokens for each request, grown one at a time and kept from round to round."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting import DraftModel
from specstream_jax.drafting.drafter import rest_of
from specstream_jax.executor import DraftStep


@dataclass
class _Chain:
    base: int  # the request's length when the drafts were last checked against it
    drafts: list[int] = field(default_factory=list)


class Chains:
    def __init__(self, model: DraftModel) -> None:
        self.model = model
        self._chains: dict[Request, _Chain] = {}

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        self.model.open(request, prompt_ratio)
        self._chains[request] = _Chain(len(request.tokens))

    def close(self, request: Request) -> None:
        self.model.close(request)
        del self._chains[request]

    def recover(self) -> None:
        self._chains.clear()
        self.model.recover()

    def drafts(self, request: Request) -> list[int]:
        return self._chains[request].drafts

    def reconcile(self, requests: Iterable[Request]) -> None:
        """Takes in newly committed tokens. Drafts and KV are kept as far as the first difference."""
        grown = [request for request in requests if len(request.tokens) > self._chains[request].base]
        for request in grown:
            chain = self._chains[request]
            chain.drafts = rest_of(chain.drafts, request.tokens[chain.base :])
            chain.base = len(request.tokens)
        self.model.commit(grown)

    def step(self, wanted: Mapping[Request, int]) -> list[Request]:
        """Adds a token to chains shorter than wanted, as many as fit in one pass. Returns whose has grown."""
        executor = self.model.executor
        max_drafts = {}
        for request, length in wanted.items():
            count = len(self.drafts(request))
            if count < length and self.model.pending(request) + count <= executor.shape.draft_rows:
                max_drafts[request] = length - 1  # the last one is sampled and never computed
        steps = []
        for entry in self.model.hold(max_drafts):
            steps.append(DraftStep(entry, Proposal.chain([entry.known[-1], *self.drafts(entry.request)]), wanted=1))
        if not steps:
            return []
        grown = []
        for step, (token,) in zip(steps, executor.draft(steps), strict=True):
            if token >= 0:
                self.drafts(step.entry.request).append(token)
                grown.append(step.entry.request)
        return grown
