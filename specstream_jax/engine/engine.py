"""The round: schedule, propose, verify, accept, commit, offload."""

import contextlib
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.profiler import TraceAnnotation

from offload import Drain, History, offloaded_chunks
from offload.disk import DiskFolder
from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.progress import report_progress
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.core.results import Stats
from specstream_jax.drafting import Drafter
from specstream_jax.drafting.width import Load, Measurement, WidthController
from specstream_jax.engine.recorder import Opened, Recorder
from specstream_jax.engine.restoring import Restoring
from specstream_jax.engine.runtime import explaining_memory
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.engine.stats import Counters
from specstream_jax.engine.warm_up import WarmUp
from specstream_jax.executor import Executor, Pending

_NO_LOAD = Load(requests=0, context_tokens=0, transfer_seconds=0.0)
_MASK_PAUSE_SECONDS = 0.002


class _Round(NamedTuple):
    """One that has been issued."""

    load: Load
    batch: Batch
    proposals: Sequence[Proposal]  # none at width 1
    draft_seconds: float | None
    typical: bool  # of its width. It is not if only some of its requests could draft for themselves
    pending: Pending
    recorded: Opened | None  # if a request of it has a trace


class Engine:
    """Runs requests, a round at a time, on the caller's thread."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        drafter: Drafter,
        widths: WidthController,
        warm_up: WarmUp,
        disk: DiskFolder | None = None,
    ) -> None:
        """It closes the `disk`, in which its executors' tiers keep their records."""
        self.executor = executor
        self.scheduler = scheduler
        self.drafter = drafter
        self.widths = widths
        self.warm_up = warm_up
        self.stepping = False
        self._drafting: dict[Request, History] = {}  # the requests that the drafter has open
        self._preemptions = 0  # of which it has been told
        self._ahead: _Round | None = None  # issued before the last round's result was read
        self._damaged = False  # the device's state must be made anew before the next round
        self.disk = disk
        self._drain = Drain([each.tier.backlog for each in (executor, *drafter.executors) if each.tier])
        self._restoring = Restoring(executor.tier, scheduler, drafter, self._open_draft) if executor.tier else None
        self._recorder = Recorder(executor)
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
        with self._drain.lock:
            self._free(request)
            if not self.busy:
                self._ahead = None
                self._drain.start()

    def step(self) -> list[Request]:
        """Runs one round, and returns its requests. If it is interrupted, they all start over from their tokens."""
        with self._drain.lock:
            return self._step()

    def finish_writes(self) -> None:
        """Hands the tiers' stores all that they had no room for. Any thread may call it."""
        self._drain.finish()

    def close_disk(self) -> None:
        """Finishes the writes first. Any thread may call it."""
        self.finish_writes()
        if self.disk:
            self.disk.close()

    def reset_prefix_cache(self) -> bool:
        """Forgets all KV in memory, once the disk has it. False, with nothing forgotten, while a request is open."""
        if self.busy:
            return False
        self.finish_writes()
        with self._drain.lock, explaining_memory():
            self._damaged = True
            self._recover()
        return True

    def close(self) -> None:
        self._ahead = None
        self.warm_up.cancel()
        try:
            if self._restoring:
                with self._drain.lock:
                    for request in list(self.scheduler.running):
                        self._free(request)  # which saves its last pages
            self.close_disk()
        finally:
            with self._drain.lock:
                self.drafter.shut_down()
                self.executor.close()

    def reset_stats(self) -> None:
        self._counters = Counters(self.executor, self.scheduler, self.disk)
        self.drafter.reset_counts()
        self._counters.note_memory(self.drafter)

    def stats(self) -> Stats:
        return self._counters.stats(self.drafter)

    def _free(self, request: Request) -> None:
        self.scheduler.remove(request)
        if self._drafting.pop(request, None):
            self.drafter.close(request)

    def _step(self) -> list[Request]:
        self.stepping = True
        running: list[Request] = []
        try:
            with explaining_memory():
                self._recover()
                self.warm_up.load_costs()
                self.scheduler.admit(self.warm_up.can_offload)
                awaits_mask = self.scheduler.hold_unready()
                running = list(self.scheduler.running)
                in_flight = {entry.request for entry in self._ahead.batch.entries} if self._ahead else set()
                awaits_disk = self._restoring is not None and self._restoring.advance(in_flight)
                batch = Batch([]) if self.scheduler.paused else self._round()
                if self._restoring:
                    self._drain.advance()
        except BaseException as error:
            running = list(dict.fromkeys([*running, *self.scheduler.running]))
            goes_on = isinstance(error, MemoryError) and self._shed_longest(error)
            self._start_over()
            if not goes_on:
                raise
            return [request for request in running if request.done]
        finally:
            self.stepping = False
        if not batch.entries and awaits_mask:
            time.sleep(_MASK_PAUSE_SECONDS)
        elif not batch.entries and self._restoring and awaits_disk:
            self._restoring.pause()
        elif not batch.entries:
            self.warm_up.pause()
        return [entry.request for entry in batch.entries]

    def _round(self) -> Batch:
        current = self._ahead or self._start()
        self._ahead = None
        if current is None:
            return Batch([])
        # One that was issued ahead may hold requests that have ended since.
        live = [entry.request in self.scheduler.running for entry in current.batch.entries]
        batch = current.batch.only(live)
        self.scheduler.advance(batch)
        if self._may_run_ahead(current):
            self.scheduler.await_tokens(current.pending.issue().next_tokens())
            self._ahead = self._start(ahead=True)
        with TraceAnnotation("verify" if batch.decoding else "prefill"):
            result = current.pending.result().only(live)
        with TraceAnnotation("commit"):
            self._counters.note_memory(self.drafter)
            taken = self.scheduler.update(batch, result)
            self._recorder.record(current.recorded, batch, result, taken)
            self._observe(batch, result)
            self._counters.record(batch, current.proposals, taken)
            self._counters.note_memory(self.drafter)
        self._record_width(current, batch, result)
        with TraceAnnotation("offload"):
            self._release(batch)
            self.scheduler.rebalance()
            self._counters.note_memory(self.drafter)
            self._prefetch(batch)
        return batch

    def _start(self, ahead: bool = False) -> _Round | None:
        """Issues a round, if one can run. One that is `ahead` of the last one's result can only be of width 1."""
        clock = self.executor.clock
        self._recorder.begin()
        with TraceAnnotation("schedule"):
            load, batch = self._schedule(ahead)
        if not batch.entries:
            return None
        with TraceAnnotation("propose"):
            mark = clock.mark()
            proposals = [] if batch.width == 1 and self.drafter.sits_out else self._propose(batch)
            draft_seconds = clock.since(mark)
            typical = not load.copied or self._all_covered(batch)
            meanwhile = bool(proposals and batch.decoding) and self.drafter.needs_the_device
            drafts = self._recorder.drafts(batch, proposals, self.drafter)
        with TraceAnnotation("verify" if batch.decoding else "prefill"):
            pending = self.executor.submit(batch._replace(drafts_meanwhile=meanwhile), proposals)
            if proposals and batch.decoding:
                self.drafter.while_verifying(pending)
            pending.issue()
        return _Round(load, batch, proposals, draft_seconds, typical, pending, self._recorder.issued(batch, drafts))

    def _may_run_ahead(self, current: _Round) -> bool:
        """Without drafts, the lengths after a round are known. A logits processor would need the tokens too."""
        if current.proposals or not self.executor.shape.program_set.runs_ahead:
            return False
        if self._restoring and self._restoring.has_more():
            return False
        sampled = [entry.request for entry in current.batch.entries if entry.logits != "none"]
        has_processors = any(request.logits_processors for request in sampled)
        return not has_processors and self.scheduler.may_run_ahead(gives_tokens=bool(sampled))

    def _schedule(self, ahead: bool) -> tuple[Load, Batch]:
        if self.scheduler.prefill_is_next():
            load = _NO_LOAD
            batch = self.scheduler.schedule_prefill()
        elif decoding := self.scheduler.decoding():
            load = self._load(decoding)
            width = self.widths.choose(load)
            if ahead and width > 1:
                self.widths.put_back(width)
                return _NO_LOAD, Batch([])
            groups = self.drafter.prepare(decoding, width, load.transfer_seconds)
            batch = self.scheduler.schedule_decode(width, groups)
        else:
            return _NO_LOAD, Batch([])
        self._open_drafts(batch)
        return load, batch

    def _load(self, decoding: dict[Request, History]) -> Load:
        streaming = decoding.values() if self.executor.cache.chunks.any_in_use else ()
        offloaded = offloaded_chunks(streaming)
        tokens = sum([history.length for history in decoding.values()])
        copy = self.executor.cache.draft_copy
        copied = copy is not None and any(map(copy.covers, streaming))
        return Load(len(decoding), tokens, self.executor.transfer_seconds(offloaded), copied)

    def _all_covered(self, batch: Batch) -> bool:
        copy = self.executor.cache.draft_copy
        streaming = (entry.history for entry in batch.decoding if entry.history.offloaded_chunks())
        return copy is None or all(map(copy.covers, streaming))

    def _open_drafts(self, batch: Batch) -> None:
        """Tells the drafter who has been preempted, and who runs for the first time."""
        if self.scheduler.preemptions != self._preemptions:
            self._preemptions = self.scheduler.preemptions
            for request, history in list(self._drafting.items()):
                if self.scheduler.history(request) is not history:
                    del self._drafting[request]
                    self.drafter.close(request)
        for entry in batch.entries:
            self._open_draft(entry.request, entry.history)

    def _open_draft(self, request: Request, history: History) -> None:
        if request not in self._drafting:
            self._drafting[request] = history
            self.drafter.open(request)

    def _propose(self, batch: Batch) -> list[Proposal]:
        """For each entry. That of a prefill chunk is its last token alone."""
        decoding = batch.decoding
        requests = [entry.request for entry in decoding]
        widths = [1 + entry.max_drafts for entry in decoding]
        proposals = self.drafter.propose(requests, widths) if requests else []
        if len(decoding) == len(batch.entries):
            return proposals
        drafted = iter(proposals)
        return [Proposal.chain(entry.known[-1:]) if entry.prefill else next(drafted) for entry in batch.entries]

    def _observe(self, batch: Batch, result: RoundResult) -> None:
        """Scheduling the round ahead may have preempted some of its requests."""
        still_open = [entry.request in self._drafting for entry in batch.entries]
        self.drafter.observe(batch.only(still_open), result.only(still_open))

    def _prefetch(self, batch: Batch) -> None:
        """If this round held all that run, so will the next, unless a request arrives."""
        if self._ahead or not self.executor.cache.chunks.any_in_use:
            return
        histories = [entry.history for entry in batch.entries if not entry.request.done]
        if len(histories) == len(self.scheduler.running):
            self.executor.prefetch(histories)

    def _release(self, batch: Batch) -> None:
        for entry in batch.entries:
            request = entry.request
            if entry.prefill:
                took_one = entry.logits != "none" and not request.error and request.output_length > 0
                prompt_tokens = len(request.tokens) - took_one
                if prompt_tokens > self.scheduler.limits.prefill_chunk_tokens:
                    report_progress("Reading the prompt", entry.history.length, prompt_tokens, "token")
            if request.done:
                self.remove(request)

    def _record_width(self, issued: _Round, batch: Batch, result: RoundResult) -> None:
        if len(self.widths.widths) == 1:
            return
        pairs = zip(batch.entries, result.accepted, strict=True)
        offers = [(1 + entry.max_drafts, accepted.path) for entry, accepted in pairs if not entry.prefill]
        if offers and issued.typical and issued.draft_seconds is not None and result.seconds is not None:
            verify_seconds = result.seconds * self.executor.decoding_share(batch)
            self.widths.record(batch.width, issued.load, Measurement(issued.draft_seconds, verify_seconds, offers))

    def _shed_longest(self, error: MemoryError) -> bool:
        """Fails the request that needs the most memory, so that the others can go on. False if there is none."""
        unfinished = [request for request in reversed(self.scheduler.running) if not request.done]
        if unfinished:
            longest = max(unfinished, key=lambda request: len(request.tokens))
            longest.error = MemoryError(str(error))  # a new one, whose traceback holds no arrays
        return bool(unfinished)

    def _start_over(self) -> None:
        self._ahead = None
        self._drafting.clear()
        self.scheduler.requeue_all()
        self._damaged = True
        with contextlib.suppress(MemoryError), explaining_memory():  # the next round tries again, and reports it
            self._recover()

    def _recover(self) -> None:
        if self._damaged:
            self.executor.recover()
            self.drafter.recover()
            self._damaged = False
