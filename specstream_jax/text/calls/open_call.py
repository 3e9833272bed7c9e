"""A call that a model is still writing."""

from collections.abc import Collection

from specstream_jax.text.calls import FORMATS
from specstream_jax.text.calls.interface import CallFormat, CallPart, Functions, MalformedCallError, ToolCall


class OpenCall:
    """Any format with the same opening is read, since a model that is asked for XML may slip into JSON.

    Their first characters differ, so only one reader gives anything.
    """

    def __init__(
        self, call_format: CallFormat, functions: Functions, strict: Collection[str], bare: bool = False
    ) -> None:
        """A `bare` call has no opening, so only an offered function's name tells it from text."""
        self._names = functions.keys() if bare else None
        self._readers = [each.reader(functions, strict) for each in FORMATS if each.opening == call_format.opening]
        self._pieces = [] if bare else [call_format.opening]

    @property
    def broken(self) -> bool:
        return not self._readers

    @property
    def whole(self) -> bool:
        return any(reader.whole for reader in self._readers)

    @property
    def in_value(self) -> bool:
        return any(reader.in_value for reader in self._readers)

    def add(self, text: str) -> list[CallPart]:
        self._pieces.append(text)
        parts: list[CallPart] = []
        for reader in list(self._readers):
            try:
                parts += list(reader.read(text))
            except MalformedCallError:
                self._readers.remove(reader)
        if any(map(self._is_unknown, parts)):
            self._readers = []
            return []
        return parts

    def close(self, end_tag: str) -> list[CallPart]:
        """The last parts, or none if it is no call."""
        self._pieces.append(end_tag)
        try:
            return [part for reader in self._readers if reader.whole for part in reader.close()]
        except MalformedCallError:
            return []

    def text(self) -> str:
        return "".join(self._pieces)

    def _is_unknown(self, part: CallPart) -> bool:
        return self._names is not None and isinstance(part, ToolCall) and part.name not in self._names
