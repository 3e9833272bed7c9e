"""What follows from a proposal's shape alone."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import tree_intervals


class TreeShape(NamedTuple):
    """For each node. Numbered depth first, a node is `enter`, and its descendants lie before `leave`."""

    depths: Sequence[int]
    enter: Sequence[int]
    leave: Sequence[int]


def tree_shape(parents: Sequence[int]) -> TreeShape:
    return _chain(len(parents)) if isinstance(parents, range) else _tree(tuple(parents))


@functools.lru_cache(128)
def _chain(nodes: int) -> TreeShape:
    return TreeShape(range(nodes), range(nodes), (nodes,) * nodes)


@functools.lru_cache(1024)
def _tree(parents: tuple[int, ...]) -> TreeShape:
    depths: list[int] = []
    for parent in parents:
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return TreeShape(depths, *tree_intervals(parents))
