"""Divides a device's KV budget among the pools of the target and the draft."""

from offload import Tiering
from offload.draft_copy.sizing import AMPLE_PAGE_SHARE
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.engine.admission import Limits, most_resident_tokens
from specstream_jax.executor import ExecutorShape

# Of the pools' room, for a draft model beside a draft copy that is short of it. Its window only sets how fast the
# target drafts, but the copy's size sets how many tokens a pass over the link gives.
_WINDOW_SHARE = 1 / 8


def pool_pages(
    options: Options, shapes: list[ExecutorShape], budget: int, limits: Limits, tiering: Tiering
) -> list[int]:
    """Gives the draft its share of the budget, and the target the rest. Neither gets more than it could use."""
    target = shapes[0]
    layout = target.layout
    fixed = sum(shape.fixed_kv_bytes for shape in shapes)
    page_bytes = sum(shape.layout.page_bytes for shape in shapes)
    room = budget - fixed
    least = layout.pages_for(limits.max_width) + 1
    if room < least * page_bytes:
        raise _too_small(options, shapes, budget, fixed + least * page_bytes)
    usable = _usable_pages(target, limits, tiering)
    if len(shapes) == 1:
        return [min(usable, room // layout.page_bytes)]

    # The draft cannot offload, so it gets room for more tokens than the target, but never what the target needs
    # to hold one request of any length.
    draft = shapes[1]
    draft_page_bytes = draft.layout.page_bytes
    draft_usable = limits.max_requests * layout.pages_for(draft.model.max_context)
    essential_tokens = most_resident_tokens(layout, tiering, limits) + limits.prefill_chunk_tokens
    essential = layout.pages_for(min(essential_tokens, target.model.max_context))
    share = int(room * min(0.5, 2 * draft_page_bytes / page_bytes))
    if target.copy:
        share = min(
            share, max(int(room * _WINDOW_SHARE), room - _pages_to_self_draft(target, essential) * layout.page_bytes)
        )
    share = max(share, room - usable * layout.page_bytes)
    share = min(share, room - essential * layout.page_bytes)
    draft_pages = min(draft_usable, max(least, share // draft_page_bytes))
    return [min(usable, (room - draft_pages * draft_page_bytes) // layout.page_bytes), draft_pages]


def _too_small(options: Options, shapes: list[ExecutorShape], budget: int, needed: int) -> ValueError:
    remedy = "Raise device_kv_bytes" if options.device_kv_bytes is not None else "Free some device memory"
    parts = "staging, the frontier and the first pages"
    to_lower = "chunk_tokens"
    if slot_bytes := sum(shape.state_bytes for shape in shapes):
        requests = shapes[0].max_requests
        parts = f"recurrent state ({requests} x {format_bytes(slot_bytes)}), {parts}"
        to_lower = "max_num_seqs, widths or chunk_tokens" if requests > 1 else "widths or chunk_tokens"
    return ValueError(
        f"A device KV budget of {format_bytes(budget)} is too small: {parts} take {needed:,} bytes. "
        f"{remedy}, or lower {to_lower}."
    )


def _pages_to_self_draft(target: ExecutorShape, essential: int) -> int:
    """With which the longest request has a draft copy that more pages would hardly improve."""
    assert target.copy
    history = target.layout.pages_for(target.model.max_context)
    return min(history, essential + int(AMPLE_PAGE_SHARE * target.copy.whole_share * history))


def _usable_pages(target: ExecutorShape, limits: Limits, tiering: Tiering) -> int:
    """The most that the target's requests could fill."""
    layout = target.layout
    everything = limits.max_requests * layout.pages_for(target.model.max_context)
    if not tiering.eager:
        return everything
    tail = layout.pages_for(most_resident_tokens(layout, tiering, limits) + layout.page_tokens)
    tails = limits.max_requests * tail + layout.pages_for(limits.prefill_chunk_tokens)
    offloaded = min(everything, tiering.host_chunks * layout.chunk_pages)
    copies = target.copy.most_pages + limits.max_requests + 2 if target.copy else 0
    return min(everything, max(tails, everything - offloaded) + copies)
