"""The small parts of a decoder. Activations are float32; only a matmul's inputs take the weights' dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from checkpoints_convert import ModelConfig
from pallas_kernels.quantised import Packed
from pallas_kernels.runtime import AXIS
from specstream_jax.models.matmul import matmul

Matrix = Array | Packed
Fused = Matrix | tuple[Matrix, ...]  # several where they are not quantised alike. Their outputs follow each other


def held(weight: Fused) -> Any:
    """As a module's attribute. A plain matrix is a Param; a quantised one cannot be learned, and is only data."""

    def one(matrix: Matrix) -> Any:
        return matrix if isinstance(matrix, Packed) else nnx.Param(matrix)

    return nnx.data(tuple(map(one, weight)) if isinstance(weight, tuple) else one(weight))


def parts_of(attribute: Any) -> tuple[Matrix, ...]:
    """The matrices of what `held` gave."""
    parts = attribute if isinstance(attribute, tuple) else (attribute,)
    return tuple(part[...] if isinstance(part, nnx.Variable) else part for part in parts)


def inputs_for(weight: Fused, x: Float[Array, "*rows in"], split_inputs: bool) -> Float[Array, "*rows inputs"]:
    """Where devices have `split_inputs`, each one's piece of a reordered matrix multiplies inputs of all."""
    if split_inputs and isinstance(weight, Packed) and weight.layout.form.reordered:
        return lax.all_gather(x.astype(weight.dtype), AXIS, axis=x.ndim - 1, tiled=True)
    return x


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
        self,
        weight: Fused,
        bias: Float[Array, "out"] | None = None,
        adapters: Sequence[LowRank] = (),
        split_inputs: bool = False,
    ) -> None:
        self.weight, self.adapters = held(weight), nnx.List(adapters)
        self.split_inputs = split_inputs
        self.bias = None if bias is None else nnx.Param(bias)

    @classmethod
    def named(cls, name: str, weights: Mapping[str, Any], split_inputs: bool = False) -> "Linear":
        """With whichever of a bias, an adapter for all rows and one for the streams' rows `weights` holds."""
        adapters = [
            LowRank(weights[f"{kind}_{name}_a"], weights[f"{kind}_{name}_b"], weights.get(f"{kind}_rows"))
            for kind in ("main", "stream")
            if f"{kind}_{name}_a" in weights
        ]
        return cls(weights[name], weights.get(f"{name}_bias"), adapters, split_inputs)

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        inputs = inputs_for(self.weight, x, self.split_inputs)
        y = jnp.concatenate([matmul(inputs, part) for part in parts_of(self.weight)], -1)
        for adapter in self.adapters:
            y += adapter(x)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, "size"], eps: float) -> None:
        self.scale, self.eps = nnx.Param(scale), eps

    @classmethod
    def of(cls, config: ModelConfig, weight: Float[Array, "size"]) -> "RMSNorm":
        """In 16 bits, 1 + w would lose most of a small w."""
        return cls(1 + weight.astype(jnp.float32) if config.zero_centred_norms else weight, config.norm_eps)

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return self.unscaled(x) * self.scale[...]

    def unscaled(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps)


def swiglu(gate_up: Float[Array, "*rows 2*inner"]) -> Float[Array, "*rows inner"]:
    gate, up = jnp.split(gate_up, 2, -1)
    return jax.nn.silu(gate) * up


class MLP(nnx.Module):
    def __init__(self, weights: Mapping[str, Any], split: bool, prefix: str = "") -> None:
        """It is `split` if several devices share it."""
        self.gate_up = Linear.named(f"{prefix}gate_up", weights)
        self.down = Linear.named(f"{prefix}down", weights, split)

    def __call__(self, x: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        return self.down(swiglu(self.gate_up(x)))
