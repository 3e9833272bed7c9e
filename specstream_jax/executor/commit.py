"""Copies the KV of accepted tokens from the frontier to the pool. The device decides which they are."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from offload import KVStore, read_tokens, write_tokens
from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import NO_TOKEN
from specstream_jax.executor.forest import Forest
from specstream_jax.executor.program_set import cover
from specstream_jax.executor.sampler_programs import Tokens, looked_up, sampled_spec
from specstream_jax.executor.shapes import ExecutorShape


class Drafts(NamedTuple):
    """A round's draft tokens. A node's order is its place in all the round's trees, each numbered depth first."""

    tokens: Any  # [drafts]
    parents: Any  # [drafts]: the index of the sampled token that each must equal
    enter: Any  # [drafts], with `leave`: the orders of itself and its descendants. Padding has none
    leave: Any

    @classmethod
    def of(
        cls, forest: Forest, is_draft: Bool[np.ndarray, "nodes"], sampled_index: Int[np.ndarray, "nodes"]
    ) -> "Drafts":
        drafts = is_draft.nonzero()[0]
        if not len(drafts):
            return NO_DRAFTS
        firsts = forest.firsts[forest.owners[drafts]]
        tokens = forest.tokens[drafts]
        parents = sampled_index[firsts + forest.parents[drafts]]
        if forest.branches:  # of equal siblings, the first wins
            _, distinct = np.unique((parents << 32) + tokens, return_index=True)
            tokens[np.setdiff1d(np.arange(len(tokens)), distinct)] = NO_TOKEN
        return cls(tokens, parents, firsts + forest.enter[drafts], firsts + forest.leave[drafts])


NO_DRAFTS = Drafts((), (), (), ())


class Moves(NamedTuple):
    """Every row of the frontier that a round may commit. Of the rows that share a slot, only one can be accepted."""

    rows: Any  # [moves]
    slots: Any  # [moves], in the pool
    orders: Any  # [moves]
    drafts: Drafts = NO_DRAFTS


def rejected_orders(drafts: Drafts, sampled: Tokens, deferred_from: Tokens) -> Bool[Array, "capacity"]:
    """The rule of `core.proposal.accept`: a draft that differs from its parent's token takes its descendants along."""
    tokens = looked_up(drafts.tokens, deferred_from)
    wrong = ((tokens != sampled[drafts.parents]) | (tokens < 0)).astype(jnp.int32)
    edges = jnp.zeros(len(sampled), jnp.int32).at[drafts.enter].add(wrong).at[drafts.leave].add(-wrong)
    return edges.cumsum() > 0


@functools.cache
def commit_program(shape: ExecutorShape, num_tokens: int) -> Program:
    def commit(pools: list[Array], frontiers: list[Array], plan: Int[Array, "size"], *tokens: Tokens) -> list[Array]:
        rows, slots, orders = plan[: 3 * num_tokens].reshape(3, -1)
        rejected = rejected_orders(Drafts(*plan[3 * num_tokens :].reshape(4, -1)), *tokens)
        slots = jnp.where(rejected[orders], -1, slots)
        moved = [read_tokens(frontier, rows) for frontier in frontiers]
        return [write_tokens(pool, slots, kv) for pool, kv in zip(pools, moved, strict=True)]

    layout = shape.layout
    pools = [layout.spec(shape.pool_pages)] * layout.layers
    frontiers = [layout.spec(shape.frontier_pages)] * layout.layers
    plan = layout.devices.spec((3 * num_tokens + 4 * shape.max_tokens,), jnp.int32)
    sampled = sampled_spec(layout.devices, shape.program_set)
    arguments = (pools, frontiers, plan, sampled, sampled)
    return Program(f"commit of {num_tokens} tokens", layout.devices, commit, arguments, pools, donate=(0,))


def commit(shape: ExecutorShape, store: KVStore, moves: Moves, sampled: Tokens, deferred_from: Tokens) -> None:
    """Waits for nothing."""
    columns = np.array([moves.rows, moves.slots, moves.orders], np.int32)
    for bucket, run in cover(columns.T, shape.program_set.commit_buckets):
        plan = np.zeros(3 * bucket + 4 * shape.max_tokens, np.int32)
        plan[: 3 * bucket] = -1
        plan[: 3 * bucket].reshape(3, -1)[:, : len(run)] = run.T
        plan[3 * bucket :].reshape(4, -1)[:, : len(moves.drafts.tokens)] = moves.drafts
        store.pool = commit_program(shape, bucket)(store.pool, store.frontier, plan, sampled, deferred_from)
