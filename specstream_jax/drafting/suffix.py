"""Drafts by copying: what followed the longest earlier occurrence of the text's end is likely to follow again."""

from collections.abc import Sequence

import numpy as np

from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.candidates import Candidate
from specstream_jax.drafting.drafter import Proposer

LONGEST_MATCH = 16  # longer ones are taken to be as reliable as this
LONGEST_SEARCH = 64  # a match grows longer only by going on
LEAST_CHANCE = 0.1  # of a node that is worth its row
_PRIOR_RELIABILITY = [max(length - 0.5, 0) / (length + 2) for length in range(LONGEST_MATCH + 1)]
_CHARACTERS = 0x110000


Match = tuple[int, int]  # its length, and where the token that followed it lies


class Text:
    """A request's tokens as a string, a character for each, so that `str.find` searches them and nothing is indexed.

    A match that goes on needs no search, and any other one pass over the string.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        codes = np.array(tokens, "<u4") % _CHARACTERS
        self._string = codes.tobytes().decode("utf-32-le", "surrogatepass")
        self.length = len(tokens)
        self.match = _search(self._string, self._string, len(tokens) - 1, min(len(tokens), LONGEST_SEARCH))

    def append(self, token: int) -> None:
        self._string += chr(token % _CHARACTERS)
        self.match = _extended(self.match, self._string, self._string, self.length)
        self.length += 1

    def match_after(self, ahead: Sequence[int]) -> Match:
        """The first occurrence in the text of the longest end of the text and `ahead`."""
        match = self.match
        whole = self._string[-LONGEST_SEARCH:]
        for token in ahead:
            whole += chr(token % _CHARACTERS)
            match = _extended(match, self._string, whole, self.length)
        return match


def _extended(match: Match, text: str, whole: str, limit: int) -> Match:
    """The match after the last token of `whole`, from the one before it."""
    length, end = match
    if length and end < limit and text[end] == whole[-1]:
        return length + 1, end + 1
    return _search(text, whole, limit, length + 1 if length < LONGEST_SEARCH else LONGEST_SEARCH)


def _search(text: str, whole: str, limit: int, longest: int) -> Match:
    """The longest end of `whole` in `text[:limit]`. A longer one ends no sooner, so one pass finds it."""
    length = 0
    end = 0
    start = 0
    while length < longest:
        start = text.find(whole[-length - 1 :], start and start - 1, limit)
        if start < 0:
            break
        length += 1
        end = start + length
    return length, end


class SuffixDrafter(Proposer):
    """Needs no model and no KV. It learns from the output how far a match of each length can be trusted."""

    name = "suffix"

    def __init__(self) -> None:
        self._texts: dict[Request, Text] = {}
        self.forget()

    def close(self, request: Request) -> None:
        self._texts.pop(request, None)

    def propose_from(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        proposals = []
        for start, width in zip(starts, widths, strict=True):
            tokens, _ = self._copy(start, width - 1, LEAST_CHANCE)
            proposals.append(Proposal([start.token, *tokens], range(-1, len(tokens))))
        return proposals

    def candidates(self, start: Node, width: int) -> Candidate:
        root = Candidate(())
        root.add_chain(zip(*self._copy(start, width - 1, least_chance=0), strict=True))
        return root

    def is_sure(self, start: Node) -> bool:
        """Whether the match is so long that a longer one would be trusted no more."""
        return self._caught_up(start.request).match_after(start.path)[0] >= LONGEST_MATCH

    def forget(self) -> None:
        self._reliability = list(_PRIOR_RELIABILITY)

    def recover(self) -> None:
        self._texts.clear()

    def _copy(self, start: Node, count: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Tokens, and the chance of each if those before it are accepted."""
        if not count:
            return [], []
        text = self._caught_up(start.request)
        length, end = text.match_after(start.path) if start.path else text.match
        chances = []
        reach = 1.0
        for level in range(length, length + count if length else 0):
            chance = self._reliability[level if level < LONGEST_MATCH else LONGEST_MATCH]
            reach *= chance
            if reach < least_chance:
                break
            chances.append(chance)
        copied = start.request.tokens[end : end + len(chances)]
        if len(copied) < len(chances):  # a copy may run into itself, and then repeats
            copied = ([*copied, *start.path] * len(chances))[: len(chances)]
        return copied, chances

    def _caught_up(self, request: Request) -> Text:
        """After many rounds with no drafts, it is quicker to start again than to learn from every token."""
        tokens = request.tokens
        text = self._texts.get(request)
        if text is None or len(tokens) - text.length > LONGEST_SEARCH:
            text = self._texts[request] = Text(tokens)
        for token in tokens[text.length :]:
            length, end = text.match
            level = length if length < LONGEST_MATCH else LONGEST_MATCH
            self._reliability[level] += ((tokens[end] == token) - self._reliability[level]) / 32
            text.append(token)
        return text
