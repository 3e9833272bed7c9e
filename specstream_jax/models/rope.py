"""Rotary position embedding and its ways of stretching to longer contexts."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from checkpoints_convert import Rope


def frequencies(rope: Rope, rotary_dim: int, max_context: int) -> Float[np.ndarray, "half"]:
    """Radians for each position. In float32 as in training, since a long position magnifies the last bit."""
    theta = rope.theta
    if rope.kind == "dynamic" and max_context > rope.original_length:
        # The reference takes the running batch's length. A fixed one keeps a request independent of the others.
        stretch = rope.factor * max_context / rope.original_length - rope.factor + 1
        theta *= stretch ** (rotary_dim / (rotary_dim - 2))
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    plain = 1 / (np.float64(np.float32(theta)) ** exponents).astype(np.float32)
    slowed = _slowed_share(rope, plain, rotary_dim)
    return (plain / rope.factor * slowed + plain * (1 - slowed)).astype(np.float32)


def _slowed_share(rope: Rope, plain: np.ndarray, rotary_dim: int) -> np.ndarray | float:
    """How far each frequency is divided by the factor: slow ones fully, fast ones not at all."""
    if rope.kind == "llama3":
        turns = rope.original_length * plain / (2 * math.pi)
        return np.clip((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    if rope.kind == "yarn":
        first, last = (
            rotary_dim * math.log(rope.original_length / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        return np.clip((np.arange(len(plain), dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    return float(rope.kind == "linear")


def rotate(
    heads: Float[Array, "rows heads head_dim"], positions: Int[Array, "rows"], rope: Rope, size: int, max_context: int
) -> Float[Array, "rows heads head_dim"]:
    """The first `size` dimensions of each head."""
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies(rope, size, max_context)
    cos, sin = jnp.cos(angles) * rope.attention_factor, jnp.sin(angles) * rope.attention_factor
    low, high = jnp.split(heads[..., :size], 2, -1)
    unrotated = [heads[..., size:]] if size < heads.shape[-1] else []
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, *unrotated], -1)
