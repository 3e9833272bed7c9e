"""What every backend does for a Gated DeltaNet layer.

Each value head has a state S, of [key_dim, value_dim]. A token takes it one step on:

    S = exp(g) S;  u = beta (v - k S);  S = S + outer(k, u);  output = q S

A line of work is one request's part of a pass. A *run* is a chain of certain tokens, and writes the state. A *tree*
only reads it, and leaves each node's k, u and g in a row of the frontier, for later nodes and for the commit.
A line with no tokens is padding. Whatever is no ancestor of a node may hold anything, even NaN.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

BLOCK_ROWS = 16  # that the closed form takes at once


@dataclass(frozen=True)
class Sizes:
    """Of one layer, on one device."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    dtype: str  # of its inputs. All else is float32

    @property
    def channels(self) -> int:
        """All queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def stored_dtype(self) -> str:
        """Memory holds the inputs' bits, since XLA on a CPU widens a whole array of 16-bit floats to update a row."""
        return f"uint{8 * jnp.dtype(self.dtype).itemsize}"


class Memory(NamedTuple):
    """One layer's arrays: two with a slot for each request, and four with the rows of the frontier."""

    state: Any  # [slots, value_heads, key_dim, value_dim]
    window: Any  # [slots, taps - 1, channels]: the last inputs to the convolution, oldest first
    mixed: Any  # [rows, channels]: its inputs
    keys: Any  # [rows, key_heads, key_dim]
    updates: Any  # [rows, value_heads, value_dim]
    log_decay: Any  # [rows, value_heads]: a node's own, so that a row outlasts the commit of its ancestors


class Tokens(NamedTuple):
    """The rows of a pass, after the convolution."""

    queries: Any  # [num_tokens, key_heads, key_dim]
    keys: Any  # likewise, and at most of length 1
    values: Any  # [num_tokens, value_heads, value_dim]
    log_decay: Any  # [num_tokens, value_heads]: g, at most 0
    beta: Any  # likewise, from 0 to 1


class Line(NamedTuple):
    """The fields of a line of work, in their order."""

    slot: Any
    fresh: Any  # the slot reads as zeros
    first_row: Any  # in the frontier, of node 0
    size: Any  # its tokens in a pass, or the rows that a commit looks at
    first_token: Any = 0  # in the pass
    computed: Any = 0  # leading nodes that an earlier pass left in the frontier
    writes: Any = 0  # it is a run


Lines = Int[Array, "requests fields"]


class DeltaWork(NamedTuple):
    """Lines in use come first. Row j is row i's ancestor, or i itself, if `enter[j] <= enter[i] < leave[j]`."""

    lines: Lines
    enter: Int[Array, "rows"]
    leave: Int[Array, "rows"]


class Accepted(NamedTuple):
    """What a commit takes."""

    lines: Lines
    rows: Bool[Array, "rows"]
    window: Int[Array, "requests taps-1"]  # the new window's rows. A negative one counts from the old window's end


class DeltaKernels(Protocol):
    def delta_rule(
        self, memory: Memory, tokens: Tokens, work: DeltaWork, runs: bool
    ) -> tuple[Float[Array, "num_tokens value_heads value_dim"], Memory]:
        """The outputs, of which padding's may hold anything. It writes only `state`, and `updates` of the trees."""

    def delta_commit(self, memory: Memory, accepted: Accepted) -> Memory:
        """Writes only `state` and `window`."""


def lines_in_use(lines: Lines) -> Int[Array, ""]:
    return (Line(*lines.T).size > 0).sum()


def memory_shapes(sizes: Sizes, slots: int, rows: int) -> Memory:
    return Memory(
        state=jax.ShapeDtypeStruct((slots, sizes.value_heads, sizes.key_dim, sizes.value_dim), jnp.float32),
        window=jax.ShapeDtypeStruct((slots, sizes.taps - 1, sizes.channels), sizes.stored_dtype),
        mixed=jax.ShapeDtypeStruct((rows, sizes.channels), sizes.stored_dtype),
        keys=jax.ShapeDtypeStruct((rows, sizes.key_heads, sizes.key_dim), jnp.float32),
        updates=jax.ShapeDtypeStruct((rows, sizes.value_heads, sizes.value_dim), jnp.float32),
        log_decay=jax.ShapeDtypeStruct((rows, sizes.value_heads), jnp.float32),
    )
