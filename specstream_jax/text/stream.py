"""One request's output as text, a token at a time."""

import codecs
import functools
from collections.abc import Sequence

from specstream_jax.text.reply import END_THINK, TAGS, THINK, Content, ReplyParser, Thinking
from specstream_jax.text.stops import Match, StopScanner, StopString
from specstream_jax.text.tokenizer import Tokenizer

Utf8Decoder = codecs.getincrementaldecoder("utf-8")

_MARKUP = {tag.encode() for tag in TAGS}


class Speller:
    """The bytes that each token adds to an output. `skip_special` spares the tokens that mark a thought or a call.

    An output that `continues` a text keeps its first space. Otherwise that space may be the tokenizer's own.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool = False, skip_special: bool = True) -> None:
        self.tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._strip_space = tokenizer.dummy_prefix and not continues

    def spell(self, token_id: int) -> bytes:
        data = self.tokenizer.token_bytes(token_id)
        if int(token_id) in self._skipped and data not in _MARKUP:
            return b""
        if data and self._strip_space:
            self._strip_space = False
            return data.removeprefix(b" ")
        return data


class Stops:
    """The stop strings of a prompt's choices. One that ends within the first `min_tokens` is passed over."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str], shown: bool = False, min_tokens: int = 0) -> None:
        self._tokenizer = tokenizer
        self.shown = shown
        self.min_tokens = min_tokens
        self.in_answer = list(map(StopString, strings))

    @functools.cached_property
    def in_thought(self) -> list[StopString]:
        """Those that name a thought's tag, or a special token other than a call's tags."""
        return [stop for stop in self.in_answer if self._counts_in_thought(stop.text)]

    def _counts_in_thought(self, text: str) -> bool:
        special = self._tokenizer.control_tokens.pattern.findall(text)
        return THINK in text or END_THINK in text or any(token not in TAGS for token in special)


class TextStream:
    """Its pieces add up to what the `speller` spells, cut before the earliest stop string, or after one that is shown.

    The cost of a token does not depend on how many came before.
    """

    def __init__(self, speller: Speller, stops: Stops | None = None, thinking: Thinking = Thinking.OVER) -> None:
        self.stopped = False
        self.stop_string: str | None = None
        self._tokenizer = speller.tokenizer
        self._speller = speller
        self._utf8 = Utf8Decoder(errors="replace")
        self._has_stops = bool(stops)
        self._shows_stop = bool(stops and stops.shown)
        self._past_minimum = -stops.min_tokens if stops else 0  # tokens
        self._in_answer = StopScanner(stops.in_answer if stops else ())
        self._anywhere = StopScanner(())
        self._thought: ReplyParser | None = None  # until the answer begins
        if stops and thinking is not Thinking.OVER:
            self._anywhere = StopScanner(stops.in_thought)
            self._thought = ReplyParser(thinking, find_calls=False)
        self._released = 0
        self._held = ""

    @property
    def held_characters(self) -> int:
        """Spelt, and not released, since they may begin a stop string."""
        return len(self._held)

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show. Sets `stopped` if it completes a stop string."""
        if self.stopped:
            return ""
        self._past_minimum += 1
        data = self._speller.spell(token_id)
        if not self._has_stops:
            return self._utf8.decode(data)
        if not data and int(token_id) in self._tokenizer.special_ids:
            return self._read_hidden(self._tokenizer.token_bytes(token_id).decode())
        return self._read(self._utf8.decode(data), last=False)

    def flush(self) -> str:
        """What was held back, once no token follows."""
        return "" if self.stopped else self._read(self._utf8.decode(b"", final=True), last=True)

    def _read(self, text: str, last: bool) -> str:
        place = self._released + len(self._held)
        self._held += text
        counts = self._past_minimum > 0
        matches = [self._anywhere.read(text, place, counts)]
        if self._thought:
            starts = [part.start for part in self._thought.push(text, last) if isinstance(part, Content)]
            if starts:
                self._thought = None
                place = starts[0]
        if not self._thought:
            matches.append(self._in_answer.read(self._held[place - self._released :], place, counts))
        return self._release(matches, last)

    def _read_hidden(self, spelling: str) -> str:
        place = self._released + len(self._held)
        counts = self._past_minimum > 0
        matches = [self._anywhere.read_hidden(spelling, place, counts)]
        if not (self._thought and self._thought.thinking is Thinking.OPEN):
            matches.append(self._in_answer.read_hidden(spelling, place, counts))
        return self._release(matches, last=False)

    def _release(self, matches: list[Match | None], last: bool) -> str:
        limits: list[int] = []
        if match := min(filter(None, matches), default=None):
            self.stopped = True
            self.stop_string = match.text
            limits = [match.end if self._shows_stop else match.start]
        elif not last:
            undecided = self._thought.settled if self._thought and self._thought.thinking is not Thinking.OPEN else None
            unfinished = () if self._shows_stop else (self._anywhere.unfinished, self._in_answer.unfinished)
            limits = [place for place in (undecided, *unfinished) if place is not None]
        size = min(limits) - self._released if limits else len(self._held)
        text = self._held[:size]
        self._held = self._held[size:]
        self._released += size
        return text
