"""The target's pass over the trees of a round, and the rows that their nodes get in it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.engine.scheduler import Work
from specstream_jax.executor.metadata import Segment
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.runner import Runner


class Computed(NamedTuple):
    """A row is the same in `hidden` and in the frontier."""

    trees: Sequence[Proposal]  # what was computed of each one given
    rows: Sequence[Sequence[int]]  # of each tree's nodes, and its end. Rows between those are the node's streams
    hidden: Float[Array, "rows hidden"]


class Forward:
    """One row for each node, through all layers."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def verify(self, work: Sequence[Work], trees: Sequence[Proposal], meanwhile: Callable[[Pass], None]) -> Computed:
        segments = lay_out(work, trees)
        target = self.runner.start(segments, self.runner.rows_for(rows_in(segments)))
        meanwhile(target)
        return Computed(trees, _rows(segments), target.finish())

    def prefill(self, work: Sequence[Work], slices: Sequence[Proposal]) -> Computed:
        segments = lay_out(work, slices)
        target = self.runner.start(segments, self.runner.rows_for(rows_in(segments), prefill=True))
        return Computed(slices, _rows(segments), target.finish())

    def programs(self, rows: int, offloads: bool) -> list[Program]:
        """All that a round of so many rows can run, but for the sampler's."""
        resident = self.runner.programs(rows, self.runner.shape.model.config.vocab_size)
        return resident + (self.runner.offloading_programs(pass_programs(self.runner.shape, rows)) if offloads else [])

    def close(self) -> None:
        self.runner.close()


def lay_out(work: Sequence[Work], trees: Sequence[Proposal]) -> list[Segment]:
    places = itertools.accumulate((len(tree.tokens) for tree in trees), initial=0)
    parts = zip(work, trees, places, strict=False)
    return [Segment(item.history, tree.tokens, tree.parents, place) for item, tree, place in parts]


def rows_in(segments: Sequence[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def _rows(segments: Sequence[Segment]) -> list[range]:
    return [range(segment.place, segment.place + segment.rows + 1) for segment in segments]
