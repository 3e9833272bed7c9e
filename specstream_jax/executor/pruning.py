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
from specstream_jax.executor.metadata import Plan, flat_size, plan_shapes, unpack_plan
from specstream_jax.executor.shapes import RunnerShape
from specstream_jax.models import StreamEnds, Vocabulary, shared_specs, stream_specs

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
    def of(cls, trees: Sequence[Proposal], streams: Sequence[Sequence[int]], lower: int, upper: int) -> "Guide":
        guide, end = cls(*(np.zeros(rows, np.int32) for rows in (lower,) * 4 + (upper,) * 2)), 0
        guide.root[:] = -1
        for tree, counts in zip(trees, streams, strict=True):
            rows, end = slice(end, end + len(tree.tokens)), end + len(tree.tokens)
            guide.root[rows], guide.quota[rows] = rows.start, len(counts)
            guide.parent[rows] = rows.start + np.maximum(tree.parents, 0)
            guide.draft_cost[rows] = -_COST_UNITS * np.log(np.clip(tree.chances or 1, np.exp(-_MOST_NATS), 1))
        sizes = 1 + np.concatenate(streams)
        nodes = np.repeat(np.arange(len(sizes)), sizes)
        guide.node[: len(nodes)] = nodes
        guide.stream[: len(nodes)] = np.arange(len(nodes)) - (sizes.cumsum() - sizes)[nodes]
        return guide


def likeliest(logits: Float[Array, "rows rows"], plan: Plan, guide: Guide) -> Bool[Array, "rows"]:
    """Each tree's quota of nodes, by the early exit's opinion of their paths and the proposal's, in equal parts.

    `logits` are those of each row's token, at each row's parent. The softmax runs over the tree's own tokens: where
    the model picks another, the choice makes no difference.
    """
    rows = len(logits)
    same_tree, earlier = guide.root[:, None] == guide.root, jnp.tri(rows, k=-1, dtype=bool)
    repeats = (same_tree & earlier & (plan.tokens[:, None] == plan.tokens)).any(1)
    nats = jax.nn.logsumexp(logits, 1, where=same_tree & ~repeats) - jnp.diagonal(logits)
    cost = (_COST_UNITS * jnp.clip(jnp.nan_to_num(nats), 0, _MOST_NATS)).astype(jnp.int32) + guide.draft_cost
    ancestors = same_tree & (plan.enter[:rows] <= plan.order[:, None]) & (plan.order[:, None] < plan.leave[:rows])
    path = jnp.where(ancestors, cost, 0).sum(1)
    better = same_tree & jnp.where(earlier, path <= path[:, None], path < path[:, None])
    return better.sum(1) < guide.quota


def with_streams(lower: Plan, upper: Plan, nodes: Int[Array, "rows"], streams: Int[Array, "rows"], span: int) -> Plan:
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
def branching_program(shape: RunnerShape, lower: int, upper: int) -> Program:
    """Also moves the kept nodes' KV in the lower layers to the rows that they get in the top ones."""
    model, spec = shape.model, shape.model.devices.spec
    assert model.config.streams

    def branch(
        frontiers: list[Array], shared: Any, learned: Any, hidden: Array, below: Array, above: Array, guide: Guide
    ) -> Any:
        vocabulary, old, new = (
            Vocabulary(model, shared),
            unpack_plan(below, shape, lower),
            unpack_plan(above, shape, upper),
        )
        ends = StreamEnds(vocabulary, learned)
        kept = likeliest(ends.exit_early(hidden)[guide.parent] @ vocabulary.head_rows(old.tokens).T, old, guide)
        nodes = jnp.flatnonzero(kept, size=lower)[guide.node]
        new, marks = with_streams(old, new, nodes, guide.stream, shape.model.rows_per_node), guide.stream > 0
        places = jnp.where(marks, -1, new.places)
        # Fused with the write, the read would make XLA copy each whole frontier first.
        read = jax.lax.optimization_barrier([read_tokens(frontier, nodes) for frontier in frontiers])
        moved = [write_tokens(frontier, places, kv) for frontier, kv in zip(frontiers, read, strict=True)]
        plan = jnp.concatenate([part.ravel() for part in new])
        return kept, ends.start(hidden[nodes], guide.stream), plan, marks, moved

    frontiers = [shape.layout.spec(shape.frontier_pages)] * (model.config.layers - model.config.streams.layers)
    hidden = [spec((rows, model.config.hidden_size), jnp.float32) for rows in (lower, upper)]
    plans = [spec((flat_size(plan_shapes(shape, rows)),), jnp.int32) for rows in (lower, upper)]
    guide = Guide(*(spec((rows,), jnp.int32) for rows in (lower,) * 4 + (upper,) * 2))
    arguments = (frontiers, shared_specs(model), stream_specs(model)[0], hidden[0], *plans, guide)
    results = (spec((lower,), jnp.bool_), hidden[1], plans[1], spec((upper,), jnp.bool_), frontiers)
    return Program(f"pruning of {lower} rows into {upper}", model.devices, branch, arguments, results, donate=(0,))
