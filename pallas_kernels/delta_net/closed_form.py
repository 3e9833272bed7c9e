"""The rule for a block of one head's tokens at once, as matrix products. XLA and the kernels both use these.

Let D[i, j] be the decay after token j as far as token i, or 0 unless j is i or its ancestor. Let d[i] be the decay
from the state S as far as i. With L the part of `D * (K K')` below the diagonal:

    (I + beta L) U = beta (V - d K S)        outputs = d Q S + (D * (Q K')) U

A chain is a tree of one branch, so a chunk of a prompt takes the same form.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Dot = Callable[[Array, Array], Array]  # the matrix product, to float32's precision
State = Float[Array, "key_dim value_dim"]
Values = Float[Array, "block value_dim"]
Square = Float[Array, "block block"]
Visible = Bool[Array, "block block"]  # whether the column is the row's ancestor, or the row itself


class Block(NamedTuple):
    """Tokens to compute, parents first. Padding is zeros."""

    values: Values
    log_decay: Float[Array, "block"]
    beta: Float[Array, "block"]


class Products(NamedTuple):
    """Of a block's keys and queries with a matrix. The caller makes them, since a kernel must do so in pieces."""

    of_keys: Float[Array, "block columns"]
    of_queries: Float[Array, "block columns"]


class Steps(NamedTuple):
    """Tokens that are computed, parents first. With their keys, this is all that they add to a state."""

    updates: Values
    log_decay: Float[Array, "block"]


class Recalled(NamedTuple):
    """What a block's tokens get from their ancestors in earlier blocks, which are taken from the last to the first."""

    by_keys: Values
    by_queries: Values
    log_decay: Float[Array, "block"]  # from before the ancestors that are taken so far


def nothing_recalled(block: Block, visible: Visible) -> Recalled:
    zeros = jnp.zeros_like(block.values)
    return Recalled(zeros, zeros, _along_paths(block.log_decay, visible).sum(1))


def recall(dot: Dot, recalled: Recalled, earlier: Steps, with_their_keys: Products, visible: Visible) -> Recalled:
    paths = _along_paths(earlier.log_decay, visible)
    decay = jnp.exp(recalled.log_decay[:, None] + _sums_after(dot, paths))
    by_keys = _mix(dot, decay * with_their_keys.of_keys, visible, earlier.updates)
    by_queries = _mix(dot, decay * with_their_keys.of_queries, visible, earlier.updates)
    return Recalled(recalled.by_keys + by_keys, recalled.by_queries + by_queries, recalled.log_decay + paths.sum(1))


def solve(
    dot: Dot, block: Block, recalled: Recalled, with_keys: Products, with_state: Products, visible: Visible
) -> tuple[Values, Values]:
    """The block's outputs and updates."""
    rows, columns = grid(len(visible))
    decay = jnp.exp(_sums_after(dot, _along_paths(block.log_decay, visible)))
    state_decay = jnp.exp(recalled.log_decay)[:, None]
    beta = block.beta[:, None]

    lower = beta * decay * with_keys.of_keys
    # A row that is not finite here has no finite error either, and that reaches only its descendants.
    lower = jnp.where(visible & (columns < rows) & _is_finite(lower), lower, 0.0)
    errors = beta * (block.values - recalled.by_keys - state_decay * with_state.of_keys)
    updates = _mix(dot, _inverse(dot, lower), visible, errors)

    within = _mix(dot, decay * with_keys.of_queries, visible, updates)
    return within + recalled.by_queries + state_decay * with_state.of_queries, updates


def advance(dot: Dot, state: State, keys: Float[Array, "block key_dim"], steps: Steps) -> State:
    """The state after a chain, or some of its rows. Steps of zeros change nothing."""
    rows, columns = grid(len(keys))
    remaining = _along_paths(steps.log_decay, columns > rows).sum(1)
    return jnp.exp(steps.log_decay.sum()) * state + dot(keys.T, jnp.exp(remaining)[:, None] * steps.updates)


def step(
    state: State, query: Array, key: Array, value: Array, log_decay: Array, beta: Array
) -> tuple[Float[Array, "value_dim"], Float[Array, "value_dim"]]:
    """The output and update of a lone token, which needs no matrix product."""
    decay = jnp.exp(log_decay)
    update = beta * (value - decay * (key[:, None] * state).sum(0))
    return decay * (query[:, None] * state).sum(0) + (query * key).sum() * update, update


def grid(size: int) -> tuple[Array, Array]:
    """The row and the column of each place in a square."""
    return lax.broadcasted_iota(jnp.int32, (size, size), 0), lax.broadcasted_iota(jnp.int32, (size, size), 1)


def _along_paths(log_decay: Float[Array, "block"], visible: Visible) -> Square:
    return jnp.where(visible, log_decay[None, :], 0.0)


def _sums_after(dot: Dot, paths: Square) -> Square:
    """Of each row's terms past each column. A difference of two running sums would lose the small ones."""
    rows, columns = grid(len(paths))
    return dot(paths, (rows > columns).astype(jnp.float32))


def _inverse(dot: Dot, lower: Square) -> Square:
    """Of `I + lower`, by diagonal blocks that double. A series in powers of `lower` cancels where keys repeat."""
    rows, columns = grid(len(lower))
    apart = rows ^ columns
    inverse = jnp.where(apart == 1, -lower, (apart == 0).astype(jnp.float32))
    size = 2
    while size < len(lower):
        corners = jnp.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        inverse -= dot(inverse, dot(corners, inverse))
        size *= 2
    return inverse


def _mix(dot: Dot, weights: Square, visible: Visible, values: Values) -> Values:
    """`weights @ values` over the visible columns. Zero times NaN is NaN, so such values go round the product."""
    finite = _is_finite(values)
    spoilt = jnp.where(finite, 0.0, jnp.nan).sum(1)
    product = dot(jnp.where(visible, weights, 0.0), jnp.where(finite, values, 0.0))
    return product + _along_paths(spoilt, visible).sum(1)[:, None]


def _is_finite(values: Array) -> Array:
    return jnp.abs(values) < jnp.inf
