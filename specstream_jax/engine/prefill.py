"""Cuts prompts into prefill chunks. `Tokens` are those of each request, the oldest first."""

from collections.abc import Mapping

from offload import History, KVCache
from specstream_jax.core.batch import Entry
from specstream_jax.core.request import Request
from specstream_jax.executor import ProgramSet
from specstream_jax.executor.program_set import bucket_for

Tokens = dict[Request, int]


def cacheable_parts(histories: Mapping[Request, History], page_tokens: int) -> Tokens:
    """What each lacks of the part of its prompt that a repeat would find in the prefix cache.

    With these computed first and apart, a prompt's last chunk is the same in a first run and in a repeat.
    """
    parts = {}
    for request, history in histories.items():
        resume = request.reusable_tokens // page_tokens * page_tokens
        if history.length < resume:
            parts[request] = resume - history.length
    return parts


def without_followers(left: Tokens, histories: Mapping[Request, History], cache: KVCache) -> Tokens:
    """Of the requests on their way to the same prefix, only the foremost computes it, and any that must score it."""
    page_tokens = cache.layout.page_tokens
    claimed: set[bytes] = set()
    followers = set()
    for request in sorted(left, key=lambda each: -(histories[each].length // page_tokens)):
        history = histories[request]
        lengths = [length for length in cache.coming_prefixes(history) if length <= request.reusable_tokens]
        keys = [history.keys[length // page_tokens - 1] for length in lengths]
        if not claimed.isdisjoint(keys):
            followers.add(request)
        claimed.update(keys)
    return {request: tokens for request, tokens in left.items() if request not in followers}


def up_to_snapshots(left: Tokens, histories: Mapping[Request, History], cache: KVCache) -> Tokens:
    """A recurrent state can be saved only between chunks."""
    parts = {}
    for request, tokens in left.items():
        history = histories[request]
        parts[request] = cache.chunk_end(history, history.length + tokens) - history.length
    return parts


def cut_to_bucket(tokens: int, program_set: ProgramSet, streamed: bool) -> int:
    """Fewer tokens, where padding them would cost more than another pass."""
    buckets = program_set.streamed_buckets if streamed else program_set.buckets
    pass_cost = program_set.streamed_pass_cost_tokens if streamed else program_set.pass_cost_tokens
    if bucket_for(tokens, buckets) - tokens <= pass_cost:
        return tokens
    return max((size for size in buckets if size < tokens), default=tokens)


def share_chunk(left: Tokens, room: int) -> Tokens:
    """Oldest first, but prompts that are much shorter may take half."""
    oldest = next(iter(left))
    shares = dict.fromkeys(left, 0)
    for_the_oldest = room // 2
    for request in sorted(left, key=left.__getitem__):
        if 2 * left[request] <= left[oldest]:
            shares[request] = min(left[request], room - for_the_oldest)
            room -= shares[request]
    for request in left:
        more = min(left[request] - shares[request], room)
        shares[request] += more
        room -= more
    return {request: tokens for request, tokens in shares.items() if tokens}


def chunk_entry(request: Request, history: History, tokens: int) -> Entry:
    """For the next so many tokens of its prompt."""
    start = history.length
    end = start + tokens
    unscored = request.unscored
    return Entry(
        request,
        history,
        known=request.tokens[start:end],
        logits="none" if end < len(request.tokens) else "last",
        prefill=True,
        scored=range(max(start, unscored.start), min(end, unscored.stop)),
    )
