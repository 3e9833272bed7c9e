"""The small parts of a decoder. Activations are float32; only a matmul's inputs take the weights' dtype."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from specstream_jax.models.matmul import matmul


class Linear(nnx.Module):
    def __init__(self, weight: Float[Array, "out in"], bias: Float[Array, "out"] | None = None) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        y = matmul(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, "size"], eps: float) -> None:
        self.scale, self.eps = nnx.Param(scale), eps

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.scale[...]


def swiglu(gate_up: Float[Array, "*rows 2*inner"]) -> Float[Array, "*rows inner"]:
    gate, up = jnp.split(gate_up, 2, -1)
    return jax.nn.silu(gate) * up


class MLP(nnx.Module):
    def __init__(self, gate_up: Float[Array, "2*inner hidden"], down: Float[Array, "hidden inner"]) -> None:
        self.gate_up, self.down = Linear(gate_up), Linear(down)

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return self.down(swiglu(self.gate_up(x)))
