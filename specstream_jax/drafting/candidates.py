"""Possible continuations as a tree with chances, from which a proposal of any width is cut."""

import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from specstream_jax.core.proposal import Proposal


@dataclass(eq=False)
class Candidate:
    path: tuple[int, ...]  # from the root
    parent: "Candidate | None" = None
    chance: float = 1.0  # that it is accepted if its parent is
    children: dict[int, "Candidate"] = field(default_factory=dict)
    seeded: bool = False  # by `add_chain`, before any second opinion

    def add_chain(self, links: Iterable[tuple[int, float]]) -> None:
        node = self
        for token, chance in links:
            node = node._child(token)
            node.chance = chance
            node.seeded = True

    def add_children(self, chances: Mapping[int, float]) -> None:
        """Mixes a second opinion into any that there is. The surer the first one was, the more weight it keeps."""
        for child in self.children.values():
            child.chance **= 2
        rest = 1 - sum(child.chance for child in self.children.values())
        for token, chance in chances.items():
            self._child(token).chance += rest * chance

    def best(self, count: int, branching: bool) -> dict["Candidate", float]:
        """The likeliest nodes in order, with their chances of being accepted. Without `branching`, they are a chain."""
        order = itertools.count(1)
        found: dict[Candidate, float] = {}
        queue = [(-1.0, 0, self)]
        while queue and len(found) < count:
            chance, _, node = heapq.heappop(queue)
            found[node] = -chance
            children = sorted(node.children.values(), key=lambda child: -child.chance)
            for child in children if branching else children[:1]:
                heapq.heappush(queue, (chance * child.chance, next(order), child))
        return found

    def _child(self, token: int) -> "Candidate":
        if token not in self.children:
            self.children[token] = Candidate((*self.path, token), self, 0.0)
        return self.children[token]


def as_proposal(stem: Sequence[int], nodes: Iterable[Candidate]) -> Proposal:
    """The chain `stem`, whose last token is the root of `nodes`, and then the rest of those. Parents come first."""
    tokens = list(stem)
    parents = list(range(-1, len(stem) - 1))
    index: dict[Candidate, int] = {}
    for node in nodes:
        if node.parent:
            tokens.append(node.path[-1])
            parents.append(index[node.parent])
        index[node] = len(tokens) - 1
    return Proposal(tokens, parents)
