"""A hybrid model's recurrent layers within a pass. A plain model has none, and gets nothing from here.

Tokens that are certain go straight into their request's state. All others only read it, and leave a row in the
recurrence's frontier, from which a commit takes the accepted ones.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from offload import History, KVStore
from pallas_kernels import delta_net
from pallas_kernels.delta_net import Memory
from specstream_jax.executor.metadata import Segments
from specstream_jax.executor.shapes import ExecutorShape, PassShape
from specstream_jax.models import DeltaNetLayer

Hidden = Float[Array, "num_tokens hidden"]


class RecurrentLayers:
    """The part of a bucket's programs that comes before attention. Its plan ends the pass's flat metadata."""

    def __init__(self, shape: PassShape) -> None:
        self._shape = shape
        self._traced_once = jax.jit(self.one, static_argnames="writes")  # however many layers there are

    def before(
        self, layer: dict[str, Any], hidden: Hidden, memories: Sequence[Memory], flat: Array, writes: bool
    ) -> tuple[Hidden, list[Memory]]:
        """Those that precede this attention layer."""
        written = []
        for weights, memory in zip(layer.get("recurrent", ()), memories, strict=True):
            hidden, memory = self._traced_once(weights, hidden, memory, flat, writes=writes)
            written.append(memory)
        return hidden, written

    def one(
        self, weights: dict[str, Any], hidden: Hidden, memory: Memory, flat: Array, writes: bool = True
    ) -> tuple[Hidden, Memory]:
        """Unless it `writes`, no token of the pass may be certain."""
        executor = self._shape.executor
        recurrence = _recurrence(self._shape)
        layer = DeltaNetLayer(executor.model, weights, executor.backend.grouped_matmul)
        mixed, log_decay, beta, gate = layer.before_recurrence(hidden)
        plan = flat[-recurrence.plan_size :]
        outputs, memory = recurrence.apply(memory, plan, layer.convolution[...], mixed, log_decay, beta, runs=writes)
        return layer.after_recurrence(hidden, outputs, gate), memory


def memory_specs(shape: ExecutorShape, count: int) -> list[Memory]:
    return [shape.state.memory_spec] * count if shape.state else []


def lend(store: KVStore, layers: range) -> list[Memory]:
    """For a program that consumes them. What it gives back goes to `collect`."""
    return store.state.memories[layers.start : layers.stop] if store.state else []


def collect(store: KVStore, layers: range, memories: list[Memory]) -> None:
    if store.state:
        store.state.memories[layers.start : layers.stop] = memories


def plan_size(shape: PassShape) -> int:
    return _recurrence(shape).plan_size if shape.executor.state else 0


def with_recurrence(
    flat: Int[np.ndarray, "attention"], segments: Segments, shape: PassShape
) -> Int[np.ndarray, "size"]:
    """A pass's metadata, from that of its attention."""
    if shape.executor.state is None:
        return flat
    forest = segments.forest
    provisional = segments.provisional
    if segments.held:
        first_rows = segments.first_rows - shape.executor.first_draft_row
    else:  # end to end, as `StateCommit` expects them
        first_rows = provisional.cumsum() - provisional
    slots, fresh = slots_of(segments.histories)
    columns = delta_net.Segments(
        slots=slots,
        fresh=fresh,
        writes=provisional == 0,
        sizes=forest.sizes,
        computed=segments.computed,
        first_rows=first_rows,
        parents=forest.parents,
        enter=forest.enter,
        leave=forest.leave,
    )
    return np.concatenate([flat, _recurrence(shape).plan(columns)])


def slots_of(histories: Sequence[History]) -> tuple[Int[np.ndarray, "histories"], Bool[np.ndarray, "histories"]]:
    """Each one's slot, and whether that reads as zeros. The cost table's made-up history has none, and reads any."""
    slots = np.array([max(history.slot, 0) for history in histories])
    return slots, np.array([history.length == 0 for history in histories])


@functools.cache
def _recurrence(shape: PassShape) -> delta_net.Recurrence:
    executor = shape.executor
    assert executor.state
    requests = min(shape.num_tokens, executor.max_requests)
    sizes = executor.state.layout.sizes
    return delta_net.Recurrence(sizes, shape.num_tokens, requests, executor.draft_rows, executor.backend)
