"""The pass of a model with speculative streams: the lower layers, pruning, and the top layers with the streams.

How many nodes each request keeps is known beforehand, so both parts are issued before the host learns which they are.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.engine.forward import Computed, Forward, lay_out, rows_in
from specstream_jax.engine.scheduler import Work
from specstream_jax.executor.metadata import Segment
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.pruning import Guide, branching_program
from specstream_jax.executor.runner import Runner, layers_per_program
from specstream_jax.executor.shapes import FEWEST_ROWS
from specstream_jax.models import Weights

_MOST_GROWTH = 4  # of the bucket between the two parts; each pair of buckets has a program


class StreamForward(Forward):
    def __init__(self, runner: Runner, streams: Weights) -> None:
        super().__init__(runner)
        self._streams, config = streams, runner.shape.model.config
        self._count, first = runner.shape.model.rows_per_node - 1, config.layers - len(streams.layers)
        self._lower, self._upper = range(first), range(first, config.layers)

    def verify(self, work: Sequence[Work], trees: Sequence[Proposal], meanwhile: Callable[[Pass], None]) -> Computed:
        """Keeps as many nodes of each tree as its work allows, and gives each of those its streams."""
        segments = lay_out(work, trees)
        streams = [[self._count] * min(item.rows, part.rows) for item, part in zip(work, segments, strict=True)]
        upper = self.runner.rows_for(sum(map(len, streams)) * (1 + self._count))
        lower = max(self.runner.rows_for(rows_in(segments)), upper // _MOST_GROWTH)
        return self._run(segments, trees, streams, lower, upper, meanwhile)

    def prefill(self, work: Sequence[Work], slices: Sequence[Proposal]) -> Computed:
        """A prompt's last token gets streams where the bucket has rows to spare. Others draft a round later."""
        segments = lay_out(work, slices)
        rows = self.runner.rows_for(rows_in(segments), prefill=True)
        streams, spare = [[0] * part.rows for part in segments], rows - rows_in(segments)
        for (request, history, tokens), own in zip(work, streams, strict=True):
            if history.length + tokens == len(request.tokens) and spare >= self._count:
                own[-1], spare = self._count, spare - self._count
        return self._run(segments, slices, streams, rows, rows, lambda _: None)

    def programs(self, rows: int, offloads: bool) -> list[Program]:
        runner, shape = self.runner, self.runner.shape
        programs = [pass_programs(shape, rows).logits(shape.model.config.vocab_size), runner.store.commit_program(rows)]
        parts = [(pass_programs(shape, rows, True), self._upper)]
        for lower in {max(FEWEST_ROWS, rows >> shift) for shift in range(_MOST_GROWTH.bit_length())}:
            programs += [pass_programs(shape, lower).embed(), branching_program(shape, lower, rows)]
            parts.append((pass_programs(shape, lower), self._lower))
        for part, layers in parts:
            programs.append(part.resident(min(layers_per_program(shape), len(layers))))
            programs += runner.offloading_programs(part) if offloads else []
        return programs

    def close(self) -> None:
        super().close()
        self._streams.shared.clear()
        self._streams.layers.clear()

    def _run(
        self,
        segments: Sequence[Segment],
        trees: Sequence[Proposal],
        streams: Sequence[Sequence[int]],
        lower: int,
        upper: int,
        meanwhile: Callable[[Pass], None],
    ) -> Computed:
        """`streams` says, for each node that a request is to keep, how many streams it gets."""
        runner, shape, weights = self.runner, self.runner.shape, self.runner.weights
        rows, wide, end = list[list[int]](), list[Segment](), 0
        for segment, counts in zip(segments, streams, strict=True):
            rows.append(list(itertools.accumulate((1 + count for count in counts), initial=end)))
            size, end = rows[-1][-1] - end, rows[-1][-1]
            # Only its size counts: the device fills in the tree.
            wide.append(Segment.chain(segment.history, [0] * size, end - size))
        below, above = runner.plan(segments, lower), runner.plan(wide, upper)
        guide = shape.model.devices.upload(Guide.of(trees, streams, lower, upper))

        hidden = runner.run(pass_programs(shape, lower), weights, below, self._lower).finish()
        frontier, first = runner.store.frontier, self._upper.start
        kept, hidden, plan, marks, frontier[:first] = branching_program(shape, lower, upper)(
            frontier[:first], weights.shared, self._streams.shared, hidden, below.plan, above.plan, guide
        )
        top = zip(weights.layers[first:], self._streams.layers, strict=True)
        layers = [*weights.layers[:first], *(layer | adapters | {"stream_rows": marks} for layer, adapters in top)]
        programs, above = pass_programs(shape, upper, True), above._replace(plan=plan)
        target = runner.run(programs, Weights(weights.shared, layers), above, self._upper, hidden)
        meanwhile(target)
        hidden = target.finish()

        if sum(map(len, streams)) < rows_in(segments):
            keeps = np.split(jax.device_get(kept), [part.place + part.rows for part in segments])
            trees = [tree.pruned(np.flatnonzero(own).tolist()) for tree, own in zip(trees, keeps, strict=False)]
        return Computed(trees, rows, hidden)
