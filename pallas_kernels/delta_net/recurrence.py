"""One layer's convolution and recurrence over a pass."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_net.contract import DeltaKernels, DeltaWork, Line, Memory, Sizes, Tokens
from pallas_kernels.delta_net.planning import Plan, Segments, fill_plan

Mixed = Float[Array, "num_tokens channels"]
Gate = Float[Array, "num_tokens value_heads"]

_NORM_EPSILON = 1e-6
_LEAST_LOG_DECAY = -1e4  # it forgets as much as minus infinity does, and may be multiplied by zero


@dataclass(frozen=True)
class Recurrence:
    """For passes of one shape."""

    sizes: Sizes
    num_tokens: int  # padding included
    requests: int  # the most in a pass
    rows: int  # of the frontier
    backend: DeltaKernels

    @property
    def plan_size(self) -> int:
        return sum(map(math.prod, self._plan_shapes))

    def plan(self, segments: Segments) -> Int[np.ndarray, "plan_size"]:
        """On the host, once for all layers."""
        flat = np.zeros(self.plan_size, np.int32)
        fill_plan(self._unpack(flat), segments)
        return flat

    @functools.partial(jax.jit, static_argnames=("self", "runs"), inline=True)  # traced once for all layers
    def apply(
        self,
        memory: Memory,
        plan: Int[Array, "plan_size"],
        convolution: Float[Array, "taps channels"],
        mixed: Mixed,
        log_decay: Gate,
        beta: Gate,
        runs: bool = True,
    ) -> tuple[Float[Array, "num_tokens value_heads value_dim"], Memory]:
        """Padding gives zeros. Memory that is donated changes in place. Without `runs`, no segment may write."""
        parts = self._unpack(plan)
        lines = Line(*parts.lines.T)
        # Rounded here too, so that a token counts the same in this pass as from a window.
        bits = mixed.astype(self.sizes.dtype).view(self.sizes.stored_dtype)
        windows = jnp.where(lines.fresh[:, None, None], 0, _take(memory.window, lines.slot))
        table = jnp.concatenate([bits, lax.collapse(windows, 0, 2), _take(memory.mixed, parts.recalled)])
        # Every write below takes its values from the table, and so follows these reads. Else XLA copies the arrays.
        table = lax.optimization_barrier(table)

        taps = [*(_take(table, column) for column in parts.taps.T), table[: self.num_tokens]]
        convolved = sum(weight * tap.view(self.sizes.dtype) for weight, tap in zip(convolution, taps, strict=True))
        tokens = tokens_of(self.sizes, jnp.asarray(convolved), log_decay, beta)

        if runs:
            slots = jnp.where(lines.writes, lines.slot, -1)
            memory = memory._replace(window=_put(memory.window, slots, _take(table, parts.windows)))
        rows = parts.tree_rows - 1
        memory = memory._replace(
            mixed=_put(memory.mixed, rows, _take(table, parts.tree_tokens)),
            keys=_put(memory.keys, rows, _take(tokens.keys, parts.tree_tokens)),
            log_decay=_put(memory.log_decay, rows, _take(tokens.log_decay, parts.tree_tokens)),
        )

        outputs, memory = self.backend.delta_rule(
            memory, tokens, DeltaWork(parts.lines, parts.enter, parts.leave), runs
        )
        real = jnp.arange(self.num_tokens) < lines.size.sum()
        return jnp.where(real[:, None, None], outputs, 0.0), memory

    @functools.cached_property
    def _plan_shapes(self) -> Plan:
        window = self.sizes.taps - 1
        tree_tokens = min(self.num_tokens, self.rows)
        return Plan(
            lines=(self.requests, len(Line._fields)),
            enter=(self.rows,),
            leave=(self.rows,),
            recalled=(min(self.rows, window * self.num_tokens),),
            taps=(self.num_tokens, window),
            windows=(self.requests, window),
            tree_tokens=(tree_tokens,),
            tree_rows=(tree_tokens,),
        )

    def _unpack(self, flat: Any) -> Plan:
        shapes = self._plan_shapes
        bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
        return Plan(*(flat[first:end].reshape(shape) for (first, end), shape in zip(bounds, shapes, strict=True)))


def tokens_of(sizes: Sizes, convolved: Mixed, log_decay: Gate, beta: Gate) -> Tokens:
    activated = jax.nn.silu(convolved)
    key_channels = sizes.key_heads * sizes.key_dim
    both = activated[:, : 2 * key_channels].reshape(-1, 2, sizes.key_heads, sizes.key_dim)
    both *= lax.rsqrt(jnp.square(both).sum(-1, keepdims=True) + _NORM_EPSILON)
    values = activated[:, 2 * key_channels :].reshape(-1, sizes.value_heads, sizes.value_dim)
    return Tokens(both[:, 0] * sizes.key_dim**-0.5, both[:, 1], values, jnp.maximum(log_decay, _LEAST_LOG_DECAY), beta)


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _put(array: Array, rows: Array, values: Array) -> Array:
    """A negative row is left out."""
    return array.at[rows].set(values, mode="drop", wrap_negative_indices=False)
