"""The residual stream, which every device holds whole, and the feed-forward branch that ends each kind of layer."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.runtime import AXIS
from specstream_jax.models.experts import GroupedMatmul, MixtureOfExperts
from specstream_jax.models.layers import MLP, RMSNorm
from specstream_jax.models.sharded_config import ShardedConfig

Hidden = Float[Array, "rows hidden"]


class FeedForward(nnx.Module):
    def __init__(self, model: ShardedConfig, weights: Mapping[str, Any], matmuls: GroupedMatmul) -> None:
        config, self.model = model.config, model
        split = model.devices.count > 1
        self.norm = RMSNorm.of(config, weights["mlp_norm"])
        self.mlp = MixtureOfExperts(config.experts, weights, matmuls, split) if config.experts else MLP(weights, split)

    def __call__(self, hidden: Hidden) -> Hidden:
        return add_branch(hidden, self.mlp(self.norm(hidden)), self.model)


def add_branch(hidden: Hidden, part: Hidden, model: ShardedConfig) -> Hidden:
    """`part` is this device's term of the branch's output."""
    return hidden + scaled(sum_over_devices(part, model), model.config.multipliers.residual)


def sum_over_devices(part: Hidden, model: ShardedConfig) -> Hidden:
    if model.devices.count == 1:
        return part
    # In the weights' dtype, because this traffic may share the link with the history.
    return lax.psum(part.astype(model.dtype), AXIS).astype(jnp.float32)


def scaled(x: Array, multiplier: float) -> Array:
    return x if multiplier == 1 else x.astype(jnp.float32) * multiplier
