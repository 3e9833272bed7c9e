"""A Gated DeltaNet layer. The convolution and the recurrence are left to the caller, who knows where the state is."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specstream_jax.models.experts import GroupedMatmul
from specstream_jax.models.layers import Linear, RMSNorm
from specstream_jax.models.residual import FeedForward, Hidden, add_branch
from specstream_jax.models.sharded_config import ShardedConfig

Values = Float[Array, "rows value_heads value_dim"]


class RecurrenceInputs(NamedTuple):
    mixed: Float[Array, "rows channels"]  # all queries, keys and values, before the convolution
    log_decay: Float[Array, "rows value_heads"]
    beta: Float[Array, "rows value_heads"]
    gate: Values  # for `after_recurrence`


class DeltaNetLayer(nnx.Module):
    def __init__(self, model: ShardedConfig, weights: Mapping[str, Any], matmuls: GroupedMatmul) -> None:
        config, self.model = model.config, model
        self.input_norm = RMSNorm.of(config, weights["attention_norm"])
        self.qkvz = Linear(weights["qkvz"])
        self.ab = Linear(weights["ab"])
        self.convolution = nnx.Param(weights["conv"])  # [taps, channels], for the caller
        self.a_log = nnx.Param(weights["a_log"])
        self.dt_bias = nnx.Param(weights["dt_bias"])
        self.output_norm = RMSNorm(weights["delta_norm"], config.norm_eps)  # the one norm that is never zero-centred
        self.output = Linear.named("output", weights, model.devices.count > 1)
        self.feed_forward = FeedForward(model, weights, matmuls)

    def before_recurrence(self, hidden: Hidden) -> RecurrenceInputs:
        sizes = self.model.delta_net
        assert sizes
        normal = self.input_norm(hidden)
        mixed, gate = jnp.split(self.qkvz(normal), [sizes.channels], 1)
        a, b = jnp.split(self.ab(normal), 2, 1)
        log_decay = -jnp.exp(self.a_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        return RecurrenceInputs(mixed, log_decay, jax.nn.sigmoid(b), gate.reshape(len(hidden), -1, sizes.value_dim))

    def after_recurrence(self, hidden: Hidden, outputs: Values, gate: Values) -> Hidden:
        gated = self.output_norm(outputs) * jax.nn.silu(gate)
        return self.feed_forward(add_branch(hidden, self.output(gated.reshape(len(hidden), -1)), self.model))


def recurrent_layers(model: ShardedConfig, block: Mapping[str, Any], matmuls: GroupedMatmul) -> list[DeltaNetLayer]:
    """Those that precede the block's attention layer, in order."""
    return [DeltaNetLayer(model, weights, matmuls) for weights in block.get("recurrent", ())]
