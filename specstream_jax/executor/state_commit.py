"""Applies accepted tokens to a hybrid model's recurrent state. The device decides which they are."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from offload import History, KVStore
from pallas_kernels.delta_net import Commit, Memory
from pallas_kernels.runtime import Program
from specstream_jax.executor.commit import NO_DRAFTS, Drafts, Moves, rejected_orders
from specstream_jax.executor.metadata import Segments
from specstream_jax.executor.recurrence import memory_specs, slots_of
from specstream_jax.executor.sampler_programs import Tokens, sampled_spec
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.executor.verification import Verification


class Candidates(NamedTuple):
    """The rows of the recurrence's frontier that may be committed."""

    rows: Any  # [candidates]
    owners: Any  # [candidates]: the history
    orders: Any  # [candidates], as in `Moves`
    samples: Any  # [candidates]: the index of a draft's own sampled token. Negative for a token that is known


@functools.cache
def state_commit_program(shape: ExecutorShape) -> Program:
    assert shape.state
    operation = _operation(shape)

    def commit(
        memories: list[Memory], plan: Int[Array, "size"], verdicts: Int[Array, "fields rows"], *tokens: Tokens
    ) -> list[Memory]:
        orders, samples, *drafts = verdicts
        rejected = rejected_orders(Drafts(*drafts), *tokens)
        # A draft that gave no token, since its mask was late, is the next round's root. Its KV is then simply
        # written again, but the state would take it twice.
        gave_a_token = (samples < 0) | (tokens[0][samples] >= 0)
        accepted = ~rejected[orders] & gave_a_token
        return [operation.apply(memory, plan, accepted) for memory in memories]

    devices = shape.model.devices
    memories = memory_specs(shape, shape.state.layout.layers)
    plan = devices.spec((operation.plan_size,), jnp.int32)
    verdicts = devices.spec(_verdicts_shape(shape), jnp.int32)
    sampled = sampled_spec(devices, shape.program_set)
    arguments = (memories, plan, verdicts, sampled, sampled)
    return Program("commit of the state", devices, commit, arguments, memories, donate=(0,))


class StateCommit:
    """Waits for nothing, and does nothing for a plain model."""

    def __init__(self, shape: ExecutorShape, store: KVStore) -> None:
        self._shape = shape
        self._state = store.state

    def after_round(self, segments: Segments, verification: Verification, moves: Moves, *tokens: Tokens) -> None:
        """`tokens` are those that the round sampled, and those in which its deferred ones lie."""
        if self._state is None:
            return
        owners = segments.forest.owners
        nodes = segments.provisional[owners].nonzero()[0]
        rows = np.arange(len(nodes))
        candidates = Candidates(rows, owners[nodes], moves.orders[nodes], verification.draft_samples()[nodes])
        self._commit(segments.histories, candidates, moves.drafts, *tokens)

    def keep(self, histories: Sequence[History], paths: Sequence[Sequence[int]], sampled: Tokens) -> None:
        """Of held rows, which the host has chosen: a path for each history, before that grows."""
        if self._state is None:
            return
        rows = np.array([row for path in paths for row in path], np.int64) - self._shape.first_draft_row
        owners = np.arange(len(paths)).repeat([len(path) for path in paths]) if paths else rows
        self._commit(histories, Candidates(rows, owners, orders=0, samples=-1), NO_DRAFTS, sampled, sampled)

    def _commit(self, histories: Sequence[History], candidates: Candidates, drafts: Drafts, *tokens: Tokens) -> None:
        if not len(candidates.rows):
            return
        shape = self._shape
        state = self._state
        assert state
        plan = _operation(shape).plan(*slots_of(histories), candidates.owners, candidates.rows)
        verdicts = np.zeros(_verdicts_shape(shape), np.int32)
        verdicts[0, candidates.rows] = candidates.orders
        verdicts[1, candidates.rows] = candidates.samples
        verdicts[2:, : len(drafts.tokens)] = drafts
        state.memories = state_commit_program(shape)(state.memories, plan, verdicts, *tokens)


@functools.cache
def _operation(shape: ExecutorShape) -> Commit:
    assert shape.state
    rows = shape.draft_rows
    return Commit(shape.state.layout.sizes, min(rows, shape.max_requests), rows, shape.backend)


def _verdicts_shape(shape: ExecutorShape) -> tuple[int, int]:
    """Each row's order and sample, and then the fields of the drafts."""
    return 2 + len(Drafts._fields), shape.draft_rows
