"""The convolution and the recurrence over one sequence from its start, in a form that can be differentiated."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.delta_net import closed_form
from pallas_kernels.delta_net.closed_form import Block, Products, State, Steps, Values
from pallas_kernels.delta_net.contract import Sizes, Tokens
from pallas_kernels.delta_net.recurrence import Gate, Mixed, tokens_of

_BLOCK_ROWS = 64  # a gradient keeps one state for each block

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def whole_sequence(
    sizes: Sizes, convolution: Float[Array, "taps channels"], mixed: Mixed, log_decay: Gate, beta: Gate
) -> Float[Array, "num_tokens value_heads value_dim"]:
    length, heads = len(mixed), sizes.value_heads
    size = min(_BLOCK_ROWS, length)
    padded = jnp.pad(mixed.astype(sizes.dtype), ((sizes.taps - 1, 0), (0, 0)))
    convolved = sum(weight * padded[tap : tap + length] for tap, weight in enumerate(convolution))

    def in_blocks(array: Array) -> Float[Array, "blocks value_heads block ..."]:
        whole = jnp.pad(array, [(0, -length % size)] + [(0, 0)] * (array.ndim - 1))
        return whole.reshape(-1, size, *array.shape[1:]).swapaxes(1, 2).repeat(heads // array.shape[1], 1)

    blocks = jax.tree.map(in_blocks, tokens_of(sizes, jnp.asarray(convolved), log_decay, beta))
    start = jnp.zeros((heads, sizes.key_dim, sizes.value_dim), jnp.float32)
    _, outputs = lax.scan(jax.checkpoint(jax.vmap(_take_block)), start, blocks)
    return outputs.swapaxes(1, 2).reshape(-1, heads, sizes.value_dim)[:length]


def _take_block(state: State, tokens: Tokens) -> tuple[State, Values]:
    """Of one head."""
    queries, keys, *others = tokens
    block, visible = Block(*others), jnp.tri(len(keys), dtype=bool)
    with_keys, with_state = (Products(_dot(keys, matrix), _dot(queries, matrix)) for matrix in (keys.T, state))
    recalled = closed_form.nothing_recalled(block, visible)
    outputs, updates = closed_form.solve(_dot, block, recalled, with_keys, with_state, visible)
    return closed_form.advance(_dot, state, keys, Steps(updates, block.log_decay)), outputs
