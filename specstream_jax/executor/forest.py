"""The trees of a pass as columns, so that the host's work for a round is a few array operations."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pallas_kernels import tree_intervals
from specstream_jax.core.proposal import Proposal

Column = Int[np.ndarray, "nodes"]


class Forest(NamedTuple):
    """Trees end to end. Numbered depth first in its tree, a node is `enter`, and its descendants precede `leave`."""

    sizes: Int[np.ndarray, "trees"]
    firsts: Int[np.ndarray, "trees"]  # where each starts in the columns
    owners: Column  # the tree
    nodes: Column  # the index in it, as in `parents`
    tokens: Column
    parents: Column
    depths: Column
    enter: Column
    leave: Column
    branches: bool = False

    @classmethod
    def of_chains(cls, chains: Sequence[Sequence[int]]) -> "Forest":
        sizes = np.fromiter(map(len, chains), np.int64, len(chains))
        firsts = sizes.cumsum() - sizes
        owners = np.arange(len(sizes)).repeat(sizes)
        nodes = np.arange(len(owners)) - firsts[owners]
        tokens = np.fromiter(itertools.chain.from_iterable(chains), np.int64, len(nodes))
        return cls(sizes, firsts, owners, nodes, tokens, nodes - 1, nodes, nodes, sizes[owners])

    @classmethod
    def of(cls, trees: Sequence[Proposal]) -> "Forest":
        forest = cls.of_chains([tree.tokens for tree in trees])
        branching = [index for index, tree in enumerate(trees) if not isinstance(tree.parents, range)]
        if not branching:
            return forest
        shapes = np.stack([forest.parents, forest.depths, forest.enter, forest.leave])
        for index in branching:
            first = forest.firsts[index]
            shapes[:, first : first + forest.sizes[index]] = _shape(tuple(trees[index].parents))
        parents, depths, enter, leave = shapes
        return forest._replace(parents=parents, depths=depths, enter=enter, leave=leave, branches=True)


@functools.lru_cache(1024)
def _shape(parents: tuple[int, ...]) -> Int[np.ndarray, "4 nodes"]:
    depths: list[int] = []
    for parent in parents:
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return np.array([parents, depths, *tree_intervals(parents)])
