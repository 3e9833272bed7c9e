"""The fold as plain XLA loops, which take the lines in turn: the fast path on a CPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import coarse
from pallas_kernels.contract import FIRST_ROW, LANE, ROW_COUNT, SPANS, Source, Tiling
from pallas_kernels.state import SoftmaxState, absorb, score_scale

# A line costs as much as its tile, so the short lines of a batch get a small tile and a prefill a large one.
SMALL_TILE, LARGE_TILE = 8, 64

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@dataclass(frozen=True)
class XlaBackend:
    name: str = "xla"

    def tiling(self, rows: int, group: int, segments: int) -> Tiling:
        return Tiling(min(rows, LARGE_TILE), 1, min(rows, -(-rows // LARGE_TILE) + segments - 1))

    def fold(
        self,
        state: SoftmaxState,
        queries: Float[Array, "kv_heads rows group head_dim"],
        sources: Sequence[Source],
        work: Int[Array, "lines fields"],
    ) -> SoftmaxState:
        rows, counts, smaller_tile = queries.shape[1], work[:, ROW_COUNT], 0
        wide_queries = queries.astype(jnp.float32)  # on a CPU, small dots are faster in float32

        def fold_nth(nth: Array, state: SoftmaxState, lines: Array, tile: int) -> SoftmaxState:
            return _fold_line(state, wide_queries, queries.dtype, sources, _at(work, _at(lines, nth)), tile)

        for tile in sorted({min(rows, SMALL_TILE), min(rows, LARGE_TILE)}):
            chosen = (counts > smaller_tile) & (counts <= tile)
            (lines,) = jnp.nonzero(chosen, size=len(counts))
            state = lax.fori_loop(0, chosen.sum(), functools.partial(fold_nth, lines=lines, tile=tile), state)
            smaller_tile = tile
        return state

    def grouped_matmul(
        self, tiles: Float[Array, "tiles tile in"], weights: Float[Array, "groups out in"], groups: Int[Array, "tiles"]
    ) -> Float[Array, "tiles tile out"]:
        def multiply(index: Array, products: Array) -> Array:
            left, right = _matrix(tiles, index), _matrix(weights, _at(groups, index))
            product = _einsum("ri,oi->ro", left, right, preferred_element_type=jnp.float32)
            return lax.dynamic_update_index_in_dim(products, product, index, 0, allow_negative_indices=False)

        products = jnp.zeros((*tiles.shape[:2], weights.shape[1]), jnp.float32)
        return lax.fori_loop(0, (groups >= 0).sum(), multiply, products)


def _fold_line(
    state: SoftmaxState,
    queries: Float[Array, "kv_heads rows group head_dim"],
    kv_dtype: Any,
    sources: Sequence[Source],
    line: Int[Array, "fields"],
    tile: int,
) -> SoftmaxState:
    heads, all_rows, _, head_dim = queries.shape
    start = jnp.minimum(line[FIRST_ROW], all_rows - tile)
    rows = start + jnp.arange(tile)
    query_tile = _slice(queries, (0, start), (heads, tile))

    def corner(part: Array) -> tuple[Any, ...]:
        return (line[LANE], 0, start) + (0,) * (part.ndim - 3)

    def fold_page(index: Array, carry: SoftmaxState, source: Source, first: Array, end: Array) -> SoftmaxState:
        page_tokens = source.pages.shape[-2]
        tokens = index * page_tokens + jnp.arange(page_tokens)
        visible = in_span = (tokens >= first) & (tokens < end)
        keys, values = (_read(source, index, half, kv_dtype) for half in (0, 1))
        if source.mask is not None:
            order = _slice(source.mask.order, (start,), (tile,))[:, None, None]
            enter, leave = (_slice(edge, (index * page_tokens,), (page_tokens,)) for edge in source.mask[1:])
            visible = in_span & (enter <= order) & (order < leave)
        scores = _einsum("hrgd,htd->hrgt", query_tile, keys) * score_scale(head_dim)
        maximum, total, weights, decay = absorb(carry.maximum, carry.total, jnp.where(visible, scores, -jnp.inf))
        values = jnp.where(in_span[:, None], values, 0)  # a weight of zero does not silence a NaN
        return SoftmaxState(maximum, total, decay * carry.weighted + _einsum("hrgt,htd->hrgd", weights, values))

    before = after = SoftmaxState(*(_slice(part, (line[LANE], 0, start), (1, heads, tile))[0] for part in state))
    for index, source in enumerate(sources):
        first, end, page_tokens = line[SPANS + 2 * index], line[SPANS + 2 * index + 1], source.pages.shape[-2]
        end_page = jnp.where(end > first, lax.div(end + page_tokens - 1, page_tokens), 0)
        body = functools.partial(fold_page, source=source, first=first, end=end)
        after = lax.fori_loop(lax.div(first, page_tokens), end_page, body, after)

    live = (rows >= line[FIRST_ROW]) & (rows < line[FIRST_ROW] + line[ROW_COUNT])
    kept = (
        jnp.where(live.reshape(-1, *[1] * (new.ndim - 2)), new, old) for new, old in zip(after, before, strict=True)
    )
    return SoftmaxState(
        *(
            lax.dynamic_update_slice(part, new[None], corner(part), allow_negative_indices=False)
            for part, new in zip(state, kept, strict=True)
        )
    )


def _read(source: Source, index: Array, half: int, dtype: Any) -> Float[Array, "kv_heads page_tokens head_dim"]:
    heads, page_tokens = source.pages.shape[2:4]

    def as_floats(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)

    def rows(place: Array, count: int) -> Array:
        corner = (lax.div(place, page_tokens), half, 0, lax.rem(place, page_tokens))
        return _slice(source.pages, corner, (1, 1, heads, count))[0, 0]

    page = index if source.page_table is None else _at(source.page_table, index)
    if source.scales is None:
        return as_floats(_slice(source.pages, (page, half), (1, 1))[0, 0])
    # Apart, or XLA computes the slices' bounds again for every value and uses no vector instructions.
    words, scales = lax.optimization_barrier(
        (rows(page, coarse.code_rows(page_tokens, dtype)), as_floats(rows(_at(source.scales, index), 2)))
    )
    return coarse.decode(words, scales[:, :1], scales[:, 1:])


def _slice(array: Array, starts: tuple[Any, ...], sizes: tuple[int, ...]) -> Array:
    """Along the leading axes. Ruling out negative starts spares the compiler a small kernel for each."""
    rest = array.shape[len(sizes) :]
    return lax.dynamic_slice(array, starts + (0,) * len(rest), sizes + rest, allow_negative_indices=False)


def _at(array: Array, index: Array) -> Array:
    return _slice(array, (index,), (1,))[0]


def _matrix(stack: Array, index: Array) -> Array:
    """As `_at`, in a loop. XLA's CPU backend widens a whole array of 16-bit floats to slice it, so this slices bits."""
    stack, index = lax.optimization_barrier((stack, index))  # or the cast leaves the loop, and becomes a copy
    bits = lax.bitcast_convert_type(stack, f"uint{8 * stack.dtype.itemsize}")
    return lax.bitcast_convert_type(_at(bits, index), stack.dtype)
