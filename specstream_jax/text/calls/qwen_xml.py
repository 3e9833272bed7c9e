"""<function=NAME> and <parameter=KEY> in <tool_call> tags, as Qwen3-Coder, Qwen3.5 and their successors write them.

It only looks like XML: nothing is escaped.
"""

import re
from collections.abc import Iterator

from specstream_jax.text.calls.bare_values import BARE_NAME, BareValue, Typing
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

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"

_TAG = re.compile(rf"\s*(?:({_FUNCTION}|{_PARAMETER})({BARE_NAME})>|{_END_FUNCTION})")
_UNFINISHED_TAG = re.compile(
    f"{beginnings(_FUNCTION, _PARAMETER, _END_FUNCTION)}?|({_FUNCTION}|{_PARAMETER})({BARE_NAME})?"
)
# A value may hold its end tag, so that counts only before another tag.
_END = rf"{_END_PARAMETER}\s{{0,32}}"
_VALUE_END = re.compile(rf"\n?{_END}(?={_PARAMETER}|{_END_FUNCTION})")
_UNFINISHED_END = re.compile(rf"\n?({beginnings(_END_PARAMETER)}|{_END}{beginnings(_PARAMETER, _END_FUNCTION)}?)?\Z")
_LONGEST_END = 64


class _Reader:
    def __init__(self, functions: Functions) -> None:
        self.whole = False
        self._functions = functions
        self._typing: Typing | None = None  # once the function is named
        self._comma = ""
        self._value: BareValue | None = None
        self._on_own_line: bool | None = None  # of the value, once it has begun
        self._held = ""

    @property
    def in_value(self) -> bool:
        return self._value is not None and not (_END_PARAMETER in self._held and "\n" in self._held)

    def read(self, text: str) -> Iterator[CallPart]:
        text = self._held + text
        self._held = ""
        place = 0
        while place < len(text):
            if self._value:
                piece, place = self._read_value(self._value, text, place)
                yield MoreArguments(piece)
            elif tag := _TAG.match(text, place):
                place = tag.end()
                yield from self._read_tag(*tag.groups())
            else:
                self._held = text[place:].lstrip()
                if not _UNFINISHED_TAG.fullmatch(self._held) or (self.whole and self._held):
                    raise MalformedCallError
                return

    def close(self) -> Iterator[CallPart]:
        if not self.whole:
            raise MalformedCallError
        yield MoreArguments("}")

    def _read_tag(self, kind: str | None, name: str) -> Iterator[CallPart]:
        if self.whole or (kind == _FUNCTION) != (self._typing is None):
            raise MalformedCallError
        if self._typing is None:
            self._typing = Typing(self._functions.get(name, {}))
            yield ToolCall(name, "{")
        elif kind == _PARAMETER:
            self._value = BareValue(self._typing.of_parameter(name))
            self._on_own_line = None
            yield MoreArguments(f"{self._comma}{literal(name)}: ")
            self._comma = ", "
        else:
            self.whole = True

    def _read_value(self, value: BareValue, text: str, place: int) -> tuple[str, int]:
        """The next piece of JSON, and how far the text has been read."""
        if self._on_own_line is None:
            self._on_own_line = text[place] == "\n"
            return "", place + self._on_own_line
        for end in _VALUE_END.finditer(text, place):
            if "\n" in end[0] or not self._on_own_line:
                self._value = None
                return value.add(text[place : end.start()]) + value.close(), end.end()
        unfinished = _UNFINISHED_END.search(text, max(place, len(text) - _LONGEST_END))
        assert unfinished  # it may be empty
        self._held = unfinished[0]
        return value.add(text[place : unfinished.start()]), len(text)


def _grammar(name: str, arguments: ArgumentRules) -> str:
    if not re.fullmatch(BARE_NAME, name):
        raise ValueError(f"tools has a function named {name[:80]!r}, which this model cannot write. Rename it.")
    heading = f"{_FUNCTION}{name}>"
    parameters = arguments.as_parameters(heading, _PARAMETER, ">\n", f"\n{_END_PARAMETER}\n")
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
