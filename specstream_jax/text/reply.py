"""Splits an assistant's text into thinking, answer and tool calls, in the markup of Qwen and DeepSeek."""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from specstream_jax.text.calls import CallBody, ToolCall, read_call

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TAGS = (THINK, END_THINK, CALL, END_CALL)

_TAG = re.compile(f"({'|'.join(TAGS)})")
_UNFINISHED_TAGS = {tag[:size] for tag in TAGS for size in range(1, len(tag))}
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


Part = Reasoning | Content | ToolCall


class ReplyParser:
    """Gives the same parts however the text is cut, and reads it once. White space next to a tag is markup too.

    A call is held back until it is whole, since a malformed one must come back as text.
    """

    def __init__(self, thinking: Thinking, find_calls: bool) -> None:
        self.thinking = thinking
        self.settled = 0  # the characters that have gone into parts, or were markup
        self._find_calls = find_calls
        self._after_tag = thinking is Thinking.OPEN
        self._blanks: list[str] = []  # held, since a tag may follow
        self._call: CallBody | None = None
        self._unfinished = ""  # what may yet become a tag
        self._read = 0

    def push(self, text: str, last: bool = False) -> list[Part]:
        text = self._unfinished + text
        _, bracket, rest = text.rpartition("<")
        self._unfinished = bracket + rest if bracket + rest in _UNFINISHED_TAGS else ""
        parts: list[Part] = []
        for piece in filter(None, _TAG.split(text.removesuffix(self._unfinished))):
            self._read += len(piece)
            parts += self._take(piece)
        if last:
            parts += self._finish()
        return [part for part in parts if part[0]]

    def _take(self, piece: str) -> Iterator[Part]:
        """`piece` is a tag, or text without one."""
        if self.thinking is Thinking.POSSIBLE:
            if piece.isspace() and self._read <= _MOST_BLANKS_BEFORE_THOUGHT:
                self._blanks.append(piece)
                return
            self.thinking = Thinking.OPEN if piece == THINK else Thinking.OVER
            self._after_tag = piece == THINK
        if self.thinking is Thinking.OPEN:
            yield from self._think(piece)
        elif self._call:
            yield from self._go_on_calling(self._call, piece)
        elif piece == CALL and self._find_calls:
            self._call = CallBody()
        else:
            yield self._content(self._words(piece, hold_blanks=self._find_calls))

    def _think(self, piece: str) -> Iterator[Part]:
        if piece == END_THINK:
            self.thinking = Thinking.OVER
            self._skip_markup(self._read)
        elif piece == THINK and self._after_tag:
            self._skip_markup(self._read)
        else:
            words = self._words(piece, hold_blanks=True)
            self.settled += len(words)
            yield Reasoning(words)

    def _go_on_calling(self, body: CallBody, piece: str) -> Iterator[Part]:
        if body.in_string or piece not in (CALL, END_CALL):
            body.add(piece)
        elif piece == END_CALL:
            yield self._end_call(body, END_CALL, self._read)
        else:  # the next call begins
            yield self._end_call(body, "", self._read - len(CALL))
            self._call = CallBody()

    def _finish(self) -> Iterator[Part]:
        rest = self._unfinished
        self._unfinished = ""
        self._read += len(rest)
        if self._call:
            if not END_CALL.startswith(rest):
                self._call.add(rest)
                rest = ""
            yield self._end_call(self._call, rest, self._read)
        elif self.thinking is Thinking.OPEN:
            yield Reasoning(self._words(rest, hold_blanks=False))
        else:
            yield self._content(self._words(rest, hold_blanks=False))
        self.settled = self._read

    def _end_call(self, body: CallBody, end_tag: str, end: int) -> Part:
        self._call = None
        text = body.text()
        if call := read_call(text):
            self._skip_markup(end)
            return call
        return self._content(self._words(CALL + text + end_tag, hold_blanks=False))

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

    def _content(self, text: str) -> Content:
        content = Content(text, self.settled)
        self.settled += len(text)
        return content
