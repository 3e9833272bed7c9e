"""The fold as plain XLA loops, which take the lines in turn: the fast path on a CPU."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import quantised_kv
from pallas_kernels.contract import FIRST_ROW, ROW_COUNT, SPANS, Heads, Queries, Source, Tiling, Work, check_fold_shapes
from pallas_kernels.cpu_sums import MOST_SUMS, joint_sums
from pallas_kernels.delta_net import xla as xla_delta
from pallas_kernels.delta_net.contract import Accepted, DeltaWork, Memory, Tokens
from pallas_kernels.state import SoftmaxState, absorb, normalised, nothing_seen, power, reference_point, score_scale

# A line costs as much as its tile, so the short lines of a batch get a small tile and a prefill a large one.
# Each tile has the longest line that it serves, in as many parts as that takes.
TILES = {8: 8, 32: 128, 256: 256}
# A step takes enough pages to be worth sharing among the cores, and few enough to stay in their caches.
_STEP_VALUES, _STEP_PAGES = 1 << 20, 8

Pages = Float[Array, "pages kv_heads page_tokens head_dim"]
Weights = Float[Array, "kv_heads rows group tokens"]

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class _Listed(NamedTuple):
    """The cells that a source has, in order of their logical pages, so that those of a span are neighbours."""

    entries: Int[Array, "cells"]  # each `page * kv_heads + head`
    before: Int[Array, "logical_pages+1"]  # how many belong to earlier pages


@dataclass(frozen=True)
class XlaBackend:
    name: str = "xla"
    most_sums: int = MOST_SUMS  # queries that are folded as joint sums. On a GPU those overflow shared memory

    def tiling(self, rows: int, heads: Heads, segments: int) -> Tiling:
        return Tiling(min(rows, max(TILES)), min(rows, -(-rows // max(TILES)) + segments - 1), state_rows=rows)

    def first_fold(self, state_rows: int, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        return self.fold(SoftmaxState(*nothing_seen(queries.shape)), queries, sources, work)

    def finish(
        self, state: SoftmaxState, merges: Int[Array, "rows fields"], dtype: Any
    ) -> Float[Array, "rows kv_heads group head_dim"]:
        return normalised(state.total, state.weighted).swapaxes(0, 1).astype(dtype)

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # traced once for all programs of one shape
    def fold(self, state: SoftmaxState, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        check_fold_shapes(state, queries, sources, work)
        rows, counts, shorter = queries.shape[1], work[:, ROW_COUNT], 0
        wide_queries = queries.astype(jnp.float32)  # on a CPU, small dots are faster in float32
        sources, work = _joined(sources, work)
        lists = [None if source.cells is None else _list_cells(source.cells) for source in sources]

        def fold_nth(nth: Array, state: SoftmaxState, chosen: Array, tile: int, parts: int) -> SoftmaxState:
            index = _at(chosen, nth)
            line, skipped = _at(work, lax.div(index, parts)), lax.rem(index, parts) * tile
            line = line.at[FIRST_ROW].add(skipped).at[ROW_COUNT].add(-skipped) if parts > 1 else line
            return _fold_line(state, wide_queries, queries.dtype, sources, lists, line, tile, self.most_sums)

        for tile, longest in ((min(rows, tile), min(rows, longest)) for tile, longest in TILES.items()):
            if longest > shorter:
                starts, served = jnp.arange(0, longest, tile), (counts > shorter) & (counts <= longest)
                needed = (served[:, None] & (starts < counts[:, None])).ravel()
                (chosen,) = jnp.nonzero(needed, size=len(needed))
                body = functools.partial(fold_nth, chosen=chosen, tile=tile, parts=len(starts))
                state, shorter = lax.fori_loop(0, needed.sum(), body, state), longest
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

    def delta_rule(self, memory: Memory, tokens: Tokens, work: DeltaWork, runs: bool) -> tuple[Array, Memory]:
        return xla_delta.delta_rule(memory, tokens, work, runs)

    def delta_commit(self, memory: Memory, accepted: Accepted) -> Memory:
        return xla_delta.delta_commit(memory, accepted)


def _joined(sources: Sequence[Source], work: Int[Array, "lines fields"]) -> tuple[Sequence[Source], Array]:
    """Several staging slots as one source with a span for each, since every source's loops take long to compile."""
    plain = all(source.page_table is None and source.mask is None and source.cells is None for source in sources)
    if len(sources) == 1 or not plain or len({(source.pages.shape, source.pages.dtype) for source in sources}) > 1:
        return sources, work
    pages, _, _, page_tokens, _ = sources[0].pages.shape
    starts = np.repeat(np.arange(len(sources)) * pages * page_tokens, 2)
    return [Source(jnp.concatenate([source.pages for source in sources]))], work + np.pad(starts, (SPANS, 0))


