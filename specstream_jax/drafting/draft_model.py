"""A draft model, and the KV that it keeps of each request. It serves the inline drafter and the worker alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node
from specstream_jax.core.request import Request
from specstream_jax.drafting.draft_context import Contexts
from specstream_jax.drafting.drafter import SelfDrafted
from specstream_jax.executor import DraftExecutor, DraftStep
from specstream_jax.executor.sampler import Children

MOST_PENDING = 8  # tokens that a step takes in on its way; more get a pass of their own


class DraftModel:
    """A `Scorer`. It samples with the target's settings and the target's noise, so the two models tend to agree."""

    level_by_level = False

    def __init__(self, executor: DraftExecutor, windowed: bool = False) -> None:
        """It is `windowed` if the user has asked for its context to be short."""
        self.executor = executor
        self._waits = not executor.shape.program_set.runs_ahead  # for a prefill in the target's process
        self._contexts = Contexts(executor.cache, executor.shape.model.max_context, warns=not windowed)

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        self._contexts.open(request, prompt_ratio)

    def close(self, request: Request) -> None:
        self._contexts.close(request)
        self.executor.forget(request)

    def restore(self, request: Request, length: int) -> bool:
        tier = self.executor.tier
        if tier is None or not self._contexts.seat(request):
            return False
        context = self._contexts[request]
        return tier.restorer.advance(context.history, context.resume)

    def recover(self) -> None:
        self._contexts.clear()
        self.executor.recover()

    def shut_down(self) -> None:
        self._contexts.clear()
        self.executor.close()

    def pending(self, request: Request) -> int:
        """Committed tokens that have no KV in the pool yet."""
        context = self._contexts[request]
        return len(context.tokens) - context.history.length

    def held(self, max_drafts: Mapping[Node, int]) -> Iterator[list[Entry]]:
        """First it catches up with the requests."""
        waiting = {start.request: count for start, count in max_drafts.items()}
        while behind := {request: 1 for request, count in waiting.items() if self._is_behind(request, count)}:
            if not self.prefill(behind, self._waits):
                break
        while entries := self.hold(waiting):
            yield entries
            for entry in entries:
                del waiting[entry.request]

    def score(self, steps: Sequence[DraftStep]) -> list[Children]:
        return self.executor.score(steps)

    def observe(self, batch: Batch, result: RoundResult) -> None:
        running = [entry for entry in batch.entries if not entry.request.done]
        self.commit(entry.request for entry in running)
        # The draft prefills in step with the target, so that no decoding round has to wait for a whole prompt.
        leave = {entry.request: self._to_leave(entry) for entry in running if not entry.request.rounds}
        while self.prefill(leave, self._waits):
            pass

    def observe_drafts(self, drafted: Sequence[SelfDrafted]) -> None:
        """It needs only their tokens, which the next start has."""

    def hold(self, max_drafts: Mapping[Request, int]) -> list[Entry]:
        """As the executor's, with each request's pending tokens as the known ones."""
        entries = []
        for request, count in max_drafts.items():
            if self._contexts.seat(request):
                context = self._contexts[request]
                entries.append(Entry(request, context.history, context.pending, count))
        return self.executor.hold(entries)

    def commit(self, requests: Iterable[Request]) -> None:
        """Moves the KV that the frontier holds of their newly committed tokens to the pool."""
        entries = []
        for request in self._contexts.make_room(filter(self.executor.holds, requests)):
            context = self._contexts[request]
            # The last committed token stays pending, since its logits are needed.
            entries.append(Entry(request, context.history, context.pending[:-1]))
        self.executor.keep(entries)

    def prefill(self, leave: Mapping[Request, int], waits: bool = True) -> bool:
        """Runs one chunk of the requests' pending tokens, but for the last few of each. False if there is none."""
        behind = [request for request in leave if self.pending(request) > leave[request]]
        contexts = {request: self._contexts[request] for request in self._contexts.make_room(behind)}
        # Making room may have narrowed a window to fewer tokens than are to be left.
        ends = {request: max(0, len(context.tokens) - leave[request]) for request, context in contexts.items()}
        # First what a repeat would find in the prefix cache, so that the rest is computed alike in both.
        cacheable = {}
        for request, context in contexts.items():
            if context.history.length < min(context.resume, ends[request]):
                cacheable[request] = min(context.resume, ends[request])

        shape = self.executor.shape
        cache = self.executor.cache
        entries: list[Entry] = []
        room = shape.max_tokens
        for request, end in (cacheable or ends).items():
            history = contexts[request].history
            chunk = contexts[request].tokens[history.length : cache.chunk_end(history, min(end, history.length + room))]
            if chunk and len(entries) < shape.max_requests:
                entries.append(Entry(request, history, chunk, logits="none", prefill=True))
                room -= len(chunk)
        if not entries:
            return False
        pending = self.executor.submit(Batch(entries))
        pending.issue()
        if waits:
            pending.result()
        for entry in entries:
            cache.prefilled(entry.history, len(entry.known))
        return True

    def _is_behind(self, request: Request, drafts: int) -> bool:
        """A hybrid's frontier may have no more rows than the drafts need."""
        spare_rows = self.executor.shape.draft_rows - drafts
        return self.pending(request) > max(1, min(MOST_PENDING, spare_rows))

    def _to_leave(self, entry: Entry) -> int:
        """The prompt's last tokens wait for the first of the output, as they would after a hit in the prefix cache."""
        request = entry.request
        context = self._contexts[request]
        target_lacks = len(request.tokens) - entry.history.length
        return target_lacks if request.output_length else max(target_lacks, len(context.tokens) - context.resume)
