"""Chooses the requests of each round and finds them memory. It deals in integers and lists alone."""

import itertools
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from offload import History, KVCache, PrefixKeys
from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.request import Request
from specstream_jax.engine import prefill
from specstream_jax.engine.admission import LOOKAHEAD_ROUNDS, Limits, about_to_offload, fit_together
from specstream_jax.executor import ProgramSet


@dataclass
class _Running:
    history: History
    prefilling: bool = True
    last_turn: int = 0


class Scheduler:
    """First come, first served. Memory is found by offloading, then by queueing, and last by preempting."""

    def __init__(self, cache: KVCache, limits: Limits, program_set: ProgramSet, repeatable: bool = True) -> None:
        """Unless it is `repeatable`, even a lone call is served as if it shared the engine."""
        self.repeatable = repeatable
        self.cache = cache
        self.limits = limits
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Running] = {}  # oldest first
        self.preemptions = 0
        self.one_call = repeatable  # whether all requests since the last idle moment belong to one call
        self.paused = False  # no round may run until programs are compiled, or KV is restored
        self._program_set = program_set
        self._lookahead = LOOKAHEAD_ROUNDS + 1 if program_set.runs_ahead else LOOKAHEAD_ROUNDS
        self._call: Hashable = None
        self._keys: dict[Request, PrefixKeys] = {}
        self._held: set[Request] = set()  # they wait for programs that are being compiled, for a mask, or for the disk
        self._turns = itertools.count(1)
        self._passed_over = False  # the last round decoded, and had no room for a prefill chunk
        self._awaited: Mapping[Request, int] = {}  # the deferred token that a round in flight is to give each
        self._just_preempted = False
        self._can_offload = True

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request, call: Hashable = None) -> None:
        """A request without a `call` is one by itself."""
        joins_the_call = self.one_call and call is not None and call == self._call
        self.one_call = joins_the_call if self.busy else self.repeatable
        self._call = call
        self._keys[request] = self.cache.keys_for(request.tokens, request.params.cache_salt)
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.cache.close(self.running.pop(request).history)
        elif request in self._keys:
            self.waiting.remove(request)
        self._keys.pop(request, None)

    def requeue_all(self) -> None:
        """For when the cache has lost its contents."""
        for request in self.running:
            request.lose_kv()
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        # Even one that waited may be done, if it was preempted with its last token in flight.
        for request in [request for request in self.waiting if request.done]:
            self.remove(request)
        self._awaited = {}

    def admit(self, can_offload: bool = True) -> None:
        """Until the engine `can_offload`, a request that would need to sits out, and the others pass it."""
        self._can_offload = can_offload
        self._held = set()
        if not can_offload:
            histories = {request: state.history for request, state in self.running.items()}
            self._held = about_to_offload(histories, self.waiting, self.cache, self.limits, self._lookahead)
        self.paused = bool(self._held) and self.one_call  # or its rounds would depend on how far the compiler has come
        if self.paused:
            self._held = {*self.running, *self.waiting}
        while self._has_a_place():
            request = next((each for each in self.waiting if each not in self._held), None)
            if request is None or not self._fits(request):
                return
            self.waiting.remove(request)
            history = self.cache.open(self._keys[request])
            self.cache.plan_snapshots(history, len(request.tokens) - 1, request.boundaries)
            self.running[request] = _Running(history)

    def hold_unready(self) -> bool:
        """A request whose mask is still being computed sits this round out. Returns whether any does."""
        unready = set()
        for request in self.running:
            for processor in request.logits_processors:
                if not processor.ready(request.tokens, self.one_call):
                    unready.add(request)
        self._held |= unready
        return bool(unready)

    def hold(self, request: Request) -> None:
        """It sits this round out. In a call that is to repeat all do, or its rounds would depend on the disk."""
        self._held.add(request)
        self.paused |= self.one_call

    def prefilling(self) -> dict[Request, History]:
        return self._runnable(prefilling=True)

    def history(self, request: Request) -> History | None:
        return self.running[request].history if request in self.running else None

    def decoding(self) -> dict[Request, History]:
        found = self._runnable(prefilling=False)
        for request in [request for request in self._awaited if len(request.tokens) + 1 == request.max_length]:
            found.pop(request, None)
        return found

    def prefill_is_next(self) -> bool:
        """A prefill chunk usually joins a decoding round. But a call that is to repeat reads its prompts first."""
        prefills = bool(self._runnable(prefilling=True))
        if prefills and self.decoding():
            # After a preemption only decoding can free memory, and another prefill would be preempted again.
            urgent = self._passed_over or self._repeats() or self._awaits_a_follower()
            prefills = urgent and not self._just_preempted
        return prefills

    def schedule_prefill(self) -> Batch:
        self._passed_over = False
        self._just_preempted = False
        return Batch(self._entries({}, self._prefill_chunks(decoding_rows=0)))

    def schedule_decode(self, width: int, groups: int = 1) -> Batch:
        """The requests that have waited longest, with those that share their document. `groups` take turns."""
        widths = {}
        for request in self._next_to_decode(width, groups):
            self.running[request].last_turn = next(self._turns)
            left = request.max_length - len(request.tokens)
            widths[request] = width if width < left else left
        rows = sum(widths.values()) * self.limits.rows_per_node
        # A second group drafts in the rows that this round leaves.
        shares = groups == 1 and 2 * rows <= self.limits.max_tokens and not self._just_preempted
        prefills = bool(self._runnable(prefilling=True))
        self._passed_over = prefills and not shares
        self._just_preempted = False
        chunks = self._prefill_chunks(rows) if prefills and shares else {}
        return Batch(self._entries(widths, chunks), width)

    def advance(self, batch: Batch) -> None:
        """Takes in the known tokens of a round that has been issued. Its result is not needed for those."""
        for entry in batch.entries:
            if entry.prefill:
                self.cache.prefilled(entry.history, len(entry.known))
            else:
                self.cache.grow(entry.history, len(entry.known))

    def await_tokens(self, deferred: Mapping[Request, int]) -> None:
        """Until `update`, these requests are scheduled as if they had taken these tokens."""
        self._awaited = deferred

    def may_run_ahead(self, gives_tokens: bool) -> bool:
        """Whether another round may be scheduled before the result of one with no drafts is read."""
        if self._repeats() and (histories := self._runnable(prefilling=True)):
            # In a first run and in a repeat alike, a prompt's last chunk is scheduled with no round in flight.
            if gives_tokens:
                return False
            self._reuse_prefixes(histories)
            return bool(prefill.cacheable_parts(histories, self.cache.layout.page_tokens))
        # To issue a streamed pass takes as long as to run it, and the tokens would wait.
        return not (gives_tokens and self.cache.chunks.any_in_use)

    def update(self, batch: Batch, result: RoundResult) -> list[int]:
        """Appends tokens, applies stops and takes in accepted drafts. Returns how many tokens each request took."""
        self._awaited = {}
        all_taken = []
        for entry, accepted in zip(batch.entries, result.accepted, strict=True):
            if entry.scored:
                entry.request.add_scores(entry.scored, accepted.scores)
            tokens = () if entry.request.error else accepted.tokens
            if len(tokens) > 1 and tokens[-1].token < 0:
                tokens = tokens[:-1]  # that node's mask may only be late; it is the next round's root
            taken = entry.request.extend(tokens) if tokens else 0
            if entry.prefill:
                entry.request.cached_known = True
            else:
                entry.request.rounds += 1
            if taken > 1:  # the last token that it took has no KV yet
                self.cache.grow(entry.history, taken - 1)
            all_taken.append(taken)
        return all_taken

    def rebalance(self) -> None:
        """Offloads what is due or soon will be, or brings history back if no request is about to need the room."""
        if not self._can_offload:
            return
        self.cache.chunks.settle()
        if self._has_room_to_spare():
            return
        self.cache.placement.offload_ahead(self._pages_ahead())
        waits_for_room = self.waiting and self._has_a_place()
        if not waits_for_room and len(self.decoding()) == len(self.running):
            self.cache.placement.load_back(self._spare_pages())

    def _has_a_place(self) -> bool:
        return len(self.running) < self.limits.max_requests and self.cache.can_open

    def _next_to_decode(self, width: int, groups: int) -> list[Request]:
        decoding = self.decoding()
        room = self.limits.decoding_requests(width)
        if groups == 1 and len(decoding) <= room:
            return list(decoding)
        by_wait = sorted(decoding, key=lambda request: self.running[request].last_turn)
        documents: dict[object, list[Request]] = {}
        for request in by_wait:
            documents.setdefault(self._document(request), []).append(request)
        chosen: list[Request] = []
        for readers in documents.values():
            overflows = len(chosen) + len(readers) > room // groups
            has_its_share = len(chosen) * groups >= len(by_wait)
            if chosen and (overflows or has_its_share):
                break
            chosen += readers[:room]
        return chosen

    def _prefill_chunks(self, decoding_rows: int) -> prefill.Tokens:
        """The tokens of each prompt that join so many rows, cut so that together they fill a bucket."""
        histories = self._runnable(prefilling=True)
        self._reuse_prefixes(histories)
        page_tokens = self.cache.layout.page_tokens
        left = {request: len(request.tokens) - history.length for request, history in histories.items()}
        if self._repeats():
            if cacheable := prefill.cacheable_parts(histories, page_tokens):
                left = cacheable
            else:
                self.cache.placement.normalise(self._pages_ahead())
        left = prefill.without_followers(left, histories, self.cache)
        left = prefill.up_to_snapshots(left, histories, self.cache)
        streamed = any(histories[request].offloaded_chunks() for request in left)
        room = min(self.limits.prefill_chunk_tokens, sum(left.values()))
        if decoding_rows:
            room = min(room, self.limits.max_tokens - decoding_rows)
        cut = prefill.cut_to_bucket(decoding_rows + room, self._program_set, streamed) - decoding_rows
        return prefill.share_chunk(left, cut if cut > 0 else room)

    def _reuse_prefixes(self, histories: Mapping[Request, History]) -> None:
        """Before every chunk, since another request may have computed the same prefix meanwhile."""
        for request, history in histories.items():
            request.count_cached(self.cache.reuse_prefix(history, request.reusable_tokens))

    def _entries(self, widths: dict[Request, int], chunks: prefill.Tokens) -> list[Entry]:
        """Reserves room for so many more tokens of each request, the oldest first. Gives those that got it."""
        entries = []
        wanted = widths | chunks
        running = self.running
        for request, state in list(running.items()):
            if request not in wanted:
                continue
            history = state.history
            tokens = wanted[request]
            while request in running and not self.cache.reserve(history, tokens):
                self._preempt_youngest()
            if request not in running:
                break  # and so have all younger ones lost their places
            if request in widths:
                entries.append(Entry(request, history, [self._awaited.get(request) or request.tokens[-1]], tokens - 1))
                continue
            state.prefilling = history.length + tokens < len(request.tokens)
            entries.append(prefill.chunk_entry(request, history, tokens))
        if self.cache.chunks.any_in_use:
            # A prompt's last chunk is no longer prefilling, so its pass makes the copy's first choice.
            readers = [state.history for state in running.values() if not state.prefilling]
            self.cache.placement.fit_copy(readers, self._spare_pages())
        return entries

    def _runnable(self, prefilling: bool) -> dict[Request, History]:
        found = {request: state.history for request, state in self.running.items() if state.prefilling is prefilling}
        for request in self._held:
            found.pop(request, None)
        return found

    def _repeats(self) -> bool:
        """Whether the rounds must be those that a repeat of this call would have, with its prompts in the cache."""
        return self.one_call and self.cache.tiering.share_prefixes

    def _has_room_to_spare(self) -> bool:
        """Whether nothing has to move. That is so in most rounds, and this tells it without a look at each request."""
        layout = self.cache.layout
        growth = len(self.running) * (layout.pages_for(self._lookahead * self.limits.max_width) + 1)
        most = growth + layout.pages_for(self._lookahead * self.limits.prefill_chunk_tokens)
        return not (self.cache.chunks.any_in_use or self.cache.tiering.eager) and self.cache.pages.free >= most

    def _pages_ahead(self) -> int:
        """The watermark: the pages that the next rounds can ask for."""
        pages = 0
        prefill_room = self._lookahead * self.limits.prefill_chunk_tokens
        for request, state in self.running.items():
            if state.prefilling:
                tokens = min(len(request.tokens) - state.history.length, prefill_room)
                prefill_room -= tokens
            else:
                tokens = min(request.max_length - len(request.tokens), self._lookahead * self.limits.max_width)
            pages += self.cache.missing_pages(state.history, tokens)
        return pages

    def _spare_pages(self) -> int:
        """With room for every request to grow, or what takes the rest would have to give way again at once."""
        growth = self.cache.layout.pages_for(self.limits.max_width) + 1
        return max(self._pages_ahead(), len(self.running) * growth)

    def _document(self, request: Request) -> object:
        """Equal for requests that share offloaded history, which crosses the link once if they share a round too."""
        return next((chunk for chunk in self.running[request].history.chunks if chunk.pages is None), request)

    def _awaits_a_follower(self) -> bool:
        """Whether one more chunk lets a request join the first round of all that decode, on the same document."""
        decoding = self.decoding()
        if any(self.running[request].last_turn for request in decoding):
            return False
        documents = set(map(self._document, decoding))
        for request, history in self._runnable(prefilling=True).items():
            nearly_read = len(request.tokens) - history.length <= 2 * self.limits.prefill_chunk_tokens
            if nearly_read and self._document(request) in documents:
                return True
        return False

    def _preempt_youngest(self) -> None:
        assert len(self.running) > 1, "a request that cannot fit alone is refused when it arrives"
        request, state = self.running.popitem()
        self.cache.close(state.history)
        self.waiting.appendleft(request)
        self.preemptions += 1
        self._just_preempted = True
        request.lose_kv()

    def _fits(self, candidate: Request) -> bool:
        together = {request: self._keys[request] for request in (*self.running, candidate)}
        return not self.running or fit_together(together, self.cache, self.limits)
