"""Splits an assistant's text into thinking, answer and tool calls."""

import enum
import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from specstream_jax.text.calls import FORMATS
from specstream_jax.text.calls.interface import CallFormat, CallPart, MoreArguments, ToolCall, beginnings
from specstream_jax.text.calls.open_call import OpenCall
from specstream_jax.text.tools import ToolRule

THINK = "<think>"
END_THINK = "</think>"
_CALL_TAGS = [tag for each in FORMATS for tag in re.findall("<[^>]+>", each.opening + each.closing)]
TAGS = (THINK, END_THINK, *dict.fromkeys(_CALL_TAGS))  # each may be a token

_ANY_CALL = ToolRule({}, required=False, parallel=True)
_LONGEST_TAG = 32
_MOST_BLANKS_BEFORE_THOUGHT = 32  # more of them are an answer, which a stop string must be able to end


class Thinking(enum.Enum):
    """Where a reply stands."""

    POSSIBLE = enum.auto()  # the model may open a thought, or answer at once
    OPEN = enum.auto()
    OVER = enum.auto()


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str
    start: int  # in the whole reply


Part = Reasoning | Content | ToolCall | MoreArguments


@dataclass
class _CallsInThought:
    """They count only if they end the thought, and the answer does not begin with a call. Else they were a draft."""

    text: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