def _list_cells(cells: Int[Array, "kv_heads logical_pages"]) -> _Listed:
    present = cells.T.ravel() >= 0
    counts = jnp.cumsum(present)
    places = jnp.where(present, counts - 1, cells.size)
    entries = jnp.zeros_like(places).at[places].set(jnp.arange(cells.size), mode="drop", wrap_negative_indices=False)
    return _Listed(entries, jnp.pad(counts[len(cells) - 1 :: len(cells)], (1, 0)))


def _fold_line(
    state: SoftmaxState,
    queries: Float[Array, "kv_heads rows group head_dim"],
    kv_dtype: Any,
    sources: Sequence[Source],
    lists: Sequence[_Listed | None],
    line: Int[Array, "fields"],
    tile: int,
    most_sums: int,
) -> SoftmaxState:
    heads, all_rows, group, head_dim = queries.shape
    as_dots = tile * group > most_sums
    start = jnp.minimum(line[FIRST_ROW], all_rows - tile)
    rows = start + jnp.arange(tile)
    query_tile = _slice(queries, (0, start), (heads, tile))

    def corner(part: Array) -> tuple[Any, ...]:
        return (0, start) + (0,) * (part.ndim - 2)

    def fold_step(step: Array, carry: SoftmaxState, source: Source, first: Array, end: Array) -> SoftmaxState:
        page_tokens, count = source.pages.shape[-2], _step_pages(source)
        pages = lax.div(first, page_tokens) + step * count + jnp.arange(count)
        tokens = pages[:, None] * page_tokens + jnp.arange(page_tokens)
        in_span = (tokens >= first) & (tokens < end)
        visible, (keys, values) = in_span.ravel(), _read(source, pages, kv_dtype)
        if source.mask is not None:
            order = _slice(source.mask.order, (start,), (tile,))[:, None, None]
            enter, leave = (_slice(edge, (tokens[0, 0],), (page_tokens,)) for edge in source.mask[1:])
            visible &= (enter <= order) & (order < leave)
        scores = jnp.where(visible, _scores(query_tile, keys, as_dots), -jnp.inf)
        maximum, total, weights, decay = absorb(carry.maximum, carry.total, scores, score_scale(head_dim))
        values = jnp.where(in_span[:, None, :, None], values, 0)  # a weight of zero does not silence a NaN
        weighted = _weighted(weights, values, as_dots)
        return SoftmaxState(maximum, total, decay * carry.weighted + weighted)

    def fold_span(index: Any, carry: SoftmaxState, source: Source) -> SoftmaxState:
        first, end = (line[SPANS + 2 * index + edge] for edge in (0, 1))
        page_tokens = source.pages.shape[-2]
        tokens = end - first + lax.rem(first, page_tokens)
        step_tokens = _step_pages(source) * page_tokens
        steps = jnp.where(end > first, lax.div(tokens + step_tokens - 1, step_tokens), 0)
        return lax.fori_loop(0, steps, functools.partial(fold_step, source=source, first=first, end=end), carry)

    before = after = SoftmaxState(*(_slice(part, (0, start), (heads, tile)) for part in state))
    spans = (len(line) - SPANS) // 2
    if spans > len(sources):  # they were joined
        after = lax.fori_loop(0, spans, functools.partial(fold_span, source=sources[0]), after)
    else:
        for index, (source, listed) in enumerate(zip(sources, lists, strict=True)):
            if listed is None:
                after = fold_span(index, after, source)
            else:
                span = line[SPANS + 2 * index : SPANS + 2 * index + 2]
                after = _fold_cells(after, query_tile, kv_dtype, source, listed, span, as_dots)

    live = (rows >= line[FIRST_ROW]) & (rows < line[FIRST_ROW] + line[ROW_COUNT])
    kept = (
        jnp.where(live.reshape(-1, *[1] * (new.ndim - 2)), new, old) for new, old in zip(after, before, strict=True)
    )
    return SoftmaxState(
        *(
            lax.dynamic_update_slice(part, new, corner(part), allow_negative_indices=False)
            for part, new in zip(state, kept, strict=True)
        )
    )


