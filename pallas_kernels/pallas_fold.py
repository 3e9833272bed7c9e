"""The fold as a Pallas-Triton kernel: one thread block for each line of work and KV head."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import quantised_kv
from pallas_kernels.blocks import BlockedBackend, check_head_size
from pallas_kernels.contract import FIRST_ROW, KV_SPLIT, ROW_COUNT, SPANS, Source, check_fold_shapes
from pallas_kernels.pallas_matmul import exact_dot, grouped_matmul
from pallas_kernels.state import SoftmaxState, absorb, score_scale

Ref = Any
Carry = tuple[Array, Array, Array]


@dataclass(frozen=True)
class PallasBackend(BlockedBackend):
    name: str = "pallas"

    def fold(
        self,
        state: SoftmaxState,
        queries: Float[Array, "kv_heads rows group head_dim"],
        sources: Sequence[Source],
        work: Int[Array, "lines fields"],
    ) -> SoftmaxState:
        heads, rows, group, head_dim = queries.shape
        check_head_size(self.name, head_dim)
        check_fold_shapes(state, queries, sources, work)
        flat = SoftmaxState(*(part.reshape(-1, heads, rows * group, *part.shape[4:]) for part in state))
        folded = pl.pallas_call(
            functools.partial(_kernel, group=group, tile=self.tile(rows, group)),
            out_shape=[jax.ShapeDtypeStruct(part.shape, part.dtype) for part in flat],
            grid=(work.shape[0], heads),
            input_output_aliases={0: 0, 1: 1, 2: 2},
            compiler_params=plt.CompilerParams(**self.launch_options(queries.dtype, sources)),
            interpret=self.interpret,
            name="fold_attention",
        )(flat, queries.reshape(heads, rows * group, head_dim), list(sources), work)
        return SoftmaxState(*(new.reshape(old.shape) for new, old in zip(folded, state, strict=True)))

    def grouped_matmul(
        self, tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        return grouped_matmul(tiles, weights, groups, self.interpret)


def _kernel(
    state_in: Sequence[Ref], queries: Ref, sources: Sequence[Source], work: Ref, *state_out: Ref, group: int, tile: int
) -> None:
    line, head = pl.program_id(0), pl.program_id(1)
    kv_split, first_row, row_count = (work[line, field] for field in (KV_SPLIT, FIRST_ROW, ROW_COUNT))

    @pl.when(row_count > 0)
    def _() -> None:
        tile_rows = pl.ds(first_row * group, tile)
        live = jnp.arange(tile) < row_count * group
        masks = (live, live, live[:, None])
        query_tile = plt.load(queries.at[head, tile_rows], mask=live[:, None], other=0.0)
        row_of_query = first_row + jnp.minimum(lax.div(jnp.arange(tile), group), row_count - 1)
        carry: Any = tuple(
            plt.load(ref.at[kv_split, head, tile_rows], mask=mask, other=0.0)
            for ref, mask in zip(state_in, masks, strict=True)
        )
        for index, source in enumerate(sources):
            first, end = work[line, SPANS + 2 * index], work[line, SPANS + 2 * index + 1]
            carry = _fold_span(carry, query_tile, row_of_query, source, head, first, end)
        for ref, value, mask in zip(state_out, carry, masks, strict=True):
            plt.store(ref.at[kv_split, head, tile_rows], value, mask=mask)


def _fold_span(
    carry: Carry,
    queries: Float[Array, "tile head_dim"],
    row_of_query: Int[Array, "tile"],
    source: Any,  # a Source of references
    head: Array,
    first: Array,
    end: Array,
) -> Carry:
    page_tokens, head_dim = source.pages.shape[-2:]
    order = None if source.mask is None else source.mask.order[row_of_query][:, None]

    def fold_page(index: Array, carry: Carry) -> Carry:
        maximum, total, weighted = carry
        tokens = index * page_tokens + jnp.arange(page_tokens)
        in_span = (tokens >= first) & (tokens < end)
        keys, values = (_read(source, index, jnp.int32(half), head, in_span, queries.dtype) for half in (0, 1))
        visible = in_span[None, :]
        if source.mask is not None:
            window = pl.ds(index * page_tokens, page_tokens)
            visible &= (source.mask.enter[window][None, :] <= order) & (order < source.mask.leave[window][None, :])
        scores = jnp.where(visible, exact_dot(queries, keys, trans_b=True) * score_scale(head_dim), -jnp.inf)
        maximum, total, weights, decay = absorb(maximum, total, scores)
        return maximum, total, decay * weighted + exact_dot(weights.astype(values.dtype), values)

    first_page = lax.div(first, page_tokens)
    end_page = jnp.where(end > first, lax.div(end + page_tokens - 1, page_tokens), first_page)
    return lax.fori_loop(first_page, end_page, fold_page, carry)


def _read(
    source: Any, index: Array, half: Array, head: Array, in_span: Bool[Array, "page_tokens"], dtype: Any
) -> Float[Array, "page_tokens head_dim"]:
    page_tokens = source.pages.shape[-2]

    def as_floats(bits: Array) -> Array:
        return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)

    def rows(place: Array, count: int) -> Array:
        return source.pages[lax.div(place, page_tokens), half, head, pl.ds(lax.rem(place, page_tokens), count)]

    page = index if source.page_table is None else source.page_table[index]
    if source.scales is None:
        return as_floats(plt.load(source.pages.at[page, half, head], mask=in_span[:, None], other=0))
    # In float32, so that a value is rounded once: `step * code` spans the whole range, and can overflow a float16.
    low, step = (
        as_floats(rows(source.scales[index] + row, 1)).astype(jnp.float32) for row in range(quantised_kv.SCALE_ROWS)
    )
    return quantised_kv.decode(rows(page, quantised_kv.code_rows(page_tokens, dtype)), low, step).astype(dtype)
