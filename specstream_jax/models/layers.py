"""The small parts of a decoder. Activations are float32; only a matmul's inputs take the weights' dtype."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from specstream_jax.models.matmul import matmul


class LowRank(nnx.Module):
    """An adapter's `b @ a`, on the chosen rows or else on all."""

    def __init__(
        self, a: Float[Array, "rank in"], b: Float[Array, "out rank"], rows: Bool[Array, "rows"] | None = None
    ) -> None:
        self.a, self.b, self.rows = nnx.Param(a), nnx.Param(b), nnx.data(rows)

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        # Or XLA joins this product with the adapted one, and copies the whole matrix to do so.
        inner = matmul(lax.optimization_barrier(x), self.a[...])
        return matmul(inner if self.rows is None else jnp.where(self.rows[:, None], inner, 0), self.b[...])


class Linear(nnx.Module):
    def __init__(
        self, weight: Float[Array, "out in"], bias: Float[Array, "out"] | None = None, adapters: Sequence[LowRank] = ()
    ) -> None:
        self.weight, self.adapters = nnx.Param(weight), nnx.List(adapters)
        self.bias = None if bias is None else nnx.Param(bias)

    @classmethod
    def named(cls, name: str, weights: Mapping[str, Array]) -> "Linear":
        """With whichever of a bias, an adapter for all rows and one for the streams' rows `weights` holds."""
        adapters = [
            LowRank(weights[f"{kind}_{name}_a"], weights[f"{kind}_{name}_b"], weights.get(f"{kind}_rows"))
            for kind in ("main", "stream")
            if f"{kind}_{name}_a" in weights
        ]
        return cls(weights[name], weights.get(f"{name}_bias"), adapters)

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        y = matmul(x, self.weight[...])
        for adapter in self.adapters:
            y += adapter(x)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, "size"], eps: float) -> None:
        self.scale, self.eps = nnx.Param(scale), eps

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return self.unscaled(x) * self.scale[...]

    def unscaled(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps)


def swiglu(gate_up: Float[Array, "*rows 2*inner"]) -> Float[Array, "*rows inner"]:
    gate, up = jnp.split(gate_up, 2, -1)
    return jax.nn.silu(gate) * up


class MLP(nnx.Module):
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.gate_up, self.down = Linear.named("gate_up", weights), Linear.named("down", weights)

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return self.down(swiglu(self.gate_up(x)))
