"""<function=NAME> and <parameter=KEY> in <tool_call> tags, as Qwen3-Coder, Qwen3.5 and their successors write them.

It only looks like XML: nothing is escaped.
"""

import re
from collections.abc import Collection, Iterator

from specstream_jax.text.calls.bare_values import BARE_NAME
from specstream_jax.text.calls.hermes import CALL, END_CALL
from specstream_jax.text.calls.interface import (
    ArgumentRules,
    CallFormat,
    CallPart,
    Functions,
    MalformedCallError,
    MoreArguments,
    ToolCall,
    beginnings,
    literal,
)
from specstream_jax.text.calls.xml_parameters import LINE_WITH_TAG, PARAMETER, XmlParameters

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_END_PARAMETER = "</parameter>"

_TAG = re.compile(rf"\s*(?:({_FUNCTION}|{PARAMETER})({BARE_NAME})>|{_END_FUNCTION})")
_UNFINISHED_TAG = re.compile(
    f"{beginnings(_FUNCTION, PARAMETER, _END_FUNCTION)}?|({_FUNCTION}|{PARAMETER})({BARE_NAME})?"
)
# A value may hold its end tag, so that counts only before another tag.
_END = rf"{_END_PARAMETER}\s{{0,32}}"
_VALUE_END = re.compile(rf"\n?{_END}(?={PARAMETER}|{_END_FUNCTION})")
# It ends a value that lacks its end tag only if the reply ends too. If more follows, it is the value's text.
_CALL_END = f"\n{_END_FUNCTION}\n{END_CALL}"
_UNFINISHED_END = re.compile(
    rf"({beginnings(LINE_WITH_TAG, _CALL_END)}|{_CALL_END}\s{{0,32}}"
    rf"|\n?({beginnings(_END_PARAMETER)}|{_END}{beginnings(PARAMETER, _END_FUNCTION)}?)?)\Z"
)
_LONGEST_END = 64


class _Reader:
    def __init__(self, functions: Functions, strict: Collection[str]) -> None:
        self._functions = functions
        self._strict = strict
        self._may_lack_ends = False
        self._parameters: XmlParameters | None = None  # once the function is named
        self._value_is_open = False
        self._on_own_line: bool | None = None  # of the value, once it has begun
        self._held = ""
        self._ended = False

    @property
    def in_value(self) -> bool:
        return self._value_is_open and not (_END_PARAMETER in self._held and "\n" in self._held)

    @property
    def whole(self) -> bool:
        return self._ended or (self._may_lack_ends and self._held.startswith(_CALL_END))

    def read(self, text: str) -> Iterator[CallPart]:
        text = self._held + text
        self._held = ""
        place = 0
        while place < len(text):
            if self._parameters and self._value_is_open:
                piece, place = self._read_value(self._parameters, text, place)
                yield MoreArguments(piece)
            elif tag := _TAG.match(text, place):
                place = tag.end()
                yield from self._read_tag(*tag.groups())
            else:
                self._held = text[place:].lstrip()
                if not _UNFINISHED_TAG.fullmatch(self._held) or (self._ended and self._held):
                    raise MalformedCallError
                return

    def close(self) -> Iterator[CallPart]:
        if not (self._parameters and self.whole):
            raise MalformedCallError
        if self._value_is_open:
            yield MoreArguments(self._parameters.end())
        yield MoreArguments(self._parameters.rest() + "}")

    def _read_tag(self, kind: str | None, name: str) -> Iterator[CallPart]:
        if self._ended or (kind == _FUNCTION) != (self._parameters is None):
            raise MalformedCallError
        if self._parameters is None:
            self._may_lack_ends = name not in self._strict  # a strict call is read just as its grammar saw it
            self._parameters = XmlParameters(self._functions.get(name, {}), self._may_lack_ends)
            yield ToolCall(name, "{")
        elif kind == PARAMETER:
            self._value_is_open = True
            self._on_own_line = None
            yield MoreArguments(self._parameters.begin(name))
        else:
            self._ended = True

    def _read_value(self, parameters: XmlParameters, text: str, place: int) -> tuple[str, int]:
        """The next piece of JSON, and how far the text has been read."""
        if self._on_own_line is None:
            self._on_own_line = text[place] == "\n"
            return "", place + self._on_own_line
        for end in _VALUE_END.finditer(text, place):
            if "\n" in end[0] or not self._on_own_line:
                self._value_is_open = False
                return parameters.add(text[place : end.start()]) + parameters.end(), end.end()
        unfinished = _UNFINISHED_END.search(text, max(place, len(text) - _LONGEST_END))
        assert unfinished  # it may be empty
        self._held = unfinished[0]
        return parameters.add(text[place : unfinished.start()]), len(text)


def _grammar(name: str, arguments: ArgumentRules) -> str:
    if not re.fullmatch(BARE_NAME, name):
        raise ValueError(f"tools has a function named {name[:80]!r}, which this model cannot write. Rename it.")
    heading = f"{_FUNCTION}{name}>"
    parameters = arguments.as_parameters(heading, PARAMETER, ">\n", f"\n{_END_PARAMETER}\n")
    return " ".join([literal(f"\n{heading}\n"), parameters, literal(f"{_END_FUNCTION}\n{END_CALL}")])


QWEN_XML = CallFormat(
    sign=re.compile(rf"{CALL}\s*{_FUNCTION}"),
    opening=CALL,
    closing=END_CALL,
    separator="\n",
    reader=_Reader,
    grammar=_grammar,
    may_end_thought=True,
    bare_start=_FUNCTION,
)
