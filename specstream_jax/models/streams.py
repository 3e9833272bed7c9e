"""The parts of speculative streams outside the layers: their start, and the early exit that prunes before it."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specstream_jax.models.decoder import Vocabulary
from specstream_jax.models.layers import LowRank
from specstream_jax.models.residual import Hidden


class StreamEnds(nnx.Module):
    def __init__(self, vocabulary: Vocabulary, weights: Mapping[str, Array]) -> None:
        self.norm = vocabulary.norm
        self.embeddings, self.exit_gate = nnx.Param(weights["embeddings"]), nnx.Param(weights["exit_gate"])
        self.exit_adapter = LowRank(weights["exit_a"], weights["exit_b"])

    def start(self, hidden: Hidden, streams: Int[Array, "rows"]) -> Hidden:
        """Each row as the stream of that number, where 0 is the main stream."""
        return hidden + jnp.pad(self.embeddings[...], ((1, 0), (0, 0)))[streams]

    def exit_early(self, hidden: Hidden) -> Float[Array, "rows hidden"]:
        """From the main stream below the streams' layers, an estimate of what the head will be given."""
        normal = self.norm(hidden)
        return normal * self.exit_gate[...] + self.exit_adapter(normal)
