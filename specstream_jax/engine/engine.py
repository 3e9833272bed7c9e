"""The round: schedule, propose, verify, accept, commit, offload."""

from collections.abc import Hashable

from jax.profiler import TraceAnnotation

from offload import History
from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.progress import report_progress
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.core.results import Stats
from specstream_jax.drafting import Drafter
from specstream_jax.drafting.width import Load, Measurement, WidthController
from specstream_jax.engine.runtime import explaining_memory
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.engine.stats import Counters
from specstream_jax.engine.warm_up import WarmUp
from specstream_jax.executor import Executor

_NO_LOAD = Load(requests=0, context_tokens=0, transfer_seconds=0.0)


class Engine:
    """Runs requests, a round at a time, on the caller's thread."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        drafter: Drafter,
        widths: WidthController,
        warm_up: WarmUp,
    ) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.drafter = drafter
        self.widths = widths
        self.warm_up = warm_up
        self.stepping = False
        self._drafting: dict[Request, History] = {}  # the requests that the drafter has open
        self.reset_stats()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: Request, call: Hashable = None) -> None:
        """Requests with the same `call` belong together. While one call has the engine to itself, it repeats."""
        clock = self.executor.clock
        if self.scheduler.repeatable and not self.busy:
            clock.restart()
            self.widths.forget()
            self.drafter.forget()
        self.scheduler.add(request, call)
        clock.follows_table = self.scheduler.one_call

    def remove(self, request: Request) -> None:
        """Frees all that a request holds, whether it has ended, is running or still waits."""
        self.scheduler.remove(request)
        if self._drafting.pop(request, None):
            self.drafter.close(request)

    def step(self) -> list[Request]:
        """Runs one round, and returns its requests. If it is interrupted, they all start over from their tokens."""
        self.stepping = True
        running = []
        try:
            with explaining_memory():
                self.warm_up.load_costs()
                self.scheduler.admit(self.warm_up.can_offload)
                running = list(self.scheduler.running)
                batch = self._round()
        except BaseException as error:
            goes_on = isinstance(error, MemoryError) and self._shed_longest(error)
            self._recover()
            if not goes_on:
                raise
            return [request for request in running if request.done]
        finally:
            self.stepping = False
        if not batch.entries:
            self.warm_up.pause()
        return [entry.request for entry in batch.entries]

    def close(self) -> None:
        self.warm_up.cancel()
        self.drafter.shut_down()
        self.executor.close()

    def reset_stats(self) -> None:
        self._counters = Counters(self.executor, self.scheduler)
        self.drafter.reset_counts()
        self._counters.note_memory(self.drafter)

    def stats(self) -> Stats:
        return self._counters.stats(self.drafter)

    def _round(self) -> Batch:
        clock = self.executor.clock
        with TraceAnnotation("schedule"):
            load, batch = self._schedule()
        if not batch.entries:
            return batch
        with TraceAnnotation("propose"):
            mark = clock.mark()
            proposals = self._propose(batch)
            draft_seconds = clock.since(mark)
        with TraceAnnotation("verify" if batch.decoding else "prefill"):
            pending = self.executor.submit(batch, proposals)
            if batch.decoding:
                self.drafter.while_verifying(pending)
            result = pending.result()
        with TraceAnnotation("commit"):
            self._counters.note_memory(self.drafter)
            taken = self.scheduler.update(batch, result)
            self.drafter.observe(batch, result)
            self._counters.record(batch, proposals, taken)
            self._counters.note_memory(self.drafter)
        with TraceAnnotation("offload"):
            self._release(batch)
            self.scheduler.rebalance()
            self._counters.note_memory(self.drafter)
        self._record_width(load, batch, result, draft_seconds)
        return batch

    def _schedule(self) -> tuple[Load, Batch]:
        if self.scheduler.prefill_is_next():
            load = _NO_LOAD
            batch = self.scheduler.schedule_prefill()
        elif decoding := self.scheduler.decoding():
            load = self._load(decoding)
            width = self.widths.choose(load)
            groups = self.drafter.prepare(decoding, width, load.transfer_seconds)
            batch = self.scheduler.schedule_decode(width, groups)
        else:
            return _NO_LOAD, Batch([])
        self._open_drafts(batch)
        return load, batch

    def _load(self, decoding: dict[Request, History]) -> Load:
        offloaded = {chunk for history in decoding.values() for chunk in history.offloaded_chunks()}
        tokens = sum(history.length for history in decoding.values())
        return Load(len(decoding), tokens, self.executor.transfer_seconds(offloaded))

    def _open_drafts(self, batch: Batch) -> None:
        """Tells the drafter who has been preempted, and who runs for the first time."""
        for request, history in list(self._drafting.items()):
            if self.scheduler.history(request) is not history:
                del self._drafting[request]
                self.drafter.close(request)
        for entry in batch.entries:
            if entry.request not in self._drafting:
                self._drafting[entry.request] = entry.history
                self.drafter.open(entry.request)

    def _propose(self, batch: Batch) -> list[Proposal]:
        """For each entry. That of a prefill chunk is its last token alone."""
        requests = [entry.request for entry in batch.decoding]
        widths = [entry.max_tokens for entry in batch.decoding]
        drafted = iter(self.drafter.propose(requests, widths) if requests else ())
        return [Proposal.chain(entry.known[-1:]) if entry.prefill else next(drafted) for entry in batch.entries]

    def _release(self, batch: Batch) -> None:
        for entry in batch.entries:
            request = entry.request
            prompt_tokens = len(request.tokens) - (entry.logits != "none" and not request.error)
            if entry.prefill and prompt_tokens > self.scheduler.limits.prefill_chunk_tokens:
                report_progress("Reading the prompt", entry.history.length, prompt_tokens, "token")
            if request.done:
                self.remove(request)

    def _record_width(self, load: Load, batch: Batch, result: RoundResult, draft_seconds: float | None) -> None:
        offers = []
        for entry, accepted in zip(batch.entries, result.accepted, strict=True):
            if not entry.prefill:
                offers.append((entry.max_tokens, accepted.path))
        if offers and draft_seconds is not None and result.seconds is not None:
            self.widths.record(batch.width, load, Measurement(draft_seconds, result.seconds, offers))

    def _shed_longest(self, error: MemoryError) -> bool:
        """Fails the request that needs the most memory, so that the others can go on. False if there is none."""
        unfinished = [request for request in reversed(self.scheduler.running) if not request.done]
        if unfinished:
            longest = max(unfinished, key=lambda request: len(request.tokens))
            longest.error = MemoryError(str(error))  # a new one, whose traceback holds no arrays
        return bool(unfinished)

    def _recover(self) -> None:
        self._drafting.clear()
        self.scheduler.requeue_all()
        with explaining_memory():
            self.executor.recover()
            self.drafter.recover()
