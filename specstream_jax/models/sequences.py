"""Layers over whole sequences, with no cache, in plain JAX that can be differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import delta_net, exact_precision
from specstream_jax.models.decoder import DecoderLayer
from specstream_jax.models.delta_net import DeltaNetLayer
from specstream_jax.models.matmul import matmul

Sequences = Float[Array, "batch length hidden"]
Queries = Float[Array, "kv_heads rows group head_dim"]
KV = Float[Array, "tokens 2 kv_heads head_dim"]

_QUERY_BLOCK = 256  # rows whose scores exist at once


def through_layer(layer: DecoderLayer | DeltaNetLayer, sequences: Sequences) -> Sequences:
    """Each sequence starts at position 0."""
    batch, length, _ = sequences.shape
    hidden = lax.collapse(sequences, 0, 2)

    def apart(rows: Array, axis: int = 0) -> Array:
        return rows.reshape(*rows.shape[:axis], batch, length, *rows.shape[axis + 1 :])

    if isinstance(layer, DeltaNetLayer):
        assert layer.model.state_layout
        mixed, log_decay, beta, gate = layer.before_recurrence(hidden)
        recur = partial(delta_net.whole_sequence, layer.model.state_layout.sizes, layer.convolution[...])
        outputs = jax.vmap(recur)(apart(mixed), apart(log_decay), apart(beta))
        return apart(layer.after_recurrence(hidden, lax.collapse(outputs, 0, 2), gate))
    queries, kv = layer.before_attention(hidden, jnp.tile(jnp.arange(length), batch))
    attended = jax.vmap(_attend_causally, (1, 0), 1)(apart(queries, 1), apart(kv))
    return apart(layer.after_attention(hidden, lax.collapse(attended, 1, 3)))


def attend(queries: Queries, kv: KV, visible: Bool[Array, "rows tokens"]) -> Queries:
    shares = jax.nn.softmax(masked_scores("hqgd,khd->hqgk", queries, kv[:, 0], visible[:, None]))
    return _einsum("hqgk,khd->hqgd", shares.astype(kv.dtype), kv[:, 1])


def masked_scores(pattern: str, queries: Array, keys: Array, visible: Array) -> Array:
    return jnp.where(visible, _einsum(pattern, queries, keys) * queries.shape[-1] ** -0.5, -jnp.inf)


def grouped_matmul(
    tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
) -> Float[Array, "tiles tile out"]:
    """As `Backend.grouped_matmul`, whose loop of unknown length has no gradient."""

    def multiply(inputs: tuple[Array, Array]) -> Array:
        return matmul(inputs[0], weights[inputs[1]])

    return lax.map(jax.checkpoint(multiply), (tiles, groups))


def _attend_causally(queries: Queries, kv: KV) -> Queries:
    """The gradient computes each block's scores again, so its memory too grows only with the length."""
    heads, length, *others = queries.shape
    blocks = -(-length // _QUERY_BLOCK)
    size = -(-length // blocks)
    padded = jnp.pad(queries, ((0, 0), (0, blocks * size - length), (0, 0), (0, 0)))

    def attend_block(inputs: tuple[Queries, Array]) -> Queries:
        block, rows = inputs
        return attend(block, kv, jnp.arange(length) <= rows[:, None])

    by_block = padded.reshape(heads, blocks, size, *others).swapaxes(0, 1)
    attended = lax.map(jax.checkpoint(attend_block), (by_block, jnp.arange(blocks * size).reshape(blocks, size)))
    return attended.swapaxes(0, 1).reshape(padded.shape)[:, :length]


def _einsum(pattern: str, left: Array, right: Array) -> Array:
    return jnp.einsum(pattern, left, right, precision=exact_precision(left), preferred_element_type=jnp.float32)
