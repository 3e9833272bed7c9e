"""The decoder, on one device's share of the weights. Attention itself is left to the caller, who knows where KV is."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from checkpoints_convert import ModelConfig
from pallas_kernels import quantised
from pallas_kernels.runtime import AXIS
from specstream_jax.models.experts import GroupedMatmul
from specstream_jax.models.layers import Linear, Matrix, RMSNorm, held, parts_of
from specstream_jax.models.matmul import matmul
from specstream_jax.models.residual import FeedForward, Hidden, add_branch, scaled, sum_over_devices
from specstream_jax.models.rope import rotate
from specstream_jax.models.sharded_config import ShardedConfig


class DecoderLayer(nnx.Module):
    def __init__(self, model: ShardedConfig, weights: Mapping[str, Any], matmuls: GroupedMatmul) -> None:
        config, self.model = model.config, model
        self.attention_norm = RMSNorm.of(config, weights["attention_norm"])
        self.qkv = Linear.named("qkv", weights)
        self.q_norm = RMSNorm.of(config, weights["q_norm"]) if config.qk_norm else None
        self.k_norm = RMSNorm.of(config, weights["k_norm"]) if config.qk_norm else None
        self.rotates = nnx.data(weights["rotates"] if config.layers_without_rope else None)
        self.output_gate = Linear(weights["output_gate"]) if config.gated_attention else None
        self.output = Linear.named("output", weights, model.devices.count > 1)
        self.feed_forward = FeedForward(model, weights, matmuls)

    def before_attention(
        self, hidden: Hidden, positions: Int[Array, "rows"]
    ) -> tuple[Float[Array, "kv_heads rows group head_dim"], Float[Array, "rows 2 kv_heads head_dim"]]:
        model, config, rows = self.model, self.model.config, len(hidden)
        heads = self.qkv(self.attention_norm(hidden)).reshape(rows, -1, config.head_dim)
        query_heads = model.kv_heads * model.group
        rotating, values = jnp.split(heads, [query_heads + model.kv_heads], 1)
        if self.q_norm and self.k_norm:  # as one norm, which is one kernel
            is_query = jnp.arange(rotating.shape[1])[:, None] < query_heads
            rotating = self.q_norm.unscaled(rotating) * jnp.where(
                is_query, self.q_norm.scale[...], self.k_norm.scale[...]
            )
        parts = jnp.split(rotating, [query_heads], 1)
        queries, keys = (self._rotated(part, positions) for part in parts)
        if config.multipliers.attention is not None:  # Attention itself divides by the root of the head's size.
            queries *= config.attention_scale * config.head_dim**0.5
        queries = queries.reshape(rows, model.kv_heads, model.group, -1).swapaxes(0, 1)
        return queries.astype(model.dtype), _contained(keys, values, model.dtype)

    def after_attention(self, hidden: Hidden, attended: Float[Array, "kv_heads rows group head_dim"]) -> Hidden:
        """`hidden` is what `before_attention` got. The gate is computed from it here, so no program hands that on."""
        heads = attended.swapaxes(0, 1).reshape(len(hidden), -1)
        if self.output_gate:
            heads *= jax.nn.sigmoid(self.output_gate(self.attention_norm(hidden)))
        return self.feed_forward(add_branch(hidden, self.output(heads), self.model))

    def _rotated(
        self, heads: Float[Array, "rows heads head_dim"], positions: Int[Array, "rows"]
    ) -> Float[Array, "rows heads head_dim"]:
        config = self.model.config
        rotated = rotate(heads, positions, config.rope, config.rotary_dim, self.model.max_context)
        return rotated if self.rotates is None else jnp.where(self.rotates != 0, rotated, heads)


class Vocabulary(nnx.Module):
    """The two ends of the decoder: from tokens, and back to them."""

    def __init__(self, model: ShardedConfig, weights: Mapping[str, Any]) -> None:
        self.model = model
        self.embedding = held(weights["embedding"])
        self.norm = _final_norm(model.config, weights["final_norm"])
        self.head = Linear(weights["head"]) if "head" in weights else None  # if tied, so that one Param serves both

    def embed(self, tokens: Int[Array, "rows"]) -> Hidden:
        """A token past the table, which a target with more rows may show its draft, gives zeros."""
        rows = self._look_up(parts_of(self.embedding)[0], tokens, self.model.host_embedding)
        return scaled(rows, self.model.config.multipliers.embedding)

    def head_rows(self, tokens: Int[Array, "rows"]) -> Hidden:
        """What gives these tokens' logits, from a normalised hidden state."""
        return self._look_up(parts_of(self.head.weight if self.head else self.embedding)[0], tokens)

    def logits(self, hidden: Hidden) -> Float[Array, "rows vocab"]:
        normal = self.norm(hidden)
        logits = self.head(normal) if self.head else matmul(normal, parts_of(self.embedding)[0])
        if self.model.devices.count > 1:
            logits = lax.all_gather(logits, AXIS, axis=1, tiled=True)
        return logits[:, : self.model.config.vocab_size]

    def _look_up(self, table: Matrix, tokens: Int[Array, "rows"], on_host: bool = False) -> Hidden:
        devices, count = self.model.devices, table.shape[0]
        rows = tokens - lax.axis_index(AXIS) * count if devices.count > 1 else tokens
        here = (rows >= 0) & (rows < count)
        if isinstance(table, quantised.Packed):
            found = quantised.look_up(table, rows)
        elif on_host:
            from pallas_kernels.host_rows import read_host_rows

            found = read_host_rows(table, rows, interpret=devices.platform != "gpu")
        else:
            found = table.at[rows].get(mode="clip")
        return sum_over_devices(jnp.where(here[:, None], found.astype(jnp.float32), 0), self.model)


def _final_norm(config: ModelConfig, weight: Float[Array, "hidden"]) -> RMSNorm:
    """It takes in the logits' multiplier, so that every product with the head's rows is a true logit."""
    norm = RMSNorm.of(config, weight)
    return RMSNorm(scaled(norm.scale[...], config.multipliers.logits), norm.eps)


def _contained(
    keys: Float[Array, "rows kv_heads head_dim"], values: Float[Array, "rows kv_heads head_dim"], dtype: str
) -> Float[Array, "rows 2 kv_heads head_dim"]:
    """In `dtype`, with any overflow of a value moved into its key.

    A row that must not see a draft gives its value a weight of zero, and zero times infinity is NaN. A key's score is
    replaced instead, so a NaN there reaches exactly the rows that see the token, as in plain decoding.
    """
    finite = jnp.abs(values) <= float(jnp.finfo(dtype).max)
    return jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], 1).astype(dtype)
