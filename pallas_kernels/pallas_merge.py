"""Joins each query row's KV splits, as a Pallas-Triton kernel: one thread block for each row and KV head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from pallas_kernels.contract import MERGE_FIELDS
from pallas_kernels.state import SoftmaxState, normalised, nothing_seen, reference_point

Ref = Any
Carry = tuple[Array, Array, Array]

_STEP_VALUES = 4096  # that a thread block loads at once, where rows have many splits


def merge_splits(
    state: SoftmaxState, merges: Int[Array, "rows fields"], dtype: Any, few_splits: bool, interpret: bool
) -> Float[Array, "rows kv_heads group head_dim"]:
    """It reads only the state rows that the table names."""
    heads, _, group, head_dim = state.weighted.shape
    members = pl.next_power_of_2(group)
    step = 2 if few_splits else max(2, _STEP_VALUES // (members * head_dim))
    # Flat, since a slice of a padded group must start at a computed place to be allowed past the end of its axis.
    flat = pl.pallas_call(
        functools.partial(_kernel, members=members, step=step),
        out_shape=jax.ShapeDtypeStruct((len(merges) * heads * group, head_dim), dtype),
        grid=(len(merges), heads),
        compiler_params=plt.CompilerParams(num_warps=2 if few_splits else 4, num_stages=1),
        interpret=interpret,
        name="merge_splits",
    )(state, merges)
    return flat.reshape(len(merges), heads, group, head_dim)


def _kernel(state: SoftmaxState, merges: Ref, output: Ref, *, members: int, step: int) -> None:
    """`members` is the group's size, padded as Triton needs."""
    row = pl.program_id(0)
    head = pl.program_id(1)
    first, stride, count = (merges[row, field] for field in range(MERGE_FIELDS))
    heads, _, group, head_dim = state.weighted.shape
    real = jnp.arange(members) < group
    member = jnp.minimum(jnp.arange(members), group - 1)

    def add_splits(index: Array, carry: Carry) -> Carry:
        maximum, total, weighted = carry
        splits = index * step + jnp.arange(step)
        rows = first + jnp.minimum(splits, count - 1) * stride  # past the last split, that one again, with no share
        place = (head, rows[:, None], member[None, :])
        maxima = jnp.where((splits < count)[:, None], state.maximum[place], -jnp.inf)
        totals = state.total[place]
        sums = state.weighted[head, rows[:, None, None], member[None, :, None], jnp.arange(head_dim)[None, None, :]]
        new_maximum = jnp.maximum(maximum, maxima.max(0))
        reference = reference_point(new_maximum)
        shares = jnp.exp2(maxima - reference)
        decay = jnp.exp2(maximum - reference)
        total = decay * total + (shares * totals).sum(0)
        weighted = decay[:, None] * weighted + (shares[..., None] * sums).sum(0)
        return new_maximum, total, weighted

    _, total, weighted = lax.fori_loop(
        0, lax.div(count + step - 1, step), add_splits, nothing_seen((members, head_dim))
    )
    result = normalised(total, weighted).astype(output.dtype)
    plt.store(output.at[pl.ds((row * heads + head) * group, members)], result, mask=real[:, None])
