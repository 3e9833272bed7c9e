"""The rounds that made a result, and who drafted each of its tokens."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TARGET = "target"  # the source of a token that nobody drafted


@dataclass(frozen=True)
class Round:
    """One request's part in a round of decoding."""

    width: int  # the most tokens that it could verify: the last committed one and the drafts
    proposed: list[int]  # the drafts. Speculative streams propose more than the width, and the pass prunes them
    parents: list[int]  # of each draft, as an index in `proposed`; -1 for the last committed token
    drafters: list[str]  # of each draft. "suffix+model" is a copied token that was also the model's first choice
    accepted: list[int]  # indices in `proposed`
    token_ids: list[int]  # added to the output: the accepted drafts, and the target's own token unless those ended it
    position: int  # of the first of those in the output
    batch_size: int  # the requests that shared the pass, and so its bytes and seconds
    streamed_bytes: int  # from host to devices
    seconds: float  # to draft and verify
    ended: float  # seconds from the request's arrival

    @property
    def sources(self) -> list[str]:
        """Of each of `token_ids`."""
        drafters = [self.drafters[index] for index in self.accepted]
        return drafters + [TARGET] * (len(self.token_ids) - len(drafters))


@dataclass(frozen=True)
class Trace:
    rounds: list[Round]  # a token that a prefill gave is in none: the first, and one after each preemption
    token_ids: list[int]
    pieces: list[str]  # each token's part of the result's text

    @property
    def sources(self) -> list[str]:
        """For each token, its drafter, or "target"."""
        sources = [TARGET] * len(self.token_ids)
        for each in self.rounds:
            sources[each.position : each.position + len(each.token_ids)] = each.sources
        return sources

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Accept length over time, stacked by drafter. It needs matplotlib."""
        from specstream_jax.core.trace_views import plot_accept_length

        return plot_accept_length(self, axes)

    def __repr__(self) -> str:
        drafted = sum(len(each.accepted) for each in self.rounds)
        return f"<Trace of {len(self.rounds)} rounds: {drafted} of {len(self.token_ids)} tokens were drafted>"

    def _repr_html_(self) -> str:
        """For notebooks."""
        from specstream_jax.core.trace_views import coloured_text

        return coloured_text(self)


@dataclass
class Recording:
    """A trace in the making."""

    rounds: list[Round] = field(default_factory=list)
    _ends: list[int] = field(default_factory=list)  # of each token, in the text
    _released: int = 0

    def add_token(self, released: int, held: int) -> None:
        """In characters. Text that may begin a stop string is held, and a later token than its own releases it."""
        self._released += released
        self._ends.append(self._released + held)

    def trace(self, text: str, token_ids: list[int]) -> Trace:
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *self._ends])]
        return Trace(list(self.rounds), list(token_ids), pieces)
