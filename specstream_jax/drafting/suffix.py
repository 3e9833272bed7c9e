"""Drafts by copying: what followed the longest earlier occurrence of the text's end is likely to follow again."""

from collections.abc import Iterator, Sequence

from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.candidates import Candidate, as_proposal
from specstream_jax.drafting.drafter import Proposer

LONGEST_MATCH = 16  # longer ones are taken to be as reliable as this
LEAST_CHANCE = 0.1  # of a node that is worth its row
_PRIOR_RELIABILITY = [max(length - 0.5, 0) / (length + 2) for length in range(LONGEST_MATCH + 1)]


class SuffixAutomaton:
    """Blumer et al., 1985. A state stands for the substrings that end at the same places. Each token costs O(1)."""

    def __init__(self) -> None:
        self.length = self._last = 0
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._longest = [0]
        self._first_end = [0]

    def append(self, token: int) -> None:
        following = self._next
        link = self._link
        longest = self._longest
        self.length += 1
        state = self._last
        new = self._add_state({}, 0, self.length, self.length)
        self._last = new
        while state >= 0 and token not in following[state]:
            following[state][token] = new
            state = link[state]
        if state < 0:
            return
        old = link[new] = following[state][token]
        if longest[old] > longest[state] + 1:
            clone = self._add_state(dict(following[old]), link[old], longest[state] + 1, self._first_end[old])
            link[old] = link[new] = clone
            while state >= 0 and following[state][token] == old:
                following[state][token] = clone
                state = link[state]

    def match(self, ahead: Sequence[int] = ()) -> tuple[int, int]:
        """The length of the longest suffix of the text and `ahead` that also lies earlier in the text, and its end."""
        state = max(self._link[self._last], 0)
        length = self._longest[state]
        for token in ahead:
            while state and token not in self._next[state]:
                state = self._link[state]
                length = self._longest[state]
            if token in self._next[state]:
                state = self._next[state][token]
                length += 1
        return length, self._first_end[state]

    def _add_state(self, following: dict[int, int], link: int, longest: int, first_end: int) -> int:
        self._next.append(following)
        self._link.append(link)
        self._longest.append(longest)
        self._first_end.append(first_end)
        return len(self._link) - 1


class SuffixDrafter(Proposer):
    """Needs no model and no KV. It learns from the output how far a match of each length can be trusted."""

    def __init__(self) -> None:
        self._texts: dict[Request, SuffixAutomaton] = {}
        self.forget()

    def open(self, request: Request) -> None:
        self._texts[request] = SuffixAutomaton()

    def close(self, request: Request) -> None:
        del self._texts[request]

    def propose_from(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        proposals = []
        for start, width in zip(starts, widths, strict=True):
            nodes = self.candidates(start, width).best(width, branching)
            proposals.append(as_proposal([start.token], (node for node in nodes if nodes[node] >= LEAST_CHANCE)))
        return proposals

    def candidates(self, start: Node, width: int) -> Candidate:
        root = Candidate(())
        root.add_chain(self._copy(start, width - 1))
        return root

    def observe(self, batch: Batch, result: RoundResult) -> None:
        for entry in batch.entries:  # a long prompt is taken in chunk by chunk
            self._index(entry.request, entry.history.length)

    def forget(self) -> None:
        self._reliability = list(_PRIOR_RELIABILITY)

    def recover(self) -> None:
        self._texts.clear()

    def _copy(self, start: Node, count: int) -> Iterator[tuple[int, float]]:
        tokens = start.request.tokens
        ahead = list(start.path)
        length, end = self._index(start.request, len(tokens)).match(ahead)
        for step in range(count if length else 0):
            # A copy may run into itself, and then repeats.
            ahead.append(tokens[end + step] if end + step < len(tokens) else ahead[end + step - len(tokens)])
            yield ahead[-1], self._reliability[min(length + step, LONGEST_MATCH)]

    def _index(self, request: Request, count: int) -> SuffixAutomaton:
        text = self._texts[request]
        for token in request.tokens[text.length : count]:
            if text.length >= request.prompt_length:
                length, end = text.match()
                level = min(length, LONGEST_MATCH)
                self._reliability[level] += ((request.tokens[end] == token) - self._reliability[level]) / 32
            text.append(token)
        return text