def _fold_cells(
    state: SoftmaxState,
    queries: Float[Array, "kv_heads rows group head_dim"],
    kv_dtype: Any,
    source: Any,  # a Source with cells
    listed: _Listed,
    span: Int[Array, "2"],
    as_dots: bool,
) -> SoftmaxState:
    """A step takes the next cells, whichever heads they belong to, so the cost follows their number."""
    (first, end), (heads, page_tokens, head_dim) = span, source.pages.shape[2:]
    count = min(source.cells.size, heads * _step_pages(source))
    scale = score_scale(head_dim)
    first_cell = _at(listed.before, lax.div(first, page_tokens))
    end_cell = jnp.where(end > first, _at(listed.before, lax.div(end + page_tokens - 1, page_tokens)), first_cell)

    def fold_step(step: Array, carry: SoftmaxState) -> SoftmaxState:
        places = first_cell + step * count + jnp.arange(count)
        entries = _take(listed.entries, jnp.minimum(places, end_cell - 1))
        page, head = lax.div(entries, heads), lax.rem(entries, heads)
        owners = jnp.where(places < end_cell, head, heads)  # the last step's spare places are dropped
        starts = _take(source.cells.ravel(), head * source.cells.shape[1] + page)
        page, head, owners, starts = lax.optimization_barrier((page, head, owners, starts))
        tokens = page[:, None] * page_tokens + jnp.arange(page_tokens)
        in_span = (tokens >= first) & (tokens < end)
        keys, values = _read_cells(source, starts, kv_dtype)
        scores = jnp.where(in_span[:, None, None], _scores(_take(queries, head), keys[None], as_dots), -jnp.inf)

        def by_owner(part: Array) -> Any:
            return part.at[owners]

        maximum = by_owner(carry.maximum).max(scale * scores.max(-1), mode="drop", wrap_negative_indices=False)
        reference = reference_point(maximum)
        weights = power(scores, scale, _take(reference, head)[..., None])
        decay = power(carry.maximum, 1.0, reference)
        values = jnp.where(in_span[..., None], values, 0)
        # With decoding inside, the joint sum is vectorised along the wrong axis.
        weighted = _weighted(weights, values[None], as_dots or source.cell_bits == quantised_kv.BITS)
        return SoftmaxState(
            maximum,
            by_owner(decay * carry.total).add(weights.sum(-1), mode="drop", wrap_negative_indices=False),
            by_owner(decay[..., None] * carry.weighted).add(weighted, mode="drop", wrap_negative_indices=False),
        )

    return lax.fori_loop(0, lax.div(end_cell - first_cell + count - 1, count), fold_step, state)


def _step_pages(source: Source) -> int:
    """A frontier's spans are short."""
    most = len(source.pages if source.page_table is None else source.page_table) if source.mask is None else 1
    return max(1, min(most, _STEP_PAGES, _STEP_VALUES // math.prod(source.pages.shape[1:])))


def _scores(queries: Float[Array, "kv_heads rows group head_dim"], keys: Pages, as_dots: bool) -> Weights:
    heads, rows, group, head_dim = queries.shape
    if as_dots:
        return _einsum("hrgd,htd->hrgt", queries, keys.swapaxes(0, 1).reshape(heads, -1, head_dim))
    each = joint_sums([keys * query[:, None] for query in jnp.unstack(lax.collapse(queries, 1, 3), axis=1)], 3)
    return jnp.stack(each).transpose(2, 0, 1, 3).reshape(heads, rows, group, -1)


def _weighted(weights: Weights, values: Pages, as_dots: bool) -> Float[Array, "kv_heads rows group head_dim"]:
    (pages, heads, page_tokens, head_dim), (_, rows, group, _) = values.shape, weights.shape
    if as_dots:
        return _einsum("hrgt,htd->hrgd", weights, values.swapaxes(0, 1).reshape(heads, -1, head_dim))
    # Apart, or each weight's exponential is computed again for every channel.
    by_query = lax.optimization_barrier(weights).reshape(heads, -1, pages, page_tokens, 1).transpose(1, 2, 0, 3, 4)
    by_page = jnp.stack(joint_sums([values * weight for weight in by_query], 2), 2)
    return functools.reduce(jnp.add, by_page).reshape(heads, rows, group, head_dim)


def _read(source: Source, logical: Int[Array, "pages"], dtype: Any) -> list[Pages]:
    """Keys, then values. A logical page past the last gives any page."""
    table = source.page_table
    pages = logical if table is None else table.at[logical].get(mode="clip", wrap_negative_indices=False)
    halves, pages = lax.collapse(source.pages, 0, 2), jnp.minimum(pages, len(source.pages) - 1)
    # Indices are computed apart, or XLA computes them again for every value and uses no vector instructions.
    return [_as_floats(_take(halves, index), dtype) for index in lax.optimization_barrier((2 * pages, 2 * pages + 1))]


def _read_cells(source: Source, starts: Int[Array, "cells"], dtype: Any) -> list[Float[Array, "cells tokens head_dim"]]:
    """Keys, then values."""
    rows = quantised_kv.cell_rows(source.pages.shape[-2], dtype, source.cell_bits)
    pool = lax.collapse(source.pages, 0, 4)
    cells = lax.optimization_barrier(jax.vmap(lambda start: _slice(pool, (start,), (rows,)))(starts))
    halves = cells.reshape(len(starts), 2, rows // 2, -1)
    if source.cell_bits != quantised_kv.BITS:
        return [_as_floats(halves[:, half], dtype) for half in (0, 1)]
    words = halves[:, :, : -quantised_kv.SCALE_ROWS]
    scales = lax.optimization_barrier(_as_floats(halves[:, :, -quantised_kv.SCALE_ROWS :], dtype))
    return [quantised_kv.decode(words[:, half], scales[:, half, :1], scales[:, half, 1:]) for half in (0, 1)]


def _as_floats(bits: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
