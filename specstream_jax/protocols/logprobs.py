"""Lines a choice's tokens up with the text that the client gets."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specstream_jax.core.results import Delta
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.reply import Content
from specstream_jax.text.stream import Speller, Utf8Decoder


class Entry(NamedTuple):
    """A token, cut to its part of the text that is shown."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    data: bytes = b""
    text: str = ""  # the characters that it completes
    offset: int = 0  # of `text`


@dataclass
class _Waiting:
    whole: Entry
    owners: list[int]  # the place of each byte's character in the output
    start: int  # of the characters that it completes
    end: int


class Aligner:
    """A token waits until it is known how much of it is shown, since a stop string or markup may begin inside it."""

    def __init__(self, speller: Speller, stop_tokens: Collection[int], every_token: bool = False) -> None:
        """With `every_token`, those of which nothing is shown have entries too."""
        self._every_token = every_token
        self._speller = speller
        self._stop_tokens = stop_tokens
        self._utf8 = Utf8Decoder(errors="replace")
        self._decoded = 0
        self._waiting: deque[_Waiting] = deque()
        self._shown: dict[int, str] = {}  # by place, the characters that no entry has yet
        self._shown_end = 0
        self._offset = 0

    def push(self, delta: Delta, shown: Iterable[Content], settled: int) -> list[Entry]:
        """Of the output's first `settled` characters, all that the client gets are in `shown`, or were before."""
        for entry in bare_entries(delta):
            if entry.token not in self._stop_tokens:
                self._add(entry._replace(data=self._speller.spell(entry.token)))
            elif self._every_token:
                self._add(entry)
        for text, start in shown:
            self._shown.update(enumerate(text, start))
            self._shown_end = start + len(text)
        if delta.finish_reason and (broken := self._utf8.decode(b"", final=True)):
            next(each for each in reversed(self._waiting) if each.owners).end += len(broken)
        entries = []
        while self._waiting and (delta.finish_reason or _last_place(self._waiting[0]) < settled):
            if cut := self._cut(self._waiting.popleft(), at_limit=delta.finish_reason == "length"):
                entries.append(cut)
        return entries

    def _add(self, entry: Entry) -> None:
        start = self._decoded
        owners = []
        for byte in entry.data:
            self._decoded += len(self._utf8.decode(bytes([byte])))
            unfinished, _ = self._utf8.getstate()
            owners.append(self._decoded if unfinished else self._decoded - 1)
        self._waiting.append(_Waiting(entry, owners, start, self._decoded))

    def _cut(self, token: _Waiting, at_limit: bool) -> Entry | None:
        data = bytes(byte for byte, place in zip(token.whole.data, token.owners, strict=True) if place in self._shown)
        # A token that spells nothing counts inside the text, and at its end unless it may be what ended it.
        blank = not token.owners and (token.start in self._shown or (at_limit and token.start == self._shown_end))
        text = "".join(self._shown.pop(place, "") for place in range(token.start, token.end))
        if not (data or text or blank or self._every_token):
            return None
        entry = token.whole._replace(data=data, text=text, offset=self._offset)
        self._offset += len(text)
        return entry


def bare_entries(delta: Delta) -> list[Entry]:
    """One for each token, with no text."""
    return list(map(Entry, delta.token_ids, delta.logprobs or (), delta.top_logprobs or ()))


def as_json(entry: Entry, spelling: Callable[[int], bytes]) -> Json:
    """As chat completions and responses show it."""

    def alternative(token: int, logprob: float) -> Json:
        data = spelling(token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(data)}

    own: Json = {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.data)}
    top = [own if token == entry.token else alternative(token, value) for token, value in entry.top_logprobs]
    return own | {"top_logprobs": top}


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this in its place."""
    return max(logprob, -9999.0)


def _last_place(token: _Waiting) -> int:
    return token.owners[-1] if token.owners else token.start
