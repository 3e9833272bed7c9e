"""How KV is cut into records, and what they are called.

A whole chunk is one record, in the form that it has in pinned memory. Its key covers all its tokens, so it is of no
use to a prompt that leaves it midway. Where prompts are likely to part, each page is therefore a record too.
"""

from typing import NamedTuple

from offload.history import PrefixKeys
from offload.layout import KVLayout

_QUESTION_PAGES = 8  # the end of a prompt that is likely to differ in the next one


class Span(NamedTuple):
    """Of a history, the part that one record holds."""

    kind: str  # "chunk", "page" or "state"
    pages: range  # by their numbers in the history. A state has none, and lies at `pages.stop`
    key: bytes
    parent: bytes | None  # of the record before it


class Spans:
    """Of one text. A key is that of the record's last page, and then a letter for its kind."""

    def __init__(self, layout: KVLayout, keys: PrefixKeys) -> None:
        self._chunk_pages = layout.chunk_pages
        self._chunk_tag = b"z" if layout.packs else b"c"
        self._keys = keys.shared()

    def chunk(self, index: int) -> Span:
        pages = range(index * self._chunk_pages, (index + 1) * self._chunk_pages)
        return Span("chunk", pages, self._keys[pages[-1]] + self._chunk_tag, self._ending_at(pages.start))

    def page(self, number: int) -> Span:
        return Span("page", range(number, number + 1), self._keys[number] + b"p", self._ending_at(number))

    def state(self, pages: int) -> Span:
        return Span("state", range(pages, pages), self._keys[pages - 1] + b"s", self._ending_at(pages))

    def loose(self, end: int, margin: int = 0) -> range:
        """The pages before `end` that a prompt needs singly, if it parts from this text up to `margin` earlier."""
        return range(max(0, end - margin) // self._chunk_pages * self._chunk_pages, end)

    def near_question(self, prompt_pages: int) -> range:
        return self.loose(prompt_pages, min(_QUESTION_PAGES, self._chunk_pages))

    def _ending_at(self, pages: int) -> bytes | None:
        if not pages:
            return None
        return self._keys[pages - 1] + (b"p" if pages % self._chunk_pages else self._chunk_tag)
