"""A proposal is a tree, and one rule accepts from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from specstream_jax.core.request import Request

NO_TOKEN = -1  # sampled where the logits hold NaN, or allow nothing


def deferred(index: Any) -> Any:
    """Stands for a token that is still on the device, at this index of those that were sampled."""
    return -2 - index


class Node(NamedTuple):
    """A place in a request's future."""

    request: Request
    path: Sequence[int] = ()  # draft tokens from the request's last one to this node; NO_TOKEN where not known

    @property
    def token(self) -> int:
        return (self.path or self.request.tokens)[-1]


class Proposal(NamedTuple):
    """Node 0 is the root, the request's last token. Parents precede their children."""

    tokens: Sequence[int]
    parents: Sequence[int]
    chances: Sequence[float] = ()  # of each node if its parent is accepted, where the target is to prune
    sampled: Any = None  # the device's array in which its deferred tokens lie. A round's proposals share one

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Proposal":
        return cls(tokens, range(-1, len(tokens) - 1))

    def after(self, stem: Sequence[int]) -> "Proposal":
        """This tree, with its root at the end of a chain."""
        if not stem:
            return self
        if len(self.tokens) == 1:
            return Proposal.chain([*stem, *self.tokens])
        stem_parents = range(-1, len(stem) - 1)
        own_parents = (parent + len(stem) for parent in self.parents)
        return Proposal([*stem, *self.tokens], [*stem_parents, *own_parents])

    def resolved(self, sampled: Sequence[int]) -> "Proposal":
        """With its deferred tokens taken from the values of that array."""
        tokens = [token if token >= NO_TOKEN else sampled[deferred(token)] for token in self.tokens]
        return Proposal(tokens, self.parents, self.chances)

    def pruned(self, nodes: Sequence[int]) -> "Proposal":
        """The tree of these nodes, which are in order and include their ancestors."""
        new_index = {node: index for index, node in enumerate(nodes)}
        new_index[-1] = -1
        tokens = [self.tokens[node] for node in nodes]
        parents = [new_index[self.parents[node]] for node in nodes]
        return Proposal(tokens, parents)

    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the tokens that lead to it from the root."""
        paths: list[tuple[int, ...]] = [()]
        for node in range(1, len(self.tokens)):
            paths.append((*paths[self.parents[node]], self.tokens[node]))
        return paths


def accept(proposal: Proposal, sampled: Sequence[int]) -> list[int]:
    """The nodes from the root down, for as long as a child equals the token that the target sampled at its parent.

    The tokens sampled along them are what plain decoding would have given, whoever made the proposal.
    """
    path = [0]
    for node in range(1, len(proposal.tokens)):
        if proposal.parents[node] == path[-1] and proposal.tokens[node] == sampled[path[-1]] != NO_TOKEN:
            path.append(node)
    return path


def follow(tree: Proposal, tokens: Sequence[int]) -> list[int]:
    """The nodes from the root down, for as long as the tree holds these tokens."""
    path = [0]
    for node in range(1, len(tree.tokens)):
        if len(path) > len(tokens):
            break
        if tree.parents[node] == path[-1] and tree.tokens[node] == tokens[len(path) - 1]:
            path.append(node)
    return path
