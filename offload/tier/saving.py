"""Which records are saved, and when."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offload.history import History, PrefixKeys
from offload.layout import KVLayout
from offload.state.store import Snapshot
from offload.tier.backlog import Backlog, Wanted
from offload.tier.spans import Span, Spans


@dataclass
class _Progress:
    spans: Spans
    prompt_pages: int
    pages: int = 0  # of the history, when it was last looked at


class Saver:
    """What a history reuses is offered like what it computes, so that a use in memory renews the record on disk."""

    def __init__(self, layout: KVLayout, backlog: Backlog) -> None:
        self._layout = layout
        self._backlog = backlog
        self._progress: dict[History, _Progress] = {}

    def follow(self, history: History, most_tokens: int) -> None:
        spans = Spans(self._layout, history.keys)
        self._progress[history] = _Progress(spans, most_tokens // self._layout.page_tokens)

    def catch_up(self, history: History) -> None:
        """Every chunk as soon as it is whole, and the prompt's last pages."""
        progress = self._progress.get(history)
        if progress is None:
            return
        spans = progress.spans
        old_pages = progress.pages
        progress.pages = history.length // self._layout.page_tokens
        for index in range(old_pages // self._layout.chunk_pages, len(history.chunks)):
            self._offer(spans, spans.chunk(index), history.keys, {})
        near = spans.near_question(progress.prompt_pages)
        self._offer_pages(history, range(max(near.start, old_pages), min(near.stop, progress.pages)))

    def save_snapshot(self, history: History, snapshot: Snapshot) -> None:
        """After the KV that leads up to it."""
        if history not in self._progress:
            return
        self.save_tail(history)
        progress = self._progress[history]
        key = history.keys[progress.pages - 1]
        self._backlog.offer(Wanted(progress.spans.state(progress.pages), [key], tokens=0), {key: snapshot})

    def save_tail(self, history: History) -> None:
        """The full pages that follow its last chunk."""
        if progress := self._progress.get(history):
            self.catch_up(history)
            self._offer_pages(history, progress.spans.loose(progress.pages))

    def save_scattered(self, keys: PrefixKeys, pages: Mapping[int, int], prompt_pages: int) -> None:
        """Full pages by their numbers, of which each is of use without the others, as an MTP head's are."""
        spans = Spans(self._layout, keys)
        chunk_pages = self._layout.chunk_pages
        at_hand = {keys[number]: page for number, page in pages.items()}
        single = set(pages)
        for index in dict.fromkeys(number // chunk_pages for number in pages):
            span = spans.chunk(index) if (index + 1) * chunk_pages - 1 in pages else None
            if span and single.issuperset(span.pages):
                single.difference_update(span.pages)
                self._offer(spans, span._replace(parent=None), keys, at_hand)
        single.update(number for number in spans.near_question(prompt_pages) if number in pages)
        for number in sorted(single):
            self._offer(spans, spans.page(number)._replace(parent=None), keys, at_hand)

    def forget(self, history: History) -> None:
        self._progress.pop(history, None)

    def clear(self) -> None:
        self._progress.clear()

    def _offer_pages(self, history: History, numbers: Iterable[int]) -> None:
        spans = self._progress[history].spans
        for number in numbers:
            span = spans.page(number)
            page = self._page(history, number)
            if page is not None or self._backlog.covers(span.key):  # or it was reused within an offloaded chunk
                self._offer(spans, span, history.keys, {} if page is None else {history.keys[number]: page}, history)

    def _page(self, history: History, number: int) -> int | None:
        index, offset = divmod(number, self._layout.chunk_pages)
        if index >= len(history.chunks):
            return history.pages[number - len(history.chunks) * self._layout.chunk_pages]
        pages = history.chunks[index].pages
        return pages[offset] if pages else None

    def _offer(
        self, spans: Spans, span: Span, keys: PrefixKeys, at_hand: Mapping[bytes, int], history: History | None = None
    ) -> None:
        new_pages = len(span.pages)
        if span.kind == "chunk":
            new_pages -= sum(self._backlog.covers(spans.page(number).key) for number in span.pages)
        elif history and span.pages.start < len(history.chunks) * self._layout.chunk_pages:
            new_pages = 0
        cache_keys = [keys[number] for number in span.pages]
        self._backlog.offer(Wanted(span, cache_keys, new_pages * self._layout.page_tokens), at_hand)
