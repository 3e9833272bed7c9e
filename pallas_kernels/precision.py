"""Keeps a product of float32 values in float32, which a GPU would round to TF32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def exact_precision(operand: Array) -> lax.Precision | None:
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None
