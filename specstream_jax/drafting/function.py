"""A user's own function as the drafter."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from specstream_jax.core import checks
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter


class FunctionDrafter(Drafter):
    def __init__(self, function: Callable[[list[int]], Iterable[int]], vocab_size: int) -> None:
        self._function = function
        self._vocab_size = vocab_size

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        proposals = []
        for request, width in zip(requests, widths, strict=True):
            drafts = self._call(request, width - 1) if width > 1 else []
            proposals.append(Proposal.chain(request.tokens[-1:] + drafts))
        return proposals

    def _call(self, request: Request, count: int) -> list[int]:
        proposed = self._function(list(request.tokens))
        proposed = proposed.tolist() if hasattr(proposed, "tolist") else proposed
        if not isinstance(proposed, Iterable):
            raise checks.invalid("The result of the drafter function", proposed, "a list of token ids, maybe empty")
        name = "Each token from the drafter function"
        return [checks.integer(name, token, 0, self._vocab_size - 1) for token in itertools.islice(proposed, count)]
