"""What a format of tool calls provides."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Functions = Mapping[str, Mapping[str, Any]]  # each name's JSON schema of arguments


class ToolCall(NamedTuple):
    """Begins a call. With the `MoreArguments` that follow it, `arguments` is a JSON object."""

    name: str
    arguments: str


class MoreArguments(NamedTuple):
    text: str


CallPart = ToolCall | MoreArguments


class MalformedCallError(ValueError):
    """The text is no call."""


class CallReader(Protocol):
    """Reads one call, from after its opening, in linear time. Both methods may raise `MalformedCallError`."""

    @property
    def in_value(self) -> bool:
        """Whether a tag would now be an argument's text."""

    @property
    def whole(self) -> bool:
        """Whether only the closing tag is left."""

    def read(self, text: str) -> Iterator[CallPart]:
        """Keeps back the last brace, so that the arguments of a call that breaks are never valid JSON."""

    def close(self) -> Iterator[CallPart]:
        """The rest."""


class ArgumentRules(Protocol):
    """Gives the Lark for the arguments of one function."""

    def as_json(self, after: str) -> str:
        """One object. `after` is the call's text up to it."""

    def as_parameters(self, heading: str, before_key: str, after_key: str, end: str) -> str:
        """Keys and values in turn, with strings bare. `heading` is the text that names the function."""


@dataclass(frozen=True)
class CallFormat:
    sign: re.Pattern[str]  # found in what a template of this format writes
    opening: str
    closing: str  # empty if there are no tags, and then only an answer's start can be a call
    separator: str
    reader: Callable[[Functions, Collection[str]], CallReader]  # from the functions, and the names of the strict ones
    grammar: Callable[[str, ArgumentRules], str]  # the Lark for a call of this function, from after the opening
    may_end_thought: bool = False  # whether its models call before they close a thought
    bare_start: str = ""  # how a call starts if its model leaves out the opening


def literal(text: str) -> str:
    """In Lark, as in JSON."""
    return json.dumps(text, ensure_ascii=False)


def beginnings(*tags: str) -> str:
    """A regex for the start of any of the tags, short of the whole."""
    starts = sorted({tag[:size] for tag in tags for size in range(1, len(tag))})
    return f"(?:{'|'.join(map(re.escape, starts))})"
