"""A user's own function as the drafter."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence

from specstream_jax.core import checks
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter


class FunctionDrafter(Drafter):
    name = "function"

    def __init__(self, function: Callable[..., Iterable[int]], vocab_size: int) -> None:
        self._function = _taking_width(function)
        self._vocab_size = vocab_size

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        proposals = []
        for request, width in zip(requests, widths, strict=True):
            drafts = self._call(request, width) if width > 1 else []
            proposals.append(Proposal.chain(request.tokens[-1:] + drafts))
        return proposals

    def _call(self, request: Request, width: int) -> list[int]:
        proposed = self._function(list(request.tokens), width)
        proposed = proposed.tolist() if hasattr(proposed, "tolist") else proposed
        if not isinstance(proposed, Iterable):
            raise checks.invalid("The result of the drafter function", proposed, "a list of token ids, maybe empty")
        name = "Each token from the drafter function"
        return [checks.integer(name, token, 0, self._vocab_size - 1) for token in itertools.islice(proposed, width - 1)]


def _taking_width(function: Callable[..., Iterable[int]]) -> Callable[[list[int], int], Iterable[int]]:
    """It gets the width if it names it or needs a second argument. Any other default of its own stays."""
    try:
        later = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # some compiled functions have no signature
        later = []
    bound = function.keywords if isinstance(function, functools.partial) else {}
    for parameter in later:
        if parameter.name == "width" and "width" not in bound and parameter.kind is not parameter.POSITIONAL_ONLY:
            return lambda tokens, width: function(tokens, width=width)
    second = later[0] if later else None
    if second and second.default is second.empty and second.kind <= second.POSITIONAL_OR_KEYWORD:
        return function
    return lambda tokens, _: function(tokens)
