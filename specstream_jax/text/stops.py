"""Finds stop strings in a text that comes in pieces."""

import itertools
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    """The least of several is the one that begins first."""

    start: int
    end: int
    text: str


class StopScanner:
    """A character costs the same however long the stop strings are, and however much of them has matched.

    A place is an index into the text that is shown.
    """

    def __init__(self, patterns: Sequence["StopString"]) -> None:
        self._patterns = patterns
        self._matched = [0] * len(self._patterns)
        longest = max((len(pattern.text) for pattern in self._patterns), default=0)
        self._places: deque[int] = deque(maxlen=longest)  # of the characters last read

    @property
    def unfinished(self) -> int | None:
        """The place from which the text may yet become a stop string."""
        longest = max(self._matched, default=0)
        return self._places[-longest] if longest else None

    def read(self, text: str, place: int, counts: bool = True) -> Match | None:
        """The earliest stop string that ends in `text`, which starts at `place`. None, unless that text `counts`."""
        self._matched, match = self._advance(text)
        if match and counts:
            start = self._places[match.start] if match.start < 0 else place + match.start
            return Match(start, place + match.end, match.text)
        self._places.extend(range(place, place + len(text)))
        return None

    def read_hidden(self, spelling: str, place: int, counts: bool = True) -> Match | None:
        """The same for a token that is not shown. It counts only if a stop string covers its beginning."""
        matched, match = self._advance(spelling)
        if match and counts and match.start <= 0:
            return Match(self._places[match.start] if match.start else place, place, match.text)
        if max(matched, default=0) >= len(spelling):
            self._matched = matched
            self._places.extend(itertools.repeat(place, len(spelling)))
        return None

    def _advance(self, text: str) -> tuple[list[int], Match | None]:
        """The match is in indices of `text`."""
        steps = [pattern.advance(size, text) for pattern, size in zip(self._patterns, self._matched, strict=True)]
        matches = [
            Match(start, start + len(pattern.text), pattern.text)
            for pattern, (_, start) in zip(self._patterns, steps, strict=True)
            if start is not None
        ]
        return [size for size, _ in steps], min(matches, default=None)


class StopString:
    """Knuth, Morris and Pratt's search. Its table grows only as far as a text has matched, and scanners share it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fallbacks = array("I", [0])  # for each size of a match, the next to try when a character does not fit
        self._border = 0  # the longest shorter match that the longest one so far ends in

    def advance(self, matched: int, text: str) -> tuple[int, int | None]:
        """How much matches after `text`, and the index in it at which the first whole match starts, maybe negative."""
        pattern = self.text
        fallbacks = self._fallbacks
        start = None
        if not matched and pattern[0] not in text:
            return 0, None
        for end, character in enumerate(text, start=1):
            matched = self._step(matched, character)
            if matched == len(fallbacks):
                self._grow(character)
            if matched == len(pattern):
                start = end - matched if start is None else start
                matched = fallbacks[matched]
        return matched, start

    def _grow(self, character: str) -> None:
        """Skips a match that needs the same next character, so that no one character takes more than a few steps."""
        size = len(self._fallbacks)
        self._border = border = self._step(self._border, character) if size > 1 else 0
        needs_the_same = size < len(self.text) and self.text[border] == self.text[size]
        self._fallbacks.append(self._fallbacks[border] if needs_the_same else border)

    def _step(self, matched: int, character: str) -> int:
        while self.text[matched] != character:
            if not matched:
                return 0
            matched = self._fallbacks[matched]
        return matched + 1
