"""A mixture of experts. Each device holds its share of every expert, so no token travels between devices."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from checkpoints_convert import Experts
from pallas_kernels import sort_into_tiles
from specstream_jax.models.layers import Linear, swiglu

GroupedMatmul = Callable[[Array, Array, Array], Array]  # as `Backend.grouped_matmul`


class MixtureOfExperts(nnx.Module):
    def __init__(self, experts: Experts, weights: Mapping[str, Array], matmuls: GroupedMatmul) -> None:
        self.experts, self.matmuls = experts, matmuls
        self.router = Linear(weights["router"])
        self.gate_up, self.down = nnx.Param(weights["gate_up"]), nnx.Param(weights["down"])

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        experts, gate_up, down = self.experts, self.gate_up[...], self.down[...]
        shares, chosen = lax.top_k(jax.nn.softmax(self.router(x)), experts.per_token)
        if experts.normalize:
            shares /= shares.sum(-1, keepdims=True)
        groups, members, places = sort_into_tiles(chosen.ravel(), experts.count)
        tiles = x.astype(gate_up.dtype)[members // experts.per_token]
        inner = swiglu(self.matmuls(tiles, gate_up, groups)).astype(down.dtype)
        outputs = self.matmuls(inner, down, groups).reshape(-1, x.shape[1])
        return jnp.sum(outputs[places.reshape(chosen.shape)] * shares[..., None], 1)
