"""The round: schedule, propose, verify, accept, commit, offload."""

import time
from collections import Counter
from collections.abc import Sequence

import jax
from jax.profiler import TraceAnnotation

from pallas_kernels.runtime import Program, compile_together
from specstream_jax.core.progress import report_progress
from specstream_jax.core.proposal import Proposal, accept
from specstream_jax.core.request import Request, SampledToken
from specstream_jax.core.results import Stats
from specstream_jax.drafting import Drafter, Outcome
from specstream_jax.engine.forward import Computed, Forward
from specstream_jax.engine.runtime import explaining_memory
from specstream_jax.engine.scheduler import Scheduler, Work
from specstream_jax.engine.width import Load, Measurement, WidthController
from specstream_jax.executor.sampler import Node, Sampler
from specstream_jax.executor.shapes import FEWEST_PREFILL_ROWS, bucket, buckets


class Engine:
    """Runs requests, a round at a time, on the caller's thread."""

    def __init__(
        self, forward: Forward, scheduler: Scheduler, sampler: Sampler, drafter: Drafter, widths: WidthController
    ) -> None:
        self.forward, self.runner, self.scheduler, self.sampler = forward, forward.runner, scheduler, sampler
        self.drafter, self.widths = drafter, widths
        self._drafting: dict[Request, object] = {}  # the requests that the drafter has open, with their histories
        self.stepping = False
        self.reset_stats()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Frees all that a request holds, whether it has ended, is running or still waits."""
        self.scheduler.remove(request)
        if self._drafting.pop(request, None):
            self.drafter.close(request)

    def step(self) -> list[Request]:
        """Runs one round, and returns its requests. If it is interrupted, they all start over from their tokens."""
        self.stepping, before = True, []
        try:
            self.scheduler.admit()
            before = list(self.scheduler.running)
            with explaining_memory():
                work = self._prefill_round() if self.scheduler.prefill_is_next() else self._decoding_round()
        except BaseException as error:
            goes_on = isinstance(error, MemoryError) and self._shed_longest(error)
            self._recover()
            if not goes_on:
                raise
            return [request for request in before if request.done]
        finally:
            self.stepping = False
        return [item.request for item in work]

    def _decoding_round(self) -> list[Work]:
        if not self.scheduler.running:
            return []
        with TraceAnnotation("schedule"):
            streamed, load = self.runner.staging.streamed_bytes, self._load()
            width = self.widths.choose(load)
            groups = self.drafter.prepare(self.scheduler.decoding(), width, load.transfer_seconds)
            work = self._opened(self.scheduler.schedule_decode(width, groups))
        if not work:
            return []
        compiled, start = Program.compiled, time.perf_counter()
        with TraceAnnotation("propose"):
            proposals = self.drafter.propose([item.request for item in work], [item.rows for item in work])
        proposed = time.perf_counter()
        with TraceAnnotation("verify"):
            computed, picks = self._verify(work, proposals)
        end = time.perf_counter()
        with TraceAnnotation("accept"):
            paths = list(map(self._accept, [item.request for item in work], computed.trees, picks))
        self._commit(work, computed, paths)
        self._offload()

        if Program.compiled == compiled:
            offers = [(item.rows, path) for item, path in zip(work, paths, strict=True)]
            self.widths.record(width, load, Measurement(proposed - start, end - proposed, offers))
        self._totals.update(
            rounds=1,
            request_rounds=len(work),
            draft_tokens=sum(len(tree.tokens) - 1 for tree in proposals),
            accepted_tokens=sum(len(path) - 1 for path in paths),
            streamed_bytes=self.runner.staging.streamed_bytes - streamed,
        )
        return work

    def _prefill_round(self) -> list[Work]:
        """The same pass on slices of prompts: every token is accepted, and only a prompt's last row gets logits."""
        with TraceAnnotation("schedule"):
            work = self._opened(self.scheduler.schedule_prefill())
        if not work:
            return []
        streamed = self.runner.staging.streamed_bytes
        with TraceAnnotation("prefill"):
            computed, picks = self._prefill(work)
        for request, history, rows in work:
            if len(request.tokens) > self.scheduler.limits.prefill_chunk_tokens:
                report_progress("Reading the prompt", history.length + rows, len(request.tokens), "token")
            taken = request.extend([picks[request]]) if request in picks else 0
            self._totals.update(output_tokens=taken, prefill_tokens=rows)
        self._commit(work, computed, [range(item.rows) for item in work])
        self._offload()
        self._totals.update(prefill_streamed_bytes=self.runner.staging.streamed_bytes - streamed)
        # Or the next decoding round would be timed with this slice in it.
        jax.block_until_ready([runner.store.pool[-1] for runner in (self.runner, *self.drafter.runners)])
        return work

    def _verify(self, work: Sequence[Work], proposals: Sequence[Proposal]) -> tuple[Computed, list[list[SampledToken]]]:
        """With the target's pick at each node that the pass kept."""
        computed = self.forward.verify(work, proposals, self.drafter.verifying)
        trees = list(zip(work, computed.trees, strict=True))
        nodes = [Node(item.request, path) for item, tree in trees for path in tree.paths()]
        picks = iter(self._pick(computed, [row for rows in computed.rows for row in rows[:-1]], nodes))
        return computed, [[next(picks) for _ in tree.tokens] for tree in computed.trees]

    def _prefill(self, work: Sequence[Work]) -> tuple[Computed, dict[Request, SampledToken]]:
        """With the first token of each request whose prompt has ended."""
        slices = [request.tokens[history.length : history.length + rows] for request, history, rows in work]
        computed = self.forward.prefill(work, list(map(Proposal.chain, slices)))
        last_rows = {
            request: rows[tokens - 1]
            for (request, history, tokens), rows in zip(work, computed.rows, strict=True)
            if history.length + tokens == len(request.tokens)
        }
        picks = self._pick(computed, list(last_rows.values()), list(map(Node, last_rows)))
        return computed, dict(zip(last_rows, picks, strict=True))

    def _pick(self, computed: Computed, rows: Sequence[int], nodes: Sequence[Node]) -> list[SampledToken]:
        return self.sampler.pick(self.runner.logits(computed.hidden, rows, self.sampler.vocab_size), nodes)

    def _accept(self, request: Request, proposal: Proposal, picks: Sequence[SampledToken]) -> list[int]:
        path = accept(proposal, [pick.token for pick in picks])
        taken = request.extend([picks[node] for node in path])
        request.rounds += 1
        self._totals.update(output_tokens=taken, decoded_tokens=taken)
        return path[: max(taken, 1)]

    def _commit(self, work: Sequence[Work], computed: Computed, paths: Sequence[Sequence[int]]) -> None:
        with TraceAnnotation("commit"):
            parts = list(zip(work, computed.rows, paths, strict=True))
            accepted = [(item.history, [rows[node] for node in path]) for item, rows, path in parts]
            self._note_peak()
            self.runner.cache.commit(len(computed.hidden), accepted)
            outcomes = [
                Outcome(item.request, item.history.length, path, range(rows[path[-1]] + 1, rows[path[-1] + 1]))
                for item, rows, path in parts
            ]
            self.drafter.observe(outcomes, computed.hidden)
            self._note_peak()
            for item in work:
                if item.request.done:
                    self.remove(item.request)

    def _offload(self) -> None:
        with TraceAnnotation("offload"):
            self.scheduler.rebalance()
            self._note_peak()

    def _opened(self, work: list[Work]) -> list[Work]:
        """Tells the drafter who has been preempted, and who runs for the first time."""
        for request, history in list(self._drafting.items()):
            if self.scheduler.history(request) is not history:
                del self._drafting[request]
                self.drafter.close(request)
        for request, history, _ in work:
            if request not in self._drafting:
                self._drafting[request] = history
                self.drafter.open(request)
        return work

    def _load(self) -> Load:
        histories = [self.scheduler.history(request) for request in self.scheduler.decoding()]
        offloaded = {chunk for history in histories if history for chunk in history.offloaded_chunks()}
        tokens = sum(history.length for history in histories if history)
        return Load(len(histories), tokens, self.runner.transfer_seconds(offloaded))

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
            self.drafter.recover()
            self.runner.recover()

    def programs(self, lengths: Sequence[int] | None = None) -> list[Program]:
        """Every program that this engine can ever run, or can while its requests are at most these, in tokens."""
        limits, runner, programs = self.scheduler.limits, self.runner, []
        lengths = (lengths or [runner.shape.model.max_context] * limits.max_requests)[: limits.max_requests]
        offloads = runner.shape.staging_slots > 0 and runner.cache.may_offload(lengths)
        decoding = bucket(len(lengths) * self.widths.widest(offloads) * limits.rows_per_node)
        for rows in buckets(limits.max_rows):
            programs += self.drafter.programs(rows)
            if rows <= decoding or min(FEWEST_PREFILL_ROWS, limits.max_rows) <= rows <= limits.prefill_chunk_tokens:
                programs += self.forward.programs(rows, offloads)
                programs += self.sampler.programs(runner.shape.logit_tile(rows)).for_target
            programs += self.drafter.offloading_programs(rows, len(lengths)) if offloads else []
        return list(dict.fromkeys(programs))

    def warm_up(self, lengths: Sequence[int] | None = None) -> None:
        programs = self.programs(lengths)
        for done, _ in enumerate(compile_together(programs), 1):
            report_progress("Compiling", done, len(programs), "program")

    def close(self) -> None:
        self.drafter.shut_down()
        self.forward.close()

    def reset_stats(self) -> None:
        self._totals: Counter[str] = Counter()
        self.drafter.reset_counts()
        self._peak_bytes, self.scheduler.preemptions = 0, 0
        self._note_peak()

    def stats(self) -> Stats:
        totals, cache, layout = self._totals, self.runner.cache, self.runner.shape.layout
        return Stats(
            output_tokens=totals["output_tokens"],
            rounds=totals["rounds"],
            accept_length=totals["decoded_tokens"] / max(totals["request_rounds"], 1),
            draft_tokens=totals["draft_tokens"],
            accepted_tokens=totals["accepted_tokens"],
            streamed_bytes=totals["streamed_bytes"],
            prefill_streamed_bytes=totals["prefill_streamed_bytes"],
            prefill_tokens=totals["prefill_tokens"],
            preemptions=self.scheduler.preemptions,
            draft_outages=self.drafter.counts().get("outages", 0),
            draft_messages_dropped=self.drafter.counts().get("dropped", 0),
            device_kv_used_bytes=self.runner.used_bytes + self.drafter.device_kv_bytes,
            peak_device_kv_bytes=self._peak_bytes,
            host_kv_used_bytes=(cache.host_bytes - cache.cached_host_bytes) * layout.devices.count,
            host_kv_cached_bytes=cache.cached_host_bytes * layout.devices.count,
            draft_copy_bytes=cache.quantised_slots.rows_used * layout.token_bytes,
        )

    def _note_peak(self) -> None:
        self._peak_bytes = max(self._peak_bytes, self.runner.used_bytes + self.drafter.device_kv_bytes)
