"""The partial result of attention, and the algebra that makes any order of folding exact."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class SoftmaxState(NamedTuple):
    """The paper's (m, l, a) in float32. Each KV split holds the share of some of the keys.

    Scores are in base 2, since a GPU has `exp2` as one instruction.
    """

    maximum: Float[Array, "kv_splits kv_heads rows group"]
    total: Float[Array, "kv_splits kv_heads rows group"]
    weighted: Float[Array, "kv_splits kv_heads rows group head_dim"]


def empty_state(kv_splits: int, query_shape: tuple[int, ...]) -> SoftmaxState:
    shape = (kv_splits, *query_shape)
    return SoftmaxState(
        jnp.full(shape[:-1], -jnp.inf, jnp.float32), jnp.zeros(shape[:-1], jnp.float32), jnp.zeros(shape, jnp.float32)
    )


def score_scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)


def reference_point(maximum: Array) -> Array:
    """What to subtract from scores: their maximum, or zero for a row that has seen no key (-inf - -inf is NaN)."""
    return jnp.where(maximum == -jnp.inf, 0.0, maximum)


def absorb(
    maximum: Float[Array, "*rows"], total: Float[Array, "*rows"], scores: Float[Array, "*rows keys"]
) -> tuple[Array, Array, Array, Array]:
    """One step of online softmax: the new maximum and total, the keys' weights, and the decay of older sums."""
    new_maximum = jnp.maximum(maximum, scores.max(-1))
    reference = reference_point(new_maximum)
    weights, decay = jnp.exp2(scores - reference[..., None]), jnp.exp2(maximum - reference)
    return new_maximum, decay * total + weights.sum(-1), weights, decay[..., None]


def merge(state: SoftmaxState) -> SoftmaxState:
    """Joins all KV splits into one."""
    if state.maximum.shape[0] == 1:
        return state
    maximum = state.maximum.max(0, keepdims=True)
    decay = jnp.exp2(state.maximum - reference_point(maximum))
    total, weighted = decay * state.total, decay[..., None] * state.weighted
    return SoftmaxState(maximum, total.sum(0, keepdims=True), weighted.sum(0, keepdims=True))


def finish(state: SoftmaxState) -> Float[Array, "kv_heads rows group head_dim"]:
    """The attention output. A row that saw no key gets zeros."""
    _, total, weighted = merge(state)
    return weighted[0] / jnp.where(total[0] == 0, 1.0, total[0])[..., None]
