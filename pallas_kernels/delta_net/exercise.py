"""Two passes and a commit that take every path of the kernels, to check a backend on a card."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.delta_net.commit import Commit
from pallas_kernels.delta_net.contract import DeltaKernels, Memory, Sizes
from pallas_kernels.delta_net.recurrence import Recurrence
from pallas_kernels.delta_net.reference import (
    Inputs,
    Past,
    Tree,
    follow,
    past_in,
    random_inputs,
    random_memory,
    segments_of,
)
from pallas_kernels.xla_fold import XlaBackend

_BRANCHES = [-1, 0, *range(20)]  # one of odd nodes, and one of even nodes
_FIRST_PASS = (
    Tree(0, range(-1, 34), fresh=True, writes=True),
    Tree(1, [-1], writes=True),
    Tree(2, _BRANCHES[:3], first_row=1),
    Tree(3, [-1], first_row=23),
)
_SECOND_PASS = (Tree(2, _BRANCHES, first_row=1, computed=3), Tree(3, [-1, 0, 0], first_row=23, computed=1))
_ACCEPTED = ([0, *range(1, 22, 2)], [0, 2])
_ROWS = 26


class Answer(NamedTuple):
    first_outputs: Any
    second_outputs: Any
    state: Any
    window: Any


class Exercise:
    def __init__(self, sizes: Sizes) -> None:
        random = np.random.default_rng(0)
        self._sizes = sizes
        self._memory = random_memory(sizes, len(_FIRST_PASS), _ROWS, random)
        self._convolution = random.normal(size=(sizes.taps, sizes.channels)).astype(np.float32)
        longest = max(len(tree.parents) for tree in _FIRST_PASS + _SECOND_PASS)
        self._inputs = [random_inputs(sizes, longest, random) for _ in _FIRST_PASS]  # by slot

    @functools.cached_property
    def arguments(self) -> tuple[Memory, Any]:
        """For `solve`."""
        backend = XlaBackend()  # all have the same plans
        passes = []
        for trees in (_FIRST_PASS, _SECOND_PASS):
            rows = [[part[tree.computed :] for part in self._inputs_of(tree)] for tree in trees]
            plan = self._recurrence(trees, backend).plan(segments_of(trees))
            passes.append((plan, self._convolution, *map(np.concatenate, zip(*rows, strict=True))))

        segments = segments_of(_SECOND_PASS)
        owners = np.arange(len(_SECOND_PASS)).repeat(segments.sizes)
        candidates = np.concatenate([tree.first_row + np.arange(len(tree.parents)) for tree in _SECOND_PASS])
        accepted = np.zeros(_ROWS, bool)
        for tree, path in zip(_SECOND_PASS, _ACCEPTED, strict=True):
            accepted[tree.first_row + np.array(path)] = True
        plan = self._commit(backend).plan(segments.slots, segments.fresh, owners, candidates)
        return self._memory, (*passes, (plan, accepted))

    def solve(self, backend: DeltaKernels, memory: Memory, arrays: Any) -> Answer:
        first, second, committed = arrays
        first_outputs, memory = self._recurrence(_FIRST_PASS, backend).apply(memory, *first)
        second_outputs, memory = self._recurrence(_SECOND_PASS, backend).apply(memory, *second, runs=False)
        memory = self._commit(backend).apply(memory, *committed)
        return Answer(first_outputs, second_outputs, memory.state, memory.window.view(self._sizes.dtype))

    def expected(self) -> Answer:
        """In float64."""
        held = [self._follow(tree)[1][-1] for tree in _FIRST_PASS]
        for tree, path in zip(_SECOND_PASS, _ACCEPTED, strict=True):
            held[tree.slot] = self._follow(tree)[1][path[-1]]
        outputs = ([self._follow(tree)[0][tree.computed :] for tree in trees] for trees in (_FIRST_PASS, _SECOND_PASS))
        return Answer(*map(np.concatenate, outputs), *map(np.stack, zip(*held, strict=True)))

    def _follow(self, tree: Tree) -> tuple[np.ndarray, list[Past]]:
        past = past_in(self._sizes, self._memory, tree.slot)
        if tree.fresh:
            past = Past(*map(np.zeros_like, past))
        return follow(self._sizes, self._convolution, past, self._inputs_of(tree), tree.parents)

    def _inputs_of(self, tree: Tree) -> Inputs:
        return Inputs(*(part[: len(tree.parents)] for part in self._inputs[tree.slot]))

    def _recurrence(self, trees: Sequence[Tree], backend: DeltaKernels) -> Recurrence:
        tokens = sum(len(tree.parents) - tree.computed for tree in trees)
        return Recurrence(self._sizes, tokens, len(trees), _ROWS, backend)

    def _commit(self, backend: DeltaKernels) -> Commit:
        return Commit(self._sizes, len(_SECOND_PASS), _ROWS, backend)
