"""Between the lower layers and the streams' own: drops unlikely nodes, and gives the others their streams."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from offload import read_tokens, write_tokens
from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.halves import HiddenBuffer, Layer, Specs
from specstream_jax.executor.metadata import AttentionMetadata, unpack_metadata
from specstream_jax.executor.shapes import PassShape
from specstream_jax.models import StreamEnds, Vocabulary, stream_specs

_COST_UNITS = 1024  # for each nat. Sums of integers are exact, so that no node can come out likelier than its parent
_MOST_NATS = 30


class Guide(NamedTuple):
    """What the host knows of a pass."""

    root: Any  # [lower]: the first row of each row's tree; -1 for padding
    parent: Any  # [lower]: its row
    quota: Any  # [lower]: how many nodes its tree keeps
    draft_cost: Any  # [lower]: of its chance in the proposal
    node: Any  # [upper]: which of the kept nodes each row belongs to
    stream: Any  # [upper]: which of that node's streams it is; 0 for the main stream

    @classmethod
    def sizes(cls, lower: int, upper: int) -> "Guide":
        return cls(lower, lower, lower, lower, upper, upper)

    @classmethod
    def of(cls, trees: Sequence[Proposal], streams: Sequence[Sequence[int]], lower: int, upper: int) -> "Guide":
        guide = cls(*(np.zeros(size, np.int32) for size in cls.sizes(lower, upper)))
        guide.root[:] = -1
        start = 0
        for tree, counts in zip(trees, streams, strict=True):
            rows = slice(start, start + len(tree.tokens))
            chances = np.clip(tree.chances or 1, np.exp(-_MOST_NATS), 1)
            guide.root[rows] = start
            guide.quota[rows] = len(counts)
            guide.parent[rows] = start + np.maximum(tree.parents, 0)
            guide.draft_cost[rows] = -_COST_UNITS * np.log(chances)
            start = rows.stop
        sizes = 1 + np.concatenate(streams)
        first_rows = sizes.cumsum() - sizes
        nodes = np.repeat(np.arange(len(sizes)), sizes)
        guide.node[: len(nodes)] = nodes
        guide.stream[: len(nodes)] = np.arange(len(nodes)) - first_rows[nodes]
        return guide


def likeliest(logits: Float[Array, "rows rows"], metadata: AttentionMetadata, guide: Guide) -> Bool[Array, "rows"]:
    """Each tree's quota of nodes, by the early exit's opinion of their paths and the proposal's, in equal parts.

    `logits` are those of each row's token, at each row's parent. The softmax runs over the tree's own tokens: where
    the model samples another, the choice makes no difference.
    """
    rows = len(logits)
    same_tree = guide.root[:, None] == guide.root
    earlier = jnp.tri(rows, k=-1, dtype=bool)
    same_token = metadata.tokens[:, None] == metadata.tokens
    repeats = (same_tree & earlier & same_token).any(1)
    nats = jax.nn.logsumexp(logits, 1, where=same_tree & ~repeats) - jnp.diagonal(logits)
    nats = jnp.clip(jnp.nan_to_num(nats), 0, _MOST_NATS)
    cost = (_COST_UNITS * nats).astype(jnp.int32) + guide.draft_cost
    order = metadata.order[:, None]
    ancestors = same_tree & (metadata.enter[:rows] <= order) & (order < metadata.leave[:rows])
    path = jnp.where(ancestors, cost, 0).sum(1)
    better = same_tree & jnp.where(earlier, path <= path[:, None], path < path[:, None])
    return better.sum(1) < guide.quota


def with_streams(
    lower: AttentionMetadata,
    upper: AttentionMetadata,
    nodes: Int[Array, "rows"],
    streams: Int[Array, "rows"],
    span: int,
) -> AttentionMetadata:
    """`upper`, with each row as a stream of the node in that row of `lower`.

    A node's place in the depth-first order grows into `span` places. Its streams take those after the first, where
    they see the node's ancestors and each other, and no descendant sees them.
    """
    enter = lower.enter[nodes] * span + streams
    leave = jnp.where(streams > 0, lower.enter[nodes] + 1, lower.leave[nodes]) * span
    return upper._replace(
        positions=lower.positions[nodes] + streams,
        order=enter,
        enter=upper.enter.at[: len(nodes)].set(enter),
        leave=upper.leave.at[: len(nodes)].set(leave),
    )


@functools.cache
def branching_program(lower: PassShape, upper: PassShape) -> Program:
    """Also moves the kept nodes' KV in the lower layers to the rows that they get in the top ones."""
    model = lower.executor.model
    lower_layers, _ = lower.executor.split_layers()

    def branch(
        frontiers: list[Array],
        shared: Layer,
        learned: Layer,
        buffer: HiddenBuffer,
        below: Array,
        above: Array,
        guide: Guide,
    ) -> Any:
        vocabulary = Vocabulary(model, shared)
        ends = StreamEnds(vocabulary, learned)
        hidden = buffer[: lower.num_tokens]
        old = unpack_metadata(below, lower)
        logits = ends.exit_early(hidden)[guide.parent] @ vocabulary.head_rows(old.tokens).T
        kept = likeliest(logits, old, guide)
        nodes = jnp.flatnonzero(kept, size=lower.num_tokens)[guide.node]
        new = with_streams(old, unpack_metadata(above, upper), nodes, guide.stream, model.rows_per_node)
        marks = guide.stream > 0
        slots = jnp.where(marks, -1, new.slot_mapping)
        # Fused with the write, the read would make XLA copy each whole frontier first.
        read = jax.lax.optimization_barrier([read_tokens(frontier, nodes) for frontier in frontiers])
        moved = [write_tokens(frontier, slots, kv) for frontier, kv in zip(frontiers, read, strict=True)]
        started = ends.start(hidden[nodes], guide.stream)
        padding = ((0, len(buffer) - len(started)), (0, 0))
        return kept, jnp.pad(started, padding), jnp.concatenate([part.ravel() for part in new]), marks, moved

    spec = model.devices.spec
    below = Specs(lower, streams=False)
    above = Specs(upper, streams=False)
    frontiers = [below.frontier] * len(lower_layers)
    guide = Guide(*(spec((size,), jnp.int32) for size in Guide.sizes(lower.num_tokens, upper.num_tokens)))
    arguments = (frontiers, below.shared, stream_specs(model)[0], below.hidden, below.metadata, above.metadata, guide)
    kept = spec((lower.num_tokens,), jnp.bool_)
    marks = spec((upper.num_tokens,), jnp.bool_)
    results = (kept, above.hidden, above.metadata, marks, frontiers)
    name = f"pruning of {lower.num_tokens} tokens into {upper.num_tokens}"
    return Program(name, model.devices, branch, arguments, results, donate=(0,))
