"""A mixture of experts. Each device holds its share of every expert, so no token travels between devices."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from checkpoints_convert import Experts
from pallas_kernels import quantised, sort_into_tiles
from specstream_jax.models.layers import MLP, Linear, Matrix, held, inputs_for, parts_of, swiglu

GroupedMatmul = Callable[[Array, Array, Array], Array]  # as `Backend.grouped_matmul`


class SharedExpert(nnx.Module):
    """One that every token passes, under a gate of its own."""

    def __init__(self, weights: Mapping[str, Any], split: bool) -> None:
        self.router = Linear(weights["shared_router"])
        self.mlp = MLP(weights, split, "shared_")

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return jax.nn.sigmoid(self.router(x)) * self.mlp(x)


class MixtureOfExperts(nnx.Module):
    def __init__(self, experts: Experts, weights: Mapping[str, Any], matmuls: GroupedMatmul, split: bool) -> None:
        """It is `split` if several devices share it."""
        self.experts, self.matmuls = experts, matmuls
        self.router = Linear(weights["router"])
        self.gate_up, self.down = held(weights["gate_up"]), held(weights["down"])
        self.split = split
        self.shared = SharedExpert(weights, split) if experts.shared_size else None

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        experts, gate_up, (down,) = self.experts, parts_of(self.gate_up), parts_of(self.down)
        shares, chosen = lax.top_k(jax.nn.softmax(self.router(x)), experts.per_token)
        if experts.normalize:
            shares /= shares.sum(-1, keepdims=True)
        groups, members, places = sort_into_tiles(chosen.ravel(), experts.count)
        tiles = x.astype(down.dtype)[members // experts.per_token]
        gated = jnp.concatenate([self._multiply(tiles, part, groups) for part in gate_up], -1)
        inner = inputs_for(down, swiglu(gated).astype(down.dtype), self.split)
        outputs = self._multiply(inner, down, groups).reshape(-1, x.shape[1])
        routed = jnp.sum(outputs[places.reshape(chosen.shape)] * shares[..., None], 1)
        return routed + self.shared(x) if self.shared else routed

    def _multiply(
        self, tiles: Float[Array, "tiles tile in"], weights: Matrix, groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        if isinstance(weights, quantised.Packed):
            return quantised.grouped_matmul(tiles, weights, groups)
        return self.matmuls(tiles, weights, groups)
