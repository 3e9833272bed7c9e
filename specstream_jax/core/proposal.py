"""A proposal is a tree, and one rule accepts from it."""

from collections.abc import Sequence
from typing import NamedTuple


class Proposal(NamedTuple):
    """Node 0 is the root, the request's last token. Parents precede their children."""

    tokens: Sequence[int]
    parents: Sequence[int]
    chances: Sequence[float] = ()  # of each node if its parent is accepted, where the target is to prune

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Proposal":
        return cls(tokens, range(-1, len(tokens) - 1))

    def pruned(self, nodes: Sequence[int]) -> "Proposal":
        """The tree of these nodes, which are in order and include their ancestors."""
        index = {-1: -1} | {node: place for place, node in enumerate(nodes)}
        return Proposal([self.tokens[node] for node in nodes], [index[self.parents[node]] for node in nodes])

    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the tokens that lead to it from the root."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens[1:], self.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return paths


def accept(proposal: Proposal, picks: Sequence[int]) -> list[int]:
    """The nodes from the root down for as long as a child equals the target's pick at its parent.

    The picks along them are what plain decoding would have given, whoever made the proposal.
    """
    path = [0]
    for node in range(1, len(proposal.tokens)):
        if proposal.parents[node] == path[-1] and proposal.tokens[node] == picks[path[-1]]:
            path.append(node)
    return path


def follow(tree: Proposal, tokens: Sequence[int]) -> list[int]:
    """The nodes from the root down, for as long as the tree holds these tokens."""
    path = [0]
    for node in range(1, len(tree.tokens)):
        if len(path) <= len(tokens) and (tree.parents[node], tree.tokens[node]) == (path[-1], tokens[len(path) - 1]):
            path.append(node)
    return path
