"""Llama 3's calls: the answer itself is JSON, with no tags. A <|python_tag|> before it is special, and so not shown."""

import re
from collections.abc import Iterator

from specstream_jax.text.calls.interface import (
    ArgumentRules,
    CallFormat,
    CallPart,
    Functions,
    MalformedCallError,
    literal,
)
from specstream_jax.text.calls.json_reader import JsonReader

_LABELS = ("", '"type":"function",')


class _Reader(JsonReader):
    """Only a tool's name tells a call from an answer in JSON, which must not be held back for long."""

    def __init__(self, functions: Functions) -> None:
        super().__init__("{")
        self._starts = [_without_blanks(f'{label}"name":{literal(name)}') for name in functions for label in _LABELS]
        self._named = False

    def read(self, text: str) -> Iterator[CallPart]:
        if not self._named:
            new = _without_blanks(text)
            self._named = any(map(new.startswith, self._starts))
            self._starts = [start.removeprefix(new) for start in self._starts if start.startswith(new)]
            if not (self._named or self._starts):
                raise MalformedCallError
        return super().read(text)


def _without_blanks(text: str) -> str:
    return "".join(text.split())


def _grammar(name: str, arguments: ArgumentRules) -> str:
    # Cut as JSON is. llguidance's lexer never goes back, so a longer literal would shut out a response_format.
    start = ['"name"', ": ", literal(name), ", ", '"parameters"', ": "]
    return " ".join([*map(literal, start), arguments.as_json(after="{" + "".join(start)), literal("}")])


LLAMA3 = CallFormat(
    sign=re.compile(r'assistant<\|end_header_id\|>\s*(<\|python_tag\|>)?\{\s*"(name|type)"'),
    opening="{",
    closing="",
    separator="; ",
    reader=lambda functions, _strict: _Reader(functions),
    grammar=_grammar,
)
