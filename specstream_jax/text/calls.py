"""A tool call as a model writes it between its tags."""

import json
import re
from typing import Any, NamedTuple

ARGUMENT_KEYS = ("arguments", "parameters")  # Qwen's name, and Llama's
_LABELS = {"name", "id", "type"}
_QUOTE_OR_ESCAPE = re.compile(r'["\\]')


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallBody:
    """Gathers a call's text, and knows whether it is inside a JSON string, where a tag ends nothing."""

    def __init__(self) -> None:
        self.in_string = False
        self._pieces: list[str] = []
        self._length = 0
        self._escaped = -1  # the place of the character after the last backslash

    def add(self, text: str) -> None:
        for match in _QUOTE_OR_ESCAPE.finditer(text):
            place = self._length + match.start()
            if place == self._escaped:
                continue
            if match[0] == '"':
                self.in_string = not self.in_string
            elif self.in_string:
                self._escaped = place + 1
        self._pieces.append(text)
        self._length += len(text)

    def text(self) -> str:
        return "".join(self._pieces)


def read_call(body: str) -> ToolCall | None:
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


def _loads(text: str) -> Any:
    return json.loads(text, strict=False)  # models leave line breaks in strings unescaped
