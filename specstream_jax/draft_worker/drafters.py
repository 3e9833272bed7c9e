"""The drafters whose model runs in another process."""

import time
from collections.abc import Callable, Mapping, Sequence

from pallas_kernels.runtime import Program
from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.draft_worker.admission import Admission, Regime
from specstream_jax.draft_worker.link import DraftLink
from specstream_jax.draft_worker.spectre import ModeSwitch
from specstream_jax.drafting import Drafter
from specstream_jax.executor import Pending

_POLL_SECONDS = 1e-3


class SerialDrafter(Drafter):
    """Asks for each round's drafts and waits for them. Its subclasses also have the worker draft ahead."""

    name = "model"
    sits_out = False  # the worker learns of tokens as it is asked for drafts

    def __init__(self, link: DraftLink, stop_worker: Callable[[], None] | None = None) -> None:
        """`stop_worker` is given for a worker of our own, whose KV is on the target's devices."""
        self.link = link
        self._stop_worker = stop_worker
        self._ahead: dict[Request, int] = {}  # how far a guess must reach to serve the next round too
        self._width = 1

    def open(self, request: Request) -> None:
        self.link.open(request)

    def close(self, request: Request) -> None:
        del self.link.mirrors[request]
        if not self.link.mirrors:  # there may be no next round to tell the worker in
            self.link.sync()

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        link = self.link
        self._width = max(widths)
        mirrors = [self.link.mirrors[request] for request in requests]
        link.round += 1
        for mirror, width in zip(mirrors, widths, strict=True):
            mirror.until = len(mirror.request.tokens) + width - 1
        sync = link.sync()
        if self._width > 1 and self._waits():
            link.wait(mirrors, sync)
        proposals = []
        self._ahead = {}
        for request, mirror, width in zip(requests, mirrors, widths, strict=True):
            drafts = mirror.guess[: width - 1]
            proposals.append(Proposal.chain(request.tokens[-1:] + drafts))
            if width > 1:
                self._ahead[request] = min(len(request.tokens) + len(drafts) + width, request.max_length - 1)
        return proposals

    def observe(self, batch: Batch, result: RoundResult) -> None:
        for entry in batch.entries:
            self.link.mirrors[entry.request].computed = entry.history.length
        self.link.sync()
        self._ahead = {}

    @property
    def device_kv_bytes(self) -> int:
        """As the worker last reported it. It reports only with drafts, so with no request open that is stale."""
        return self.link.device_kv_bytes if self._stop_worker and self.link.mirrors else 0

    def counts(self) -> Mapping[str, int]:
        return self.link.counts

    def reset_counts(self) -> None:
        self.link.counts.clear()

    def recover(self) -> None:
        self.link.mirrors.clear()
        self._ahead = {}

    def shut_down(self) -> None:
        self.link.close()
        if self._stop_worker:
            self._stop_worker()

    def _waits(self) -> bool:
        return True


class SpectreDrafter(SerialDrafter):
    """The worker has devices of its own, and drafts the next round while the target verifies this one.

    An ordinary round waits until rolled-back requests have new drafts. A parallel round verifies their root alone.
    """

    def __init__(self, link: DraftLink, mode: str) -> None:
        super().__init__(link)
        self._mode = mode
        self._switch = ModeSwitch()
        self._start = 0.0
        self._drafted: set[Request] = set()

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        proposals = super().propose(requests, widths)
        self._drafted = {request for request, tree in zip(requests, proposals, strict=True) if len(tree.tokens) > 1}
        return proposals

    def while_verifying(self, pending: Pending) -> None:
        for request, until in self._ahead.items():
            self.link.mirrors[request].until = until
        self.link.sync()
        self._start = time.monotonic()

    def observe(self, batch: Batch, result: RoundResult) -> None:
        speculated = self._ahead
        seconds = time.monotonic() - self._start
        super().observe(batch, result)
        if speculated:
            outcomes = zip(batch.entries, result.accepted, strict=True)
            lengths = [len(accepted.path) for entry, accepted in outcomes if entry.request in self._drafted]
            self._switch.record(seconds, lengths, [not self.link.mirrors[request].guess for request in speculated])

    def _waits(self) -> bool:
        timing = (self._width, self.link.step_seconds)
        if self._mode == "ordinary" or self._switch.draft_is_the_bottleneck(*timing):
            return True
        parallel = self._mode == "parallel" or self._switch.favours_parallel(*timing)
        self.link.counts["parallel_rounds"] += parallel
        return not parallel


class SharedGpuDrafter(SerialDrafter):
    """The worker shares the target's GPUs, and drafts ahead only a granted token at a time."""

    def __init__(self, link: DraftLink, stop_worker: Callable[[], None], admission: Admission) -> None:
        super().__init__(link, stop_worker)
        self.admission = admission
        self._open_grant: int | None = None
        self._compiled: int | None = None  # set while a round is being timed

    def while_verifying(self, pending: Pending) -> None:
        if not self._ahead or not self.link.breaker.closed:
            return
        regime = Regime.of(len(self._ahead), sum(len(request.tokens) for request in self._ahead), self._width)
        self.admission.begin(regime, self.link.step_seconds, time.monotonic())
        self._open_grant = None
        self._compiled = Program.compiled
        issuing = True
        while True:
            # The target's programs are issued first and nothing waits meanwhile, so granting never stalls the link.
            issuing = issuing and pending.advance()
            self._take_ack(0 if issuing else _POLL_SECONDS)
            latest_start = self.admission.latest_start(*pending.progress(), time.monotonic())
            short = self._short() if latest_start else []
            if not (latest_start and short):
                return
            if self._open_grant is None:
                self._open_grant = self.link.grant(short, latest_start)
                self.admission.granted()

    def observe(self, batch: Batch, result: RoundResult) -> None:
        if self._compiled == Program.compiled:
            self._take_ack(0)
            self.admission.end(time.monotonic(), self.link.step_seconds)
        self._compiled = None
        super().observe(batch, result)

    def _take_ack(self, timeout: float) -> None:
        if self._open_grant is not None:
            self.link.receive(timeout)
            if (ack := self.link.ack) and ack.grant == self._open_grant:
                self._open_grant = None
                self.admission.acknowledged(ack.seconds)
                self.link.counts["overlapped_steps"] += ack.seconds is not None

    def _short(self) -> list[Request]:
        mirrors = self.link.mirrors
        return [each for each, until in self._ahead.items() if len(each.tokens) + len(mirrors[each].guess) < until]
