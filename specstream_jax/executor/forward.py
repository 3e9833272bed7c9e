"""Builds the pass for the trees of a round, and says which rows their nodes get in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import Array

from offload import History, KVStore, Staging
from specstream_jax.core.batch import Batch, Entry
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.fused import FusedStack
from specstream_jax.executor.halves import HiddenBuffer
from specstream_jax.executor.layerwise import LayerwiseStack
from specstream_jax.executor.metadata import PassPlan, Segment, count_tokens, lay_out
from specstream_jax.executor.passes import Pass, QuantisedPass, ResidentPass, Transfer
from specstream_jax.executor.shapes import ExecutorShape, PassShape
from specstream_jax.executor.stack import Inputs, Stack
from specstream_jax.executor.streaming import Streaming
from specstream_jax.models import Weights


class Rows(NamedTuple):
    """Where a pass put one entry's tokens. A row is the same in the hidden states and in the frontier."""

    stem: Sequence[int]  # of the known tokens before the root
    proposal: Proposal  # what the pass kept of it
    starts: Sequence[int]  # of each node, and the end of the last. The rows between are the node's streams

    @property
    def nodes(self) -> Sequence[int]:
        return self.starts[:-1]

    def stream_rows(self, node: int) -> range:
        return range(self.starts[node] + 1, self.starts[node + 1])


class Started(NamedTuple):
    target: Pass
    rows: Callable[[], list[Rows]]  # for each entry. It may wait for the device


class Uploaded(NamedTuple):
    shape: PassShape
    inputs: Inputs
    transfers: Sequence[Transfer]


class Forward:
    """One row for each token, through all layers. The KV of all is left in the frontier.

    `sampled` is always the array in which the deferred tokens lie.
    """

    def __init__(
        self, shape: ExecutorShape, weights: Weights, store: KVStore, staging: Staging, streaming: Streaming
    ) -> None:
        self._shape = shape
        self._weights = weights
        self._store = store
        self._staging = staging
        self._streaming = streaming
        self._stack_type = FusedStack if shape.program_set.fused else LayerwiseStack
        self._layers = range(shape.layout.layers)

    def start(self, batch: Batch, proposals: Sequence[Proposal], sampled: Array) -> Started:
        segments = whole_segments(batch.entries, proposals)
        rows = []
        for entry, proposal, segment in zip(batch.entries, proposals, segments, strict=True):
            root = segment.first_row + len(entry.known) - 1
            rows.append(Rows(range(segment.first_row, root), proposal, range(root, root + len(proposal.tokens) + 1)))
        return Started(self.exact(segments, sampled, carried=batch.groups > 1), lambda: rows)

    def exact(self, segments: Sequence[Segment], sampled: Array, carried: bool = False) -> Pass:
        shape = self._shape.exact_pass(count_tokens(segments), is_streamed(segments))
        return self.over(self._layers, self.upload(segments, shape, sampled, carried), self._weights)

    def quantised(self, segments: Sequence[Segment], sampled: Array, beside: Pass | None) -> Pass:
        """Over the 4-bit copies. Its KV is not exact, and must never be committed."""
        shape = self._shape.quantised_pass(count_tokens(segments))
        plan = PassPlan(segments, shape, quantised=True)
        flat = plan.metadata()
        quantised = self._shape.model.devices.upload(plan.quantised_metadata())
        stack = self._stack_type(shape, self._weights, self._store, Inputs(flat, flat[: shape.num_tokens], sampled))
        return QuantisedPass(stack, self._layers, quantised, beside)

    def upload(self, segments: Sequence[Segment], shape: PassShape, sampled: Array, carried: bool = False) -> Uploaded:
        """If the transfers are to be `carried` by another pass's layers, all are small."""
        plan = PassPlan(segments, shape)
        flat = plan.metadata()
        inputs = Inputs(flat, flat[: shape.num_tokens], sampled)  # the tokens come first in it
        if not plan.streams:
            return Uploaded(shape, inputs, [])
        large = shape.small_batch if carried else shape.large_batch
        batches = self._streaming.batches([segment.history for segment in segments], shape.small_batch, large)
        works = self._shape.model.devices.upload(plan.transfer_work(batches))
        return Uploaded(shape, inputs, list(map(Transfer, batches, works)))

    def over(
        self,
        layers: range,
        uploaded: Uploaded,
        weights: Weights,
        hidden: HiddenBuffer | None = None,
        streams: bool = False,
    ) -> Pass:
        """A pass through some layers. It consumes `hidden`, or else starts from the tokens."""
        shape, inputs, transfers = uploaded
        stack: Stack = self._stack_type(shape, weights, self._store, inputs, hidden, streams)
        if transfers:
            return self._streaming.start(stack, layers, self._staging, transfers)
        return ResidentPass(stack, layers)

    def prefetch(self, histories: Sequence[History]) -> None:
        """The first transfer batch of a pass over these."""
        small = self._shape.exact_pass(1, streamed=True).small_batch
        if self._streaming.prefetches and (batches := self._streaming.batches(histories, small, small)):
            self._staging.prefetch(batches[0])

    def close(self) -> None:
        self._weights.shared.clear()
        self._weights.layers.clear()


def whole_segments(entries: Sequence[Entry], proposals: Sequence[Proposal]) -> list[Segment]:
    """Each entry's known tokens, and its drafts after them."""
    pairs = zip(entries, proposals, strict=True)
    trees = [proposal.after(entry.known[:-1]) if len(entry.known) > 1 else proposal for entry, proposal in pairs]
    return lay_out([entry.history for entry in entries], trees)


def is_streamed(segments: Sequence[Segment]) -> bool:
    return any(segment.history.offloaded_chunks() for segment in segments)
