"""Reads and writes JSON in short steps.

The json module keeps the GIL for a whole call, and the cycle collector may run many times within one. So a large
document would stop the event loop and the engine, even from another thread.
"""

import gc
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]

MAX_VALUES = 1 << 22  # four prompts of a million token ids
MAX_STRUCTURE = 1 << 20  # arrays, objects and keys; a logit_bias may name a whole vocabulary
MAX_DIGITS = 400  # the largest float has 309, and an integer takes quadratic time

_SCAN_CHARACTERS = 1 << 16
_SLICE_ITEMS = 256
_FEW_ITEMS = 16


class Encoded(NamedTuple):
    """An array whose items are JSON already."""

    items: list[bytes]


def spare_the_collector() -> None:
    """Once a process has loaded what it keeps for good. The collections that a large document causes then skip that."""
    gc.collect()
    gc.freeze()


def encode(value: Any) -> bytes:
    """In ASCII, since a message may quote a lone surrogate that a client sent."""
    return json.dumps(value, separators=(",", ":")).encode()


def encode_in_pieces(value: Any) -> Iterator[bytes]:
    """The same text as `encode` gives. A long array is written a slice at a time."""
    if isinstance(value, Encoded):
        yield b"["
        for index, item in enumerate(value.items):
            yield b"," + item if index else item
        yield b"]"
    elif isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"") + encode(key) + b":"
            yield from encode_in_pieces(item)
        yield b"}"
    elif isinstance(value, list) and 0 < len(value) <= _FEW_ITEMS and isinstance(value[0], dict):
        # Each object may hold a long array.
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from encode_in_pieces(item)
        yield b"]"
    elif isinstance(value, list):
        yield b"["
        for start in range(0, len(value), _SLICE_ITEMS):
            yield (b"," if start else b"") + encode(value[start : start + _SLICE_ITEMS])[1:-1]
        yield b"]"
    else:
        yield encode(value)


def parse_body(data: bytes) -> Json:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_counts(text)
        # Each call of a Python function is a chance for other threads to run.
        body = json.loads(text, parse_int=_integer, parse_float=lambda digits: float(digits))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ValueError("The body must be a JSON object.")
    return body


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"The body holds a number of more than {MAX_DIGITS} digits. Shorten it.")
    return int(digits)


def _check_counts(text: str) -> None:
    if len(text) <= MAX_STRUCTURE:
        return
    values = 1
    structure = 0
    for part in _outside_strings(text):
        values += part.count(",")
        structure += sum(map(part.count, "[{:"))
        if values > MAX_VALUES:
            raise ValueError(f"The body holds more than {MAX_VALUES:,} values. Split it into several requests.")
        if structure > MAX_STRUCTURE:
            raise ValueError(
                f"The body holds more than {MAX_STRUCTURE:,} arrays, objects and keys. Split it into several requests."
            )


def _outside_strings(text: str) -> Iterator[str]:
    """A prompt's own commas and brackets do not count."""
    inside = False
    escape = ""  # a backslash at the end of the last part
    for start in range(0, len(text), _SCAN_CHARACTERS):
        part = escape + text[start : start + _SCAN_CHARACTERS]
        part = part.replace("\\\\", "")
        escape = "\\" if part.endswith("\\") else ""
        between_quotes = part.replace('\\"', "").split('"')
        yield "".join(between_quotes[inside::2])
        inside ^= len(between_quotes) % 2 == 0
