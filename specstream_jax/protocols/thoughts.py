"""Counts the tokens that a reply spends on thinking."""

from collections.abc import Iterable

from specstream_jax.text import Speller
from specstream_jax.text.reply import ReplyParser, Thinking


class ThoughtCounter:
    """A thought starts a reply, so it has every token up to the end of its closing tag."""

    def __init__(self, speller: Speller, thinking: Thinking) -> None:
        self.tokens = 0
        self._speller = speller
        self._parser = ReplyParser(thinking, find_calls=False)
        self._read = 0

    def push(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            before = self._parser.thinking
            if before is Thinking.OVER:
                return
            self._parser.push(self._speller.spell(token).decode(errors="replace"))  # the tags are ASCII
            self._read += 1
            if Thinking.OPEN in (before, self._parser.thinking):
                self.tokens = self._read
