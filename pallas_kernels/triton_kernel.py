"""The fold in Triton's language: one thread block for each line of work and KV head.

Triton reads annotations as part of a kernel, so only constants have them, and shapes are in comments.
"""

import triton
import triton.language as tl

from pallas_kernels import contract, quantised_kv

_STATE_ROW, _FIRST_ROW = tl.constexpr(contract.STATE_ROW), tl.constexpr(contract.FIRST_ROW)
_ROW_COUNT, _SPANS = tl.constexpr(contract.ROW_COUNT), tl.constexpr(contract.SPANS)
_BITS, _CODE_MASK = tl.constexpr(quantised_kv.BITS), tl.constexpr((1 << quantised_kv.BITS) - 1)


@triton.jit
def fold_attention(
    maxima,  # [heads, state_rows * group]; the state is updated in place
    totals,  # the same
    sums,  # [heads, state_rows * group, head_dim]
    queries,  # [heads, rows * group, head_dim]
    work,  # [lines, fields]
    tables,  # the integer arrays of all sources, end to end
    pages_0,  # [pages, 2, heads, page_tokens, head_dim]
    pages_1,
    pages_2,
    pages_3,  # as many as `LAUNCH_SOURCES`
    maxima_again,  # jax-triton 0.3 passes results even if they are the arguments above
    totals_again,
    sums_again,
    FORMS: tl.constexpr,  # for each source, where its page table, scales, order, enter and leave start, or -1
    PAGE_TOKENS: tl.constexpr,  # for each source
    WHOLE_PAGES: tl.constexpr,  # for each source
    NEW_STATE: tl.constexpr,  # then only the results are real, and they hold anything
    FIELDS: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    SCORE_SCALE: tl.constexpr,
):
    line, head = work + tl.program_id(0) * FIELDS, tl.program_id(1)
    first_row, row_count = tl.load(line + _FIRST_ROW), tl.load(line + _ROW_COUNT)
    if row_count > 0:
        members, channels = tl.arange(0, TILE), tl.arange(0, HEAD_DIM)[None, :]
        live = members < row_count * GROUP
        in_queries = (head * ROWS + first_row) * GROUP + members
        in_state = (head * STATE_ROWS + tl.load(line + _STATE_ROW)) * GROUP + members
        tile = tl.load(queries + in_queries[:, None] * HEAD_DIM + channels, mask=live[:, None], other=0)
        rows = first_row + tl.minimum(members // GROUP, row_count - 1)
        if NEW_STATE:
            maximum = tl.full((TILE,), float("-inf"), tl.float32)
            total = tl.zeros((TILE,), tl.float32)
            weighted = tl.zeros((TILE, HEAD_DIM), tl.float32)
        else:
            maximum = tl.load(maxima + in_state, mask=live, other=0)
            total = tl.load(totals + in_state, mask=live, other=0)
            weighted = tl.load(sums + in_state[:, None] * HEAD_DIM + channels, mask=live[:, None], other=0)
        pages = (pages_0, pages_1, pages_2, pages_3)
        for index in tl.static_range(len(PAGE_TOKENS)):
            span = line + _SPANS + 2 * index
            maximum, total, weighted = _fold_span(
                (maximum, total, weighted),
                tile,
                rows,
                pages[index] + head * (PAGE_TOKENS[index] * HEAD_DIM),
                tables,
                span,
                FORMS[5 * index],
                FORMS[5 * index + 1],
                FORMS[5 * index + 2],
                FORMS[5 * index + 3],
                FORMS[5 * index + 4],
                WHOLE_PAGES[index],
                PAGE_TOKENS[index],
                HEADS,
                HEAD_DIM,
                SCORE_SCALE,
            )
        results = (maxima_again, totals_again, sums_again) if NEW_STATE else (maxima, totals, sums)
        tl.store(results[0] + in_state, maximum, mask=live)
        tl.store(results[1] + in_state, total, mask=live)
        tl.store(results[2] + in_state[:, None] * HEAD_DIM + channels, weighted, mask=live[:, None])


@triton.jit
def _fold_span(
    state,
    queries,  # [tile, head_dim]
    rows,  # [tile]: the row of each query
    pages,  # this head's keys in the first page
    tables,
    span,
    PAGE_TABLE: tl.constexpr,
    SCALES: tl.constexpr,
    ORDER: tl.constexpr,
    ENTER: tl.constexpr,
    LEAVE: tl.constexpr,
    WHOLE_PAGES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SCORE_SCALE: tl.constexpr,
):
    maximum, total, weighted = state
    first, end = tl.load(span), tl.load(span + 1)
    if ORDER >= 0:
        order = tl.load(tables + ORDER + rows)[:, None]
    first_page = first // PAGE_TOKENS
    end_page = tl.where(end > first, (end + PAGE_TOKENS - 1) // PAGE_TOKENS, first_page)
    # A tree masks every page. Otherwise only a span's first and last page can be partial, and only those take a mask.
    first_whole = end_page if ORDER >= 0 else tl.minimum((first + PAGE_TOKENS - 1) // PAGE_TOKENS, end_page)
    end_whole = end_page if ORDER >= 0 else tl.maximum(end // PAGE_TOKENS, first_whole)
    before = first_whole - first_page
    for MASKED in tl.static_range(1 if ORDER >= 0 else 0, 1 if WHOLE_PAGES and ORDER < 0 else 2):
        for nth in range(before + end_page - end_whole if MASKED else end_whole - first_whole):
            index = tl.where(nth < before, first_page + nth, end_whole) if MASKED else first_whole + nth
            tokens = index * PAGE_TOKENS + tl.arange(0, PAGE_TOKENS)
            in_span = (tokens >= first) & (tokens < end)
            to_read = in_span if MASKED else None
            place = tl.load(tables + PAGE_TABLE + index) if PAGE_TABLE >= 0 else index
            scales = tl.load(tables + SCALES + index) if SCALES >= 0 else None
            keys = _read(pages, 0, place, scales, to_read, queries.dtype, PAGE_TOKENS, HEADS, HEAD_DIM)
            # "ieee" keeps float32 from being rounded to TF32, and changes nothing for 16 bits.
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCORE_SCALE
            if MASKED:
                visible = in_span[None, :]
                if ORDER >= 0:
                    enter, leave = tl.load(tables + ENTER + tokens), tl.load(tables + LEAVE + tokens)
                    visible = visible & (enter[None, :] <= order) & (order < leave[None, :])
                scores = tl.where(visible, scores, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            reference = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)  # as in `state.absorb`
            weights, decay = tl.exp2(scores - reference[:, None]), tl.exp2(maximum - reference)
            maximum, total = new_maximum, decay * total + tl.sum(weights, 1)
            values = _read(pages, 1, place, scales, to_read, queries.dtype, PAGE_TOKENS, HEADS, HEAD_DIM)
            weighted = tl.dot(weights.to(values.dtype), values, decay[:, None] * weighted, input_precision="ieee")
    return maximum, total, weighted


@triton.jit
def _read(
    pages,
    HALF: tl.constexpr,
    place,
    scales,
    in_span,
    DTYPE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """[page_tokens, head_dim]. Without `scales`, `place` is a page."""
    HALF_PAGE: tl.constexpr = HEADS * PAGE_TOKENS * HEAD_DIM
    channels = pages + HALF * HALF_PAGE + tl.arange(0, HEAD_DIM)[None, :]
    if scales is None:
        # A pool may hold more than 2**31 values.
        page = channels + tl.cast(place, tl.int64) * (2 * HALF_PAGE)
        vectors = page + tl.arange(0, PAGE_TOKENS)[:, None] * HEAD_DIM
        bits = tl.load(vectors) if in_span is None else tl.load(vectors, mask=in_span[:, None], other=0)
        kv = bits.to(DTYPE, bitcast=True)
    else:
        CODES: tl.constexpr = DTYPE.primitive_bitwidth // _BITS
        low_row = channels + _offset(scales, PAGE_TOKENS, HALF_PAGE, HEAD_DIM)
        low = tl.load(low_row).to(DTYPE, bitcast=True).to(tl.float32)
        step = tl.load(low_row + HEAD_DIM).to(DTYPE, bitcast=True).to(tl.float32)
        first_row = channels + _offset(place, PAGE_TOKENS, HALF_PAGE, HEAD_DIM)
        words = tl.load(first_row + tl.arange(0, PAGE_TOKENS // CODES)[:, None] * HEAD_DIM)
        words = words.to(tl.uint32 if CODES == 8 else tl.uint16, bitcast=True).to(tl.int32)
        codes = (words[None, :, :] >> tl.arange(0, CODES)[:, None, None] * _BITS) & _CODE_MASK
        kv = (low + step * tl.reshape(codes, (PAGE_TOKENS, HEAD_DIM)).to(tl.float32)).to(DTYPE)
    return kv


@triton.jit
def _offset(place, PAGE_TOKENS: tl.constexpr, HALF_PAGE: tl.constexpr, HEAD_DIM: tl.constexpr):
    return (place // PAGE_TOKENS).to(tl.int64) * (2 * HALF_PAGE) + place % PAGE_TOKENS * HEAD_DIM
