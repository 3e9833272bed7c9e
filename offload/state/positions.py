"""Where later requests are likely to resume from a prompt. A snapshot weighs thousands of tokens, so these are few."""

import bisect
from collections.abc import Iterator, Sequence

from offload.history import PrefixKeys
from offload.layout import KVLayout

_LONG_PAGES = 8  # a shorter text is read again in about the time that one more cut in its prefill takes
_MOST_MESSAGES = 4
_FIRST_RUNG_PAGES = 2
_RUNG_RATIO = 4


def likely_resumes(layout: KVLayout, resume: int, boundaries: Sequence[int]) -> set[int]:
    """Ends of pages up to `resume`, where a repeat goes on. `boundaries` are the ends of the prompt's messages."""
    # The next turn diverges soon after the last message, since templates write past turns without their reasoning.
    positions = {resume, *boundaries[-1:], *_ends_of_long_messages(layout, boundaries), *_ladder(layout, resume)}
    return {min(position - position % layout.page_tokens, resume) for position in positions}


def shared_pages(first: PrefixKeys, second: PrefixKeys, most: int) -> int:
    if not most or first[0] != second[0]:  # which spares hashing the rest
        return 0
    return bisect.bisect_left(range(most), True, key=lambda page: first[page] != second[page])


def _ends_of_long_messages(layout: KVLayout, boundaries: Sequence[int]) -> list[int]:
    lengths = {end: end - start for start, end in zip([0, *boundaries], boundaries, strict=False)}
    long = [end for end, length in lengths.items() if length >= _LONG_PAGES * layout.page_tokens]
    return sorted(long, key=lengths.__getitem__)[-_MOST_MESSAGES:]


def _ladder(layout: KVLayout, resume: int) -> Iterator[int]:
    """Nothing marks where a document ends and its question begins, but one rung lies a few questions' lengths back."""
    distance = _FIRST_RUNG_PAGES * layout.page_tokens
    while resume - distance >= _LONG_PAGES * layout.page_tokens:
        rung = resume - distance
        # Once its pages have been reused, an offloaded chunk can be found only as a whole.
        yield rung - rung % layout.chunk_tokens if distance >= layout.chunk_tokens else rung
        distance *= _RUNG_RATIO
