"""A round as data: what the scheduler asks for, and what the executor gives back."""

from collections.abc import Sequence
from itertools import compress
from typing import Literal, NamedTuple

from jaxtyping import Array, Float

from offload import History
from specstream_jax.core.prompt_scores import Scores
from specstream_jax.core.request import Request, SampledToken


class Entry(NamedTuple):
    """One request's share of a round. Its history has room for `known` and `max_drafts`."""

    request: Request
    history: History
    known: Sequence[int]  # the tokens that are certain: a prefill chunk, or the last output token
    max_drafts: int = 0
    logits: Literal["none", "last"] = "last"  # of the known tokens. Drafts always get theirs
    prefill: bool = False  # a prompt may end in a chunk of one token, so the shape does not tell
    scored: range = range(0)  # the positions among `known` whose logits score the prompt's next token

    @property
    def max_tokens(self) -> int:
        return len(self.known) + self.max_drafts


class Batch(NamedTuple):
    entries: Sequence[Entry]
    width: int = 1
    drafts_meanwhile: bool = False  # drafting passes will carry this round's transfers

    @property
    def decoding(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.prefill]

    def only(self, kept: Sequence[bool]) -> "Batch":
        return self._replace(entries=list(compress(self.entries, kept)))


class Accepted(NamedTuple):
    """What a round found for one entry."""

    path: Sequence[int]  # the accepted nodes of its proposal. Node 0, the last known token, always is
    tokens: Sequence[SampledToken]  # the target's token after each of them; none without logits
    stream_rows: Sequence[int] = ()  # in `hidden`, of the last accepted node's speculative streams
    scores: Scores = Scores()  # one for each of the entry's `scored`


class RoundResult(NamedTuple):
    accepted: Sequence[Accepted]  # for each entry
    hidden: Float[Array, "max_tokens hidden"]  # after the last layer; never read back
    seconds: float | None  # from submission to the result. None if the time would include the compiler's
    deferred: Sequence[int] = ()  # the values of the proposals' deferred tokens
    first_rows: Sequence[int] = ()  # in `hidden`, of each entry. Its known tokens lie there, and then its drafts
    first_positions: Sequence[int] = ()  # the length of each entry's history when the round was submitted

    def only(self, kept: Sequence[bool]) -> "RoundResult":
        return self._replace(
            accepted=list(compress(self.accepted, kept)),
            first_rows=list(compress(self.first_rows, kept)),
            first_positions=list(compress(self.first_positions, kept)),
        )
