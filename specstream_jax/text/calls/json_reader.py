"""Reads a call that is one JSON object, with the function's name and its arguments."""

import json
import re
from collections.abc import Iterator
from typing import Any

from specstream_jax.text.calls.interface import CallPart, MalformedCallError, MoreArguments, ToolCall

ARGUMENT_KEYS = ("arguments", "parameters")  # Qwen's name, and Llama's
_LABELS = {"name", "id", "type"}
_PIECE = re.compile(r'["\\{}]|[^"\\{}]+')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class JsonReader:
    """Arguments that follow the name are passed on as they come. Any other layout waits for the call's end."""

    def __init__(self, opening: str = "") -> None:
        """`opening` is the brace, if that has been read."""
        self.in_value = False
        self.whole = False
        self._pieces = [opening]
        self._depth = len(opening)
        self._escaped = False
        self._may_stream = True
        self._name: str | None = None  # once it is passed on
        self._streaming = False
        self._streamed: list[str] = []

    def read(self, text: str) -> Iterator[CallPart]:
        for piece in _PIECE.findall(text):
            if self._may_stream and self._depth == 2 and piece == '"':
                yield from self._begin()
            self._follow(piece)
            self._pieces.append(piece)
            self._streaming &= self._depth > 1
            if self._streaming:
                # Models leave line breaks in strings unescaped.
                self._streamed.append(piece.translate(_ESCAPES) if self.in_value else piece)
                yield MoreArguments(self._streamed[-1])

    def close(self) -> Iterator[CallPart]:
        call = _read_call("".join(self._pieces))
        if call is None:
            raise MalformedCallError
        if self._name is None:
            yield call
        elif call == ToolCall(self._name, _normalised("{" + "".join(self._streamed) + "}")):
            yield MoreArguments("}")
        else:  # a later key has replaced what was passed on
            raise MalformedCallError

    def _follow(self, piece: str) -> None:
        if self.in_value:
            self.in_value = self._escaped or piece != '"'
            self._escaped = piece == "\\" and not self._escaped
        elif not self._depth and not piece.isspace() and (self.whole or piece != "{"):
            raise MalformedCallError
        elif piece == '"':
            self.in_value = True
        elif piece == "{":
            self._depth += 1
        elif piece == "}":
            self._depth -= 1
            self.whole = not self._depth

    def _begin(self) -> Iterator[CallPart]:
        """At the first key of an inner object."""
        self._may_stream = False
        try:
            start = _loads("".join(self._pieces) + "}}")
        except (ValueError, RecursionError):
            return
        name = start.get("name")
        key, value = start.popitem()
        if name and isinstance(name, str) and key in ARGUMENT_KEYS and value == {}:
            self._name = name
            self._streaming = True
            yield ToolCall(name, "{")


def _read_call(body: str) -> ToolCall | None:
    """None if it is malformed, or if a call would lose some of what the model wrote."""
    try:
        match _loads(body):
            case {"name": str(name)} as call if name and isinstance(arguments := _arguments(call), dict):
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        pass
    return None


def _arguments(call: dict[str, Any]) -> Any:
    given = [call[key] for key in ARGUMENT_KEYS if call.get(key) not in (None, "", {})]
    if not given:
        return {} if call.keys() <= {*_LABELS, *ARGUMENT_KEYS} else None
    if given[0] != given[-1]:
        return None
    # Some models write JSON text, as OpenAI's API does.
    return _loads(given[0]) if isinstance(given[0], str) else given[0]


def _normalised(arguments: str) -> str:
    return json.dumps(json.loads(arguments), ensure_ascii=False)


def _loads(text: str) -> Any:
    return json.loads(text, strict=False)
