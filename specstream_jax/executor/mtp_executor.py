"""The executor of a multi-token-prediction (MTP) head: one attention layer that starts from hidden states.

Its row at position p is made of the hidden state at p and the token at p + 1, and predicts the token at p + 2. That
state is the target's where the target has computed it, and else the head's own output at the parent node.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from offload import History, KVStore, Tiering
from pallas_kernels.runtime import release, zeros
from specstream_jax.core.proposal import Node
from specstream_jax.executor import mtp_programs
from specstream_jax.executor.draft_executor import DraftExecutor
from specstream_jax.executor.ends import PADDING_TOKEN
from specstream_jax.executor.executor import DraftStep
from specstream_jax.executor.forward import Feed
from specstream_jax.executor.halves import HiddenBuffer
from specstream_jax.executor.metadata import Segments, unpack_metadata
from specstream_jax.executor.program_set import cover
from specstream_jax.executor.sampler import Children
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.executor.stack import Inputs
from specstream_jax.models import Weights

NOWHERE = -1

Column = Int[np.ndarray, "rows"]


@dataclass(eq=False)
class HeadHistory(History):
    """The pages that precede the root of a tree."""

    skipped: int = 0  # rows that they lack. Those that they have keep their true positions
    tip: int = 0  # which holds the target's hidden state for the root


class Rows(NamedTuple):
    """Of the head, made from the target's hidden states."""

    sources: Column  # among those states
    tokens: Column  # that follow them
    positions: Column
    slots: Column  # in the pool, or NOWHERE
    tips: Column  # that keep the hidden state, or NOWHERE


class _HeadFeed(Feed):
    """A node's parent must have been computed by an earlier pass."""

    def __init__(self, shape: ExecutorShape, weights: Weights) -> None:
        self._shape = shape
        self._weights = weights
        self.kept = zeros(mtp_programs.kept_spec(shape))

    def first_hidden(self, segments: Segments, inputs: Inputs) -> HiddenBuffer:
        forest = segments.forest
        new = segments.new_nodes
        owners = forest.owners[new]
        parents = forest.parents[new]
        # The cost table's made-up history is a plain one.
        views = [(each.skipped, each.tip) if isinstance(each, HeadHistory) else (0, 0) for each in segments.histories]
        skipped, tips = np.array(views)[owners].T
        bucket = self._shape.exact_pass(len(inputs.tokens))
        unpack_metadata(inputs.metadata, bucket).positions[: len(new)] += skipped

        plan = np.zeros((2, bucket.num_tokens), np.int32)
        plan[0, : len(new)] = np.where(
            parents < 0, self._shape.max_tokens + tips, segments.first_rows[owners] + parents
        )
        plan[1] = PADDING_TOKEN
        plan[1, : len(new)] = forest.tokens[new]
        mix = mtp_programs.input_program(self._shape, bucket.num_tokens)
        return mix(self._weights.shared, self.kept, plan, inputs.sampled)

    def last_hidden(self, segments: Segments, hidden: HiddenBuffer) -> None:
        forest = segments.forest
        new = segments.new_nodes
        places = np.full(self._shape.max_tokens, NOWHERE, np.int32)
        places[: len(new)] = segments.first_rows[forest.owners[new]] + forest.nodes[new]
        self.kept = mtp_programs.keep_program(self._shape)(self.kept, places, hidden)


class MtpExecutor(DraftExecutor):
    """Only `write` fills its pool. What it computes of its own drafts is never committed."""

    def __init__(self, shape: ExecutorShape, weights: Weights, tiering: Tiering, **keywords: Any) -> None:
        self._head_feed = _HeadFeed(shape, weights)
        super().__init__(shape, weights, tiering, feed=self._head_feed, **keywords)

    @property
    def store(self) -> KVStore:
        return self._store

    def write(self, hidden: HiddenBuffer, rows: Rows) -> None:
        """Waits for nothing."""
        shape = self.shape
        feed = self._head_feed
        pool = self._store.pool
        tips = np.where(rows.tips == NOWHERE, NOWHERE, shape.max_tokens + rows.tips)
        needed = (rows.slots != NOWHERE) | (tips != NOWHERE)
        padding = np.array([0, PADDING_TOKEN, 0, NOWHERE, NOWHERE], np.int32)
        for bucket, run in cover(np.column_stack(rows._replace(tips=tips))[needed], shape.program_set.commit_buckets):
            plan = padding[:, None].repeat(bucket, 1)
            plan[:, : len(run)] = run.T
            write = mtp_programs.write_program(shape, bucket)
            pool[0], feed.kept = write(pool[0], feed.kept, self.weights.shared, self.weights.layers[0], hidden, plan)

    def score_nodes(self, steps: Sequence[DraftStep], nodes: Sequence[Node]) -> list[Children]:
        """As `score`, where the trees' roots may be drafts, and so do not tell which `nodes` are wanted."""
        tiles, _ = self._draft_logits(steps)
        return self._sampler.rank(tiles, nodes)

    def recover(self) -> None:
        super().recover()
        release([self._head_feed.kept])
        self._head_feed.kept = zeros(mtp_programs.kept_spec(self.shape))

    def close(self) -> None:
        super().close()
        release([self._head_feed.kept])
