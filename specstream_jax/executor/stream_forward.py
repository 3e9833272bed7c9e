"""The pass of a model with speculative streams: the lower layers, pruning, and the top layers with the streams.

How many nodes each request keeps is known beforehand, so both parts are issued before the host learns which they are.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool

from offload import Directory, KVStore, Staging
from specstream_jax.core.batch import Batch, Entry
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.forest import Forest
from specstream_jax.executor.forward import Forward, Kept, Started, Uploaded, whole_trees
from specstream_jax.executor.metadata import Segments, count_tokens, lay_out
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.program_set import Buckets, bucket_for
from specstream_jax.executor.pruning import Guide, branching_program
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.executor.streaming import Streaming
from specstream_jax.models import Weights

_FREE_ROWS = 32  # a prefill chunk may grow to so many for the streams of a prompt's last token


def lower_buckets(upper: int, buckets: Buckets) -> Buckets:
    """That the lower layers can have under top ones of this size. Each pair has a program."""
    return buckets[: buckets.index(upper) + 1][-3:]


class StreamForward(Forward):
    def __init__(
        self,
        shape: ExecutorShape,
        weights: Weights,
        store: KVStore,
        staging: Staging,
        streaming: Streaming,
        streams: Weights,
    ) -> None:
        super().__init__(shape, weights, store, staging, streaming)
        self._streams = streams
        self._lower, self._upper = shape.split_layers()

    def start(
        self, batch: Batch, proposals: Sequence[Proposal], sampled: Array, draft_copy: Directory | None = None
    ) -> Started:
        entries = batch.entries
        proposals = proposals or [Proposal.chain(entry.known[-1:]) for entry in entries]
        trees = whole_trees(entries, proposals)
        segments = lay_out([entry.history for entry in entries], trees)
        streamed = segments.streamed
        buckets = self._shape.exact_buckets(streamed)
        counts = self._stream_counts(entries, segments, buckets)
        # Only the size of these counts: the device fills in the trees.
        blanks = [Proposal.chain([0] * (len(own) + sum(own))) for own in counts]
        wide = lay_out([entry.history for entry in entries], blanks)

        upper = self._shape.exact_pass(max(count_tokens(wide), count_tokens(segments)), streamed)
        fewest = lower_buckets(upper.num_tokens, buckets)[0]
        lower = self._shape.exact_pass(max(count_tokens(segments), fewest), streamed)
        guide = Guide.of(trees, counts, lower.num_tokens, upper.num_tokens)
        below = self.upload(segments, lower, sampled)
        target, kept = self._issue(below, self.upload(wide, upper, sampled), guide)
        return Started(
            target, segments, below.plan, functools.partial(_kept, entries, proposals, segments, counts, kept)
        )

    def close(self) -> None:
        super().close()
        self._streams.shared.clear()
        self._streams.layers.clear()

    def _stream_counts(self, entries: Sequence[Entry], segments: Segments, buckets: Buckets) -> list[list[int]]:
        """For each token that an entry is to keep, how many streams it gets."""
        streams = self._shape.model.rows_per_node - 1
        counts = []
        for entry, tokens in zip(entries, segments.counts.tolist(), strict=True):
            kept = min(entry.max_tokens, tokens)
            counts.append([0 if entry.prefill else streams] * kept)
        # A prompt's last token gets streams where there are rows to spare. Others draft a round later.
        used = sum(len(own) + sum(own) for own in counts)
        spare = bucket_for(max(used, min(_FREE_ROWS, buckets[-1])), buckets) - used
        for entry, own in zip(entries, counts, strict=True):
            if entry.prefill and entry.logits != "none" and spare >= streams:
                own[-1] = streams
                spare -= streams
        return counts

    def _issue(self, below: Uploaded, above: Uploaded, guide: Guide) -> tuple[Pass, Bool[Array, "num_tokens"]]:
        """Issues the lower layers and the pruning. Returns the pass of the top layers, and which tokens it has."""
        weights = self._weights
        frontier = self._store.frontier
        first = self._upper.start
        hidden = self.over(self._lower, below, weights).finish()
        kept, hidden, metadata, marks, frontier[:first] = branching_program(below.shape, above.shape)(
            frontier[:first],
            weights.shared,
            self._streams.shared,
            hidden,
            below.inputs.metadata,
            above.inputs.metadata,
            self._shape.model.devices.upload(guide),
        )
        layers = weights.layers[:first]
        for layer, adapters in zip(weights.layers[first:], self._streams.layers, strict=True):
            layers.append(layer | adapters | {"stream_rows": marks})
        top = Weights(weights.shared, layers)
        above = above._replace(inputs=above.inputs._replace(metadata=metadata))
        return self.over(self._upper, above, top, hidden, streams=True), kept


def _kept(
    entries: Sequence[Entry],
    proposals: Sequence[Proposal],
    segments: Segments,
    counts: Sequence[Sequence[int]],
    kept: Bool[Array, "num_tokens"],
) -> Kept:
    forest = segments.forest
    streams = np.concatenate(counts)
    if len(streams) < count_tokens(segments):
        flags = jax.device_get(kept)
        pruned = []
        for entry, proposal, first in zip(entries, proposals, forest.firsts, strict=True):
            root = first + len(entry.known) - 1
            pruned.append(proposal.pruned(np.flatnonzero(flags[root : root + len(proposal.tokens)]).tolist()))
        proposals = pruned
        forest = Forest.of(whole_trees(entries, pruned))
    return Kept(forest, (1 + streams).cumsum() - 1 - streams, proposals, streams)
