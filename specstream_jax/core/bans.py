"""Logits processors that forbid a few tokens, by the tokens before them. A node counts its ancestors."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from specstream_jax.core.logits_processors import LogitsEdit


@dataclass
class Endings:
    """Words as a trie, read backwards from the token before their last. So a step costs no more than what matches."""

    last_tokens: list[int] = field(default_factory=list)  # of the words whose other tokens lead here
    earlier: dict[int, "Endings"] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Iterable[Sequence[int]]) -> "Endings":
        root = cls()
        for *start, last in words:
            node = root
            for token in reversed(start):
                node = node.earlier.setdefault(token, cls())
            node.last_tokens.append(last)
        return root

    def after(self, latest_first: Iterable[int]) -> Iterator[int]:
        """The tokens that would complete a word."""
        node = self
        for token in latest_first:
            if token not in node.earlier:
                return
            node = node.earlier[token]
            yield from node.last_tokens


class Ban:
    """It keeps no state, so the choices of a prompt share it."""

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        raise NotImplementedError

    def ready(self, tokens: Sequence[int], patient: bool) -> bool:
        return True

    def fault(self, tokens: Sequence[int]) -> None:
        return None


class EarlyStops(Ban):
    """No stop token until the text is `length` tokens long, with its prompt."""

    def __init__(self, vocab_size: int, stop_tokens: Collection[int], length: int) -> None:
        # Made once, since a request may name the whole vocabulary, and `edit` holds up the round.
        self._no_stop = _without([token for token in stop_tokens if token < vocab_size], vocab_size)
        self._length = length

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        return self._no_stop if len(tokens) + len(path) < self._length else LogitsEdit()


class BadWords(Ban):
    """No word of several tokens gets its last. One that would begin before `start` does not count."""

    def __init__(self, vocab_size: int, endings: Endings, start: int) -> None:
        self._vocab_size = vocab_size
        self._endings = endings
        self._start = start

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        committed = itertools.islice(reversed(tokens), len(tokens) - self._start)
        return _without(list(self._endings.after(itertools.chain(reversed(path), committed))), self._vocab_size)


def _without(banned: list[int], vocab_size: int) -> LogitsEdit:
    """A mask, since an entry could clash with that of a bias for the same token."""
    if not banned:
        return LogitsEdit()
    allowed = np.ones(vocab_size, bool)
    allowed[banned] = False
    return LogitsEdit(allowed=allowed)
