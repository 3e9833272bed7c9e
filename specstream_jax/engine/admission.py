"""Whether requests fit in the two tiers of KV."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offload import History, KVCache, KVLayout, PrefixKeys, Tiering
from specstream_jax.core.request import Request

LOOKAHEAD_ROUNDS = 2  # a packed chunk frees its pages a round after it starts to leave


@dataclass(frozen=True)
class Limits:
    max_requests: int
    max_tokens: int  # of a decoding round
    prefill_chunk_tokens: int
    max_width: int
    rows_per_node: int = 1  # more with speculative streams
    max_decoding_rows: int | None = None  # of a round, where recurrent layers have a smaller frontier

    def decoding_requests(self, width: int) -> int:
        """The most in a round of this width."""
        rows = min(self.max_tokens, self.max_decoding_rows or self.max_tokens)
        return max(1, rows // (width * self.rows_per_node))


def longest_request(layout: KVLayout, pool_pages: int, tiering: Tiering, limits: Limits) -> int:
    """Most tokens that a request can hold with both tiers to itself."""
    on_device = pool_pages * layout.page_tokens
    if on_device < most_resident_tokens(layout, tiering, limits) + limits.prefill_chunk_tokens:
        return on_device
    return on_device + tiering.host_chunks * layout.chunk_tokens


def fit_together(requests: Mapping[Request, PrefixKeys], cache: KVCache, limits: Limits) -> bool:
    """Whether all their tokens so far, and a little growth, fit. Future output reserves nothing."""
    layout = cache.layout
    most_resident = most_resident_tokens(layout, cache.tiering, limits)
    chunks: set[bytes] = set()
    other_pages = 0  # than those of `chunks`
    tail_pages = 0
    prefill_pages = 0
    for request, keys in requests.items():
        tokens = min(request.max_length, len(request.tokens) + limits.max_width + layout.page_tokens)
        offloadable = cache.offloadable_keys(keys, len(request.tokens) - 1)
        chunks.update(offloadable)
        other_pages += layout.pages_for(tokens) - len(offloadable) * layout.chunk_pages
        tail_pages += layout.pages_for(min(tokens, most_resident))
        if tokens > most_resident:
            prefill_pages = layout.pages_for(limits.prefill_chunk_tokens)
    if other_pages + len(chunks) * layout.chunk_pages <= cache.pages.count:
        return True
    overflow = max(0, len(chunks) - cache.tiering.packed_host_chunks(layout))
    return max(other_pages + overflow * layout.chunk_pages, tail_pages + prefill_pages) <= cache.pages.count


def about_to_offload(
    running: Mapping[Request, History], waiting: Iterable[Request], cache: KVCache, limits: Limits, lookahead: int
) -> set[Request]:
    """Those whose next round may offload or stream. Offloading starts `lookahead` rounds before room is needed."""

    def tokens(request: Request) -> int:
        return min(request.max_length, len(request.tokens) + (1 + lookahead) * limits.max_width)

    def too_long(request: Request) -> bool:
        return cache.tiering.eager and cache.tiering.offloadable_chunks(cache.layout, tokens(request)) > 0

    found = set()
    free = cache.pages.free
    for request, history in running.items():
        pages = cache.missing_pages(history, tokens(request) - history.length)
        if pages > free or too_long(request):
            found.add(request)
        else:
            free -= pages
    places = limits.max_requests - len(running)
    for request in waiting:
        if places <= 0:
            break
        pages = cache.layout.pages_for(tokens(request))
        if pages > free or too_long(request):
            found.add(request)
        else:
            free -= pages
            places -= 1
    return found


def most_resident_tokens(layout: KVLayout, tiering: Tiering, limits: Limits) -> int:
    """Of one request's tokens, those that cannot be offloaded."""
    return tiering.tail_tokens + layout.chunk_tokens + limits.max_width
