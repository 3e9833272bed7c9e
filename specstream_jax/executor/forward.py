"""Builds the pass for the trees of a round, and says which rows their nodes get in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import Directory, History, KVStore, Staging
from specstream_jax.core.batch import Batch, Entry
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.forest import Forest
from specstream_jax.executor.fused import FusedStack
from specstream_jax.executor.halves import HiddenBuffer
from specstream_jax.executor.layerwise import LayerwiseStack
from specstream_jax.executor.metadata import PassPlan, Segments, count_tokens, lay_out
from specstream_jax.executor.passes import Pass, QuantisedPass, ResidentPass
from specstream_jax.executor.recurrence import with_recurrence
from specstream_jax.executor.refreshing import plan_refresh
from specstream_jax.executor.shapes import ExecutorShape, PassShape
from specstream_jax.executor.stack import CopyView, Inputs, Stack, Transfer
from specstream_jax.executor.streaming import Streaming
from specstream_jax.models import Weights


class Kept(NamedTuple):
    """The tokens that reached the end of a pass. A row is the same in the hidden states and in the frontier."""

    forest: Forest  # for each entry, its known tokens and then its drafts
    rows: Int[np.ndarray, "nodes"]
    proposals: Sequence[Proposal]  # none if there were no drafts
    streams: Int[np.ndarray, "nodes"] | None = None  # how many rows follow each node's own


class Started(NamedTuple):
    target: Pass
    segments: Segments
    plan: PassPlan
    kept: Callable[[], Kept]  # it may wait for the device


class Uploaded(NamedTuple):
    shape: PassShape
    plan: PassPlan
    inputs: Inputs
    transfers: Sequence[Transfer]


class Feed:
    """Where an executor's exact passes get their first hidden states. This one leaves that to the embedding."""

    def first_hidden(self, segments: Segments, inputs: Inputs) -> HiddenBuffer | None:
        """A row for each node that the pass computes. The pass consumes them."""
        return None

    def last_hidden(self, segments: Segments, hidden: HiddenBuffer) -> None:
        """What that pass gave, before the final norm."""


FROM_TOKENS = Feed()


class Forward:
    """One row for each token, through all layers. The KV of all is left in the frontier.

    `sampled` is always the array in which the deferred tokens lie.
    """

    def __init__(
        self,
        shape: ExecutorShape,
        weights: Weights,
        store: KVStore,
        staging: Staging,
        streaming: Streaming,
        feed: Feed = FROM_TOKENS,
    ) -> None:
        self._shape = shape
        self._weights = weights
        self._store = store
        self._staging = staging
        self._streaming = streaming
        self._feed = feed
        self._stack_type = FusedStack if shape.program_set.fused else LayerwiseStack
        self._layers = range(shape.layout.layers)

    def start(
        self, batch: Batch, proposals: Sequence[Proposal], sampled: Array, draft_copy: Directory | None = None
    ) -> Started:
        """The pass refreshes the `draft_copy` for the entries that give a token."""
        segments = whole_segments(batch.entries, proposals)
        shape = self._shape.exact_pass(count_tokens(segments), segments.streamed)
        ranking = [index for index, entry in enumerate(batch.entries) if entry.logits != "none"]
        uploaded = self.upload(segments, shape, sampled, batch.drafts_meanwhile, draft_copy, ranking)
        kept = Kept(segments.forest, np.arange(len(segments.forest.nodes)), proposals)
        return Started(self._whole(segments, uploaded), segments, uploaded.plan, lambda: kept)

    def exact(self, segments: Segments, sampled: Array, draft_copy: Directory | None = None) -> Pass:
        """The pass refreshes the `draft_copy` for all segments."""
        shape = self._shape.exact_pass(count_tokens(segments), segments.streamed)
        uploaded = self.upload(segments, shape, sampled, draft_copy=draft_copy, ranking=range(len(segments.histories)))
        return self._whole(segments, uploaded)

    def quantised(self, segments: Segments, sampled: Array, draft_copy: Directory, beside: Pass | None) -> Pass:
        """Over the draft copy. Its KV is not exact, and must never be committed."""
        shape = self._shape.quantised_pass(count_tokens(segments), carries=beside is not None)
        plan = PassPlan(segments, shape, quantised=True)
        flat = with_recurrence(plan.metadata(), segments, shape)
        view = CopyView(*self._shape.model.devices.upload((draft_copy.holdings(), plan.quantised_metadata(draft_copy))))
        stack = self._stack_type(shape, self._weights, self._store, Inputs(flat, flat[: shape.num_tokens], sampled))
        return QuantisedPass(stack, self._layers, view, beside)

    def upload(
        self,
        segments: Segments,
        shape: PassShape,
        sampled: Array,
        carried: bool = False,
        draft_copy: Directory | None = None,
        ranking: Sequence[int] = (),
    ) -> Uploaded:
        """If the transfers are to be `carried` by another pass's layers, all are small."""
        plan = PassPlan(segments, shape)
        flat = with_recurrence(plan.metadata(), segments, shape)
        inputs = Inputs(flat, flat[: shape.num_tokens], sampled)  # the tokens come first in it
        if not plan.streams:
            return Uploaded(shape, plan, inputs, [])
        large = shape.small_batch if carried else shape.large_batch
        batches = self._streaming.batches(segments.histories, shape.small_batch, large)
        works = self._shape.model.devices.upload(plan.transfer_work(batches))
        directions = plan_refresh(draft_copy, segments, ranking, batches, shape)
        return Uploaded(shape, plan, inputs, list(map(Transfer, batches, works, directions)))

    def over(
        self,
        layers: range,
        uploaded: Uploaded,
        weights: Weights,
        hidden: HiddenBuffer | None = None,
        streams: bool = False,
    ) -> Pass:
        """A pass through some layers. It consumes `hidden`, or else starts from the tokens."""
        shape, _, inputs, transfers = uploaded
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

    def _whole(self, segments: Segments, uploaded: Uploaded) -> Pass:
        return self.over(self._layers, uploaded, self._weights, self._feed.first_hidden(segments, uploaded.inputs))


def whole_trees(entries: Sequence[Entry], proposals: Sequence[Proposal]) -> list[Proposal]:
    """Each entry's known tokens, and its drafts after them."""
    pairs = zip(entries, proposals, strict=True)
    return [proposal.after(entry.known[:-1]) if len(entry.known) > 1 else proposal for entry, proposal in pairs]


def whole_segments(entries: Sequence[Entry], proposals: Sequence[Proposal]) -> Segments:
    """With proposals, not even a root alone is certain: its drafter may read the state while the round is pending."""
    histories = [entry.history for entry in entries]
    if proposals:
        segments = lay_out(histories, whole_trees(entries, proposals))
        return segments._replace(certain=[entry.prefill for entry in entries])
    segments = Segments.end_to_end(histories, Forest.of_chains([entry.known for entry in entries]))
    return segments._replace(certain=True)
