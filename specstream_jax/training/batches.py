"""Pairs in arrays of fixed shapes. A pack is a tree of pairs, so that a shared prefix is computed once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pallas_kernels import tree_intervals
from specstream_jax.training.pairs import Pair, Tokens

NO_TARGET = -1
_FEWEST_ROWS = 256
_RUN = 3  # more would leave a step few prompts
_LOOKAHEAD = 32  # pairs among which to find one that fills a pack
_FREQUENT, _RANDOM = 2048, 1024  # tokens in a sampled softmax, beside the batch's own


class Pack(NamedTuple):
    """A site is a row that predicts a token of a completion. In a batch, each array has a leading axis of packs."""

    tokens: Any  # [rows]
    positions: Any  # [rows]
    enter: Any  # [rows], with `leave`: the tree mask
    leave: Any
    sites: Any  # [sites]: their rows
    targets: Any  # [sites, 1 + streams]: the next token, and each stream's


class PackShape(NamedTuple):
    rows: int
    sites: int
    streams: int


class Sample(NamedTuple):
    """The part of the vocabulary that a step's softmax runs over. All of it would be most of the work."""

    ids: Int[Any, "candidates"]
    log_weights: Float[Any, "candidates"]  # of how many tokens each stands for


def fit_shape(pairs: Sequence[Pair], streams: int) -> PackShape:
    """Room for the longest pair, with as many sites as most packs can fill."""
    longest = max(len(prompt) + len(completion) - 1 for prompt, completion in pairs)
    rows = max(_FEWEST_ROWS, 1 << (longest - 1).bit_length())
    trial = itertools.islice(_trees(shuffled(pairs, seed=0), PackShape(rows, rows, streams)), 64)
    sites = max(int(np.median([len(tree.sites) for tree in trial])), *(len(pair.completion) for pair in pairs))
    return PackShape(rows, -(-sites // 16) * 16, streams)


def shuffled(pairs: Sequence[Pair], seed: int) -> Iterator[Pair]:
    """Without end. A few pairs with the same prompt stay together, and so share its rows."""
    for epoch in itertools.count():
        rng, by_prompt = np.random.default_rng([seed, epoch]), dict[Tokens, list[Pair]]()
        for index in rng.permutation(len(pairs)):
            by_prompt.setdefault(pairs[index].prompt, []).append(pairs[index])
        runs = [same[first : first + _RUN] for same in by_prompt.values() for first in range(0, len(same), _RUN)]
        yield from (pair for index in rng.permutation(len(runs)) for pair in runs[index])


def batches(pairs: Iterable[Pair], shape: PackShape, packs: int) -> Iterator[Pack]:
    trees = _trees(pairs, shape)
    while group := list(itertools.islice(trees, packs)):
        group += [_Tree(shape)] * (packs - len(group))
        yield Pack(*map(np.stack, zip(*(tree.arrays() for tree in group), strict=True)))


class VocabularySampler:
    """Every target of the batch and the commonest tokens, and a random few that stand for the rest."""

    def __init__(self, pairs: Sequence[Pair], vocab_size: int, batch_sites: int) -> None:
        counts = np.bincount([token for pair in pairs for token in pair.completion], minlength=vocab_size)
        self._ranks = np.argsort(np.argsort(-counts, kind="stable"))
        self._certain = batch_sites + _FREQUENT

    def sample(self, batch: Pack, rng: np.random.Generator) -> Sample:
        ranks, certain = self._ranks.copy(), self._certain
        if len(ranks) <= certain + _RANDOM:
            return Sample(np.arange(len(ranks), dtype=np.int32), np.zeros(len(ranks), np.float32))
        ranks[batch.targets[batch.targets != NO_TARGET]] = -1
        order = np.argpartition(ranks, certain)
        ids = np.concatenate([order[:certain], rng.choice(order[certain:], _RANDOM, replace=False)])
        weights = np.repeat([1, (len(ranks) - certain) / _RANDOM], [certain, _RANDOM])
        return Sample(ids.astype(np.int32), np.log(weights, dtype=np.float32))


class _Tree:
    def __init__(self, shape: PackShape) -> None:
        self._shape, self.sites = shape, list[tuple[int, Sequence[int]]]()
        self._rows: dict[tuple[int, int], int] = {}  # by parent and token

    def add(self, pair: Pair) -> bool:
        """False if there is no room."""
        tokens, path = (*pair.prompt, *pair.completion[:-1]), [-1]
        while len(path) <= len(tokens) and (key := (path[-1], tokens[len(path) - 1])) in self._rows:
            path.append(self._rows[key])
        rest = tokens[len(path) - 1 :]
        if len(self._rows) + len(rest) > self._shape.rows or len(self.sites) + len(pair.completion) > self._shape.sites:
            return False
        for token in rest:
            path.append(self._rows.setdefault((path[-1], token), len(self._rows)))
        ahead = 1 + self._shape.streams
        self.sites += [(row, pair.completion[i : i + ahead]) for i, row in enumerate(path[len(pair.prompt) :])]
        return True

    def arrays(self) -> Pack:
        rows, sites, streams = self._shape
        parents, tokens = zip(*self._rows, *[(-1, 0)] * (rows - len(self._rows)), strict=True)
        positions: list[int] = []
        for parent in parents:
            positions.append(0 if parent < 0 else positions[parent] + 1)
        places, targets = np.zeros(sites, np.int32), np.full((sites, 1 + streams), NO_TARGET, np.int32)
        for index, (row, following) in enumerate(self.sites):
            places[index], targets[index, : len(following)] = row, following
        return Pack._make([*np.array([tokens, positions, *tree_intervals(parents)], np.int32), places, targets])


def _trees(pairs: Iterable[Pair], shape: PackShape) -> Iterator[_Tree]:
    source, waiting = iter(pairs), list[Pair]()
    while True:
        tree, passed = _Tree(shape), list[Pair]()
        for pair in itertools.chain(waiting, source):
            if not tree.add(pair):
                passed.append(pair)
                if len(passed) == _LOOKAHEAD:
                    break
        if not tree.sites:
            return
        waiting = passed
        yield tree
