"""The parameters of a call in XML, as the members of a JSON object."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specstream_jax.text.calls.bare_values import BARE_NAME, BareValue, Typing
from specstream_jax.text.calls.interface import literal

PARAMETER = "<parameter="
LINE_WITH_TAG = f"\n{PARAMETER}"
_TAG_IN_VALUE = re.compile(f"{LINE_WITH_TAG}({BARE_NAME})>\n?")


class XmlParameters:
    """Each method gives the next piece of JSON.

    A model may leave out an end tag, and a value may hold what looks like the next parameter. So a tag that starts a
    line of a value counts only if it names a parameter of the function that the call gives nowhere else. That is
    known at the call's end, and all from such a line on waits until then.
    """

    def __init__(self, schema: Mapping[str, Any], may_lack_ends: bool) -> None:
        properties = schema.get("properties")
        self._unused = set(properties) if may_lack_ends and isinstance(properties, Mapping) else set()
        self._typing = Typing(schema)
        self._comma = ""
        self._value: BareValue
        self._waiting: list[tuple[str | None, list[str]]] = []  # keys and texts; None for the value that has begun

    def begin(self, key: str) -> str:
        self._unused.discard(key)
        if self._waiting:
            self._waiting.append((key, []))
            return ""
        return self._open(key)

    def add(self, text: str) -> str:
        """No `LINE_WITH_TAG` may be cut in two."""
        if self._waiting:
            _, pieces = self._waiting[-1]
            pieces.append(text)
            return ""
        before, tag, after = text.partition(LINE_WITH_TAG)
        if tag and self._unused:
            self._waiting.append((None, [tag, after]))
            return self._value.add(before)
        return self._value.add(text)

    def end(self) -> str:
        return "" if self._waiting else self._value.close()

    def rest(self) -> str:
        """What has waited for the call's end."""
        return "".join(piece for key, pieces in self._waiting for piece in self._split(key, "".join(pieces)))

    def _split(self, key: str | None, text: str) -> Iterator[str]:
        if key is not None:
            yield self._open(key)
        place = 0
        for tag in _TAG_IN_VALUE.finditer(text):
            if tag[1] in self._unused:
                self._unused.remove(tag[1])
                yield self._value.add(text[place : tag.start()]) + self._value.close()
                yield self._open(tag[1])
                place = tag.end()
        yield self._value.add(text[place:]) + self._value.close()

    def _open(self, key: str) -> str:
        self._value = BareValue(self._typing.of_parameter(key))
        opening = f"{self._comma}{literal(key)}: "
        self._comma = ", "
        return opening
