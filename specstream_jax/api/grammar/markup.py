"""Where a reply stands in its markup. It reads bytes, so a tag may be one token, several, or part of one."""

import enum
from typing import NamedTuple

from specstream_jax.text import reply
from specstream_jax.text.calls import FORMATS
from specstream_jax.text.calls.interface import CallFormat
from specstream_jax.text.reply import Thinking

TAGS = tuple(tag.encode() for tag in reply.TAGS)
_THINK = reply.THINK.encode()
_END_THINK = reply.END_THINK.encode()
_LAST_BYTES = {tag[-1] for tag in TAGS} | {each.opening.encode()[-1] for each in FORMATS}
_MOST_BLANKS = 8  # before a thought. No more than the reply's parser allows, or a call could pass as a thought.


class Phase(enum.Enum):
    OPENING = enum.auto()  # a thought may yet begin
    THOUGHT = enum.auto()
    TEXT = enum.auto()  # free, until a call begins
    PROSE = enum.auto()  # free, and no call can begin any more
    GRAMMAR = enum.auto()
    ENDED = enum.auto()


class Place(NamedTuple):
    phase: Phase
    held: bytes = b""  # what may become a tag; or, on entering the grammar, the first bytes that it must take


class Markup(NamedTuple):
    free_text: bool  # whether the answer may be any text
    call_format: CallFormat

    def start(self, thinking: Thinking) -> Place:
        if thinking is Thinking.OVER:
            return self._answer(b"")
        return Place(Phase.THOUGHT if thinking is Thinking.OPEN else Phase.OPENING)

    def advance(self, place: Place, data: bytes) -> Place:
        """From a place before the grammar."""
        text = place.held + data
        if place.phase is Phase.PROSE:
            return place
        if place.phase is Phase.OPENING:
            return self._opening(text)
        return self._thought(text) if place.phase is Phase.THOUGHT else self._answer(text)

    def _opening(self, text: bytes) -> Place:
        start = text.lstrip() if self.free_text else text
        blanks = len(text) - len(start)
        if blanks > _MOST_BLANKS:
            return self._answer(text)
        if start.startswith(_THINK):
            return self._thought(start.removeprefix(_THINK))
        return Place(Phase.OPENING, b" " * blanks + start) if _THINK.startswith(start) else self._answer(text)

    def _thought(self, text: bytes) -> Place:
        thought, tag, rest = text.partition(_END_THINK)
        call = self.call_format.opening.encode() if self.call_format.may_end_thought else b""
        if call and call in thought:
            return Place(Phase.GRAMMAR, text[text.index(call) :])
        if tag:
            return self._answer(rest)
        return Place(Phase.THOUGHT, max(_unfinished(text, _END_THINK), _unfinished(text, call), key=len))

    def _answer(self, text: bytes) -> Place:
        if not self.free_text:
            return Place(Phase.GRAMMAR, text)
        call = self.call_format.opening.encode()
        before, tag, rest = text.partition(call)
        if before.strip() and not self.call_format.closing:
            return Place(Phase.PROSE)
        return Place(Phase.GRAMMAR, tag + rest) if tag else Place(Phase.TEXT, _unfinished(text, call))


def may_change_phase(spelling: bytes) -> bool:
    """False for a token that ends no tag and is no part of the first, which most are."""
    return bool(spelling) and (spelling in _THINK or not _LAST_BYTES.isdisjoint(spelling))


def _unfinished(text: bytes, tag: bytes) -> bytes:
    return next((tag[:size] for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), b"")