class ReplyParser:
    """Gives the same text and calls however the reply is cut, and reads it once. White space by a tag is markup too.

    A call's parts come as it is written. If it then proves malformed, all of it comes as text. What an earlier `push`
    gave of it stays unfinished, and is not valid JSON.
    """

    def __init__(self, thinking: Thinking, find_calls: bool, tools: ToolRule | None = None) -> None:
        self.thinking = thinking
        self.settled = 0  # the characters that have gone into parts, or were markup
        self.whole_calls = 0
        self._find_calls = find_calls
        self._tools = tools or _ANY_CALL
        self._format = self._tools.call_format
        self._tag, self._unfinished_tag = _tag_patterns(self._format)
        self._after_tag = thinking is Thinking.OPEN
        self._has_content = False
        self._blanks: list[str] = []  # held, since a tag may follow
        self._call: OpenCall | None = None
        self._in_thought: _CallsInThought | None = None
        self._unfinished = ""  # what may yet become a tag
        self._read = 0
        self._parts: list[Part] = []  # of this push
        self._call_start = 0  # among them

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._parts = []
        self._call_start = 0
        text = self._unfinished + text
        unfinished = self._unfinished_tag.search(text, max(len(text) - _LONGEST_TAG, 0))
        self._unfinished = unfinished[0] if unfinished else ""
        for piece in filter(None, self._tag.split(text.removesuffix(self._unfinished))):
            self._read += len(piece)
            self._take(piece)
        if last:
            self._finish()
        return _with_arguments_joined([part for part in self._parts if part[0]])

    def _take(self, piece: str) -> None:
        """`piece` is a tag, or text without one."""
        if self.thinking is Thinking.POSSIBLE:
            if piece.isspace() and self._read <= _MOST_BLANKS_BEFORE_THOUGHT:
                self._blanks.append(piece)
                return
            self.thinking = Thinking.OPEN if piece == THINK else Thinking.OVER
            self._after_tag = piece == THINK
        if self._call:
            self._go_on_calling(self._call, piece)
        elif self._in_thought:
            self._follow_calls_in_thought(self._in_thought, piece)
        elif self.thinking is Thinking.OPEN:
            self._think(piece)
        else:
            self._answer(piece)

    def _think(self, piece: str) -> None:
        if piece == END_THINK:
            self.thinking = Thinking.OVER
            self._skip_markup(self._read)
        elif piece == THINK and self._after_tag:
            self._skip_markup(self._read)
        elif piece == self._format.opening and self._find_calls and self._format.may_end_thought:
            self._in_thought = _CallsInThought()
            self._begin_call()
        else:
            self._add_reasoning(piece)

    def _answer(self, piece: str) -> None:
        may_call = self._find_calls and (self._format.closing or not self._has_content)
        filler = END_THINK if self._format.may_end_thought else self._format.separator.strip()
        if piece == self._format.opening and may_call:
            self._begin_call()
        elif self._is_bare_start(piece) and self._at_line_start():
            self._begin_call(bare=True)
            self._take(piece)
        elif piece == filler and self.whole_calls and self._after_tag:
            self._skip_markup(self._read)
        else:
            self._add_content(piece, hold_blanks=self._find_calls)

    def _is_bare_start(self, piece: str) -> bool:
        """A grammar starts at the opening, so a call without one would escape it."""
        return piece == self._format.bare_start and self._find_calls and not self._tools.constrains

    def _at_line_start(self) -> bool:
        return self._after_tag or not self._has_content or any("\n" in blanks for blanks in self._blanks)

    def _begin_call(self, bare: bool = False) -> None:
        self._call = OpenCall(self._format, self._tools.functions, self._tools.strict, bare)
        self._call_start = len(self._parts)

    def _go_on_calling(self, call: OpenCall, piece: str) -> None:
        tagged = bool(self._format.closing)
        at_tag = tagged and not call.in_value
        next_begins = piece == self._format.opening or (call.whole and self._is_bare_start(piece))
        if at_tag and piece == self._format.closing:
            self._end_call(call, piece, self._read)
        elif (at_tag and next_begins) or (self._in_thought and piece == END_THINK):
            self._end_call(call, "", self._read - len(piece))
            self._take(piece)
        else:
            self._add_call_parts(call.add(piece))
            if call.broken or (call.whole and not tagged):
                self._end_call(call, "", self._read)

    def _end_call(self, call: OpenCall, end_tag: str, end: int) -> None:
        self._call = None
        last_parts = call.close(end_tag)
        self._add_call_parts(last_parts)
        self.whole_calls += bool(last_parts)
        if self._in_thought:
            self._in_thought.text.append(call.text())
            if not last_parts:
                self._count_as_thought(self._in_thought)
        elif last_parts:
            self._skip_markup(end)
        else:
            del self._parts[self._call_start :]
            self._add_content(call.text(), hold_blanks=True)

    def _follow_calls_in_thought(self, calls: _CallsInThought, piece: str) -> None:
        in_thought = self.thinking is Thinking.OPEN
        if piece.isspace():
            calls.text.append(piece)
        elif in_thought and piece == self._format.opening:
            self._begin_call()
        elif in_thought and piece == END_THINK:
            self.thinking = Thinking.OVER
        else:
            if in_thought or piece == self._format.opening or self._is_bare_start(piece):
                self._count_as_thought(calls)
            else:
                self._count_as_calls(calls)
            if not in_thought:
                self._skip_markup(self._read - len(piece))
            self._take(piece)

    def _count_as_thought(self, calls: _CallsInThought) -> None:
        self._in_thought = None
        self.whole_calls = 0
        self._add_reasoning("".join(calls.text))

    def _count_as_calls(self, calls: _CallsInThought) -> None:
        self._in_thought = None
        self._parts += calls.parts

    def _finish(self) -> None:
        rest = self._unfinished
        self._unfinished = ""
        self._read += len(rest)
        if self._call and self._format.closing.startswith(rest):
            self._end_call(self._call, rest, self._read)
        elif rest:
            self._take(rest)
        if self._call:
            self._end_call(self._call, "", self._read)
        if self._in_thought:
            self._count_as_calls(self._in_thought)
        elif self.thinking is Thinking.OPEN:
            self._add_reasoning("", hold_blanks=False)
        else:
            self._add_content("", hold_blanks=False)
        self.settled = self._read

    def _skip_markup(self, end: int) -> None:
        self._blanks = []
        self._after_tag = True
        self.settled = end

    def _words(self, piece: str, hold_blanks: bool) -> str:
        """What can be shown now of the piece, and of the white space that was held before it."""
        if self._after_tag:
            text = piece.lstrip()
            self.settled += len(piece) - len(text)
            self._after_tag = not text
            piece = text
        words = piece.rstrip() if hold_blanks else piece
        if hold_blanks and not words:
            self._blanks.append(piece)
            return ""
        shown = "".join(self._blanks) + words
        self._blanks = [piece[len(words) :]]
        return shown

    def _add_reasoning(self, piece: str, hold_blanks: bool = True) -> None:
        words = self._words(piece, hold_blanks)
        self._parts.append(Reasoning(words))
        self.settled += len(words)

    def _add_content(self, piece: str, hold_blanks: bool) -> None:
        words = self._words(piece, hold_blanks)
        self._parts.append(Content(words, self.settled))
        self.settled += len(words)
        self._has_content |= bool(words)

    def _add_call_parts(self, parts: list[CallPart]) -> None:
        if self._tools.parallel or not self.whole_calls:
            (self._in_thought.parts if self._in_thought else self._parts).extend(parts)


@functools.cache
def _tag_patterns(call_format: CallFormat) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any tag, and for the start of one at the end of a text."""
    ends = [call_format.closing] if call_format.closing else ["}", call_format.separator.strip()]
    tags = [THINK, END_THINK, call_format.opening, *ends]
    if call_format.bare_start:
        tags.append(call_format.bare_start)
    return re.compile(f"({'|'.join(map(re.escape, tags))})"), re.compile(beginnings(*tags) + r"\Z")


def _with_arguments_joined(parts: list[Part]) -> list[Part]:
    runs: list[list[Part]] = []
    for part in parts:
        if runs and isinstance(part, MoreArguments):
            runs[-1].append(part)
        else:
            runs.append([part])
    return list(map(_joined, runs))


def _joined(run: list[Part]) -> Part:
    first = run[0]
    more = "".join(part.text for part in run if isinstance(part, MoreArguments))
    if isinstance(first, ToolCall):
        return ToolCall(first.name, first.arguments + more)
    return MoreArguments(more) if isinstance(first, MoreArguments) else first
