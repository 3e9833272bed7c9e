"""A checkpoint's multi-token-prediction head: a model of one layer, whose input comes from its target."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.runtime import AXIS
from specstream_jax.models.decoder import Vocabulary
from specstream_jax.models.layers import Linear, RMSNorm
from specstream_jax.models.residual import Hidden
from specstream_jax.models.sharded_config import ShardedConfig


def mtp_model(target: ShardedConfig) -> ShardedConfig:
    return dataclasses.replace(target, config=target.config.mtp_config(), is_mtp_head=True)


class MtpInput(nnx.Module):
    """Takes the embedding's place."""

    def __init__(self, head: ShardedConfig, weights: Mapping[str, Any]) -> None:
        config, self.model = head.config, head
        self.vocabulary = Vocabulary(head, weights)
        self.target_norm = RMSNorm.of(config, weights["target_norm"])
        self.own_norm = RMSNorm.of(config, weights["final_norm"])
        self.embedding_norm = RMSNorm.of(config, weights["embedding_norm"])
        self.hidden_norm = RMSNorm.of(config, weights["hidden_norm"])
        self.fc = Linear(weights["fc"])

    def __call__(self, tokens: Int[Array, "rows"], hidden: Hidden, from_target: Bool[Array, "rows"]) -> Hidden:
        """Each row has a state from before a final norm, the target's or the head's own, and the token after it."""
        normal = jnp.where(from_target[:, None], self.target_norm(hidden), self.own_norm(hidden))
        embedded = self.embedding_norm(self.vocabulary.embed(tokens))
        started = self.fc(jnp.concatenate([embedded, self.hidden_norm(normal)], 1))
        if self.model.devices.count > 1:
            started = lax.all_gather(started, AXIS, axis=1, tiled=True)
        return started[:, : hidden.shape[1]]
