"""Drafts for targets in other processes. It owns no thread: its host calls `receive` and `work` in turn."""

import hashlib
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from specstream_jax.core.logits_processors import logits_processors_for
from specstream_jax.core.options import MAX_WIDTH
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.draft_worker import protocol
from specstream_jax.draft_worker.chains import Chains
from specstream_jax.draft_worker.protocol import (
    Ack,
    Drafts,
    Grant,
    Guess,
    Hello,
    Opening,
    Stranger,
    Sync,
    Update,
    Welcome,
)
from specstream_jax.draft_worker.transport import Endpoint

HEARTBEAT_SECONDS = 1.0
FORGET_SECONDS = 60.0  # of silence, after which a target's KV is freed; it is rebuilt if the target returns
MAX_TARGETS = 64
READY_TOKENS = 16  # most tokens without KV that a step takes in itself, with no prefill
PREFILL_EVERY = 16  # steps, so that a busy target does not starve a new prompt


@dataclass
class _Job:
    request: Request
    computed: int = 0
    until: int = 0


@dataclass
class _Target:
    heard: float
    instance: int = field(default_factory=lambda: secrets.randbits(62))
    jobs: dict[int, _Job] = field(default_factory=dict)
    gaps: list[int] = field(default_factory=list)
    received: int = 0
    answers: int = 0
    round: int = 0
    sent: int = 0
    dropped: int = 0
    told: float = 0.0
    has_news: bool = False
    grant: Grant | None = None
    ack: Ack | None = None


class DraftWorker:
    def __init__(self, chains: Chains, vocabulary: Mapping[int, str], endpoint: Endpoint) -> None:
        self.chains = chains
        self.endpoint = endpoint
        self._vocabulary = dict(vocabulary)
        self.shares_devices = False  # then a target must wait out a prefill, which would slow its verification
        self.busy = False  # whether `work` may find something to do
        self._fingerprint = hashlib.sha256(msgspec.msgpack.encode(sorted(vocabulary.items()))).digest()
        self._targets: dict[bytes, _Target] = {}
        self._step_seconds = 0.0
        self._steps_in_a_row = 0

    def receive(self, timeout: float = 0) -> None:
        for peer, *frames in self.endpoint.receive(timeout):
            try:
                self._take(peer, protocol.decode(frames[-1]))
            except ValueError as error:
                if peer in self._targets:
                    self._targets[peer].dropped += 1
                if isinstance(error, protocol.OtherVersion):
                    self.endpoint.send(Stranger(), peer)
        now = time.monotonic()
        for peer, target in list(self._targets.items()):
            if now - target.heard > FORGET_SECONDS:
                self._close(self._targets.pop(peer), keep=())
            elif target.jobs and not self.busy and now - target.told > HEARTBEAT_SECONDS:
                self._report(peer, target)

    def work(self) -> None:
        """One draft step for all targets together, or one prefill chunk. Then it reports."""
        chains = self.chains
        jobs = [job for target in self._targets.values() for job in target.jobs.values()]
        chains.reconcile(job.request for job in jobs)
        wanted = {job.request: min(job.until - len(job.request.tokens), 2 * MAX_WIDTH) for job in jobs}
        granted = [target for target in self._targets.values() if self._admit(target, wanted)]
        ready = max(1, min(READY_TOKENS, chains.model.executor.shape.draft_rows // 2))
        behind = {job.request: job for job in jobs if chains.model.pending(job.request) > ready}
        leave = {request: max(1, len(request.tokens) - job.computed) for request, job in behind.items()}

        start = time.perf_counter()
        grown = []
        prefilled = self._steps_in_a_row >= PREFILL_EVERY and not granted and chains.model.prefill(leave)
        if not prefilled:
            grown = chains.step({request: length for request, length in wanted.items() if request not in behind})
        seconds = time.perf_counter() - start
        self._step_seconds = seconds if grown else self._step_seconds
        self._steps_in_a_row = self._steps_in_a_row + 1 if grown else 0
        self.busy = bool(grown) or prefilled or chains.model.prefill(leave)

        for target in granted:
            assert target.grant
            target.ack = Ack(target.grant.sequence, seconds if grown else None)
            target.grant = None
        for peer, target in self._targets.items():
            if target.has_news or (target.jobs and self.busy):
                self._report(peer, target)
                target.has_news = self.busy  # to say, at the end, that nothing more will come

    def recover(self) -> None:
        """Forgets everything after a step has failed. Targets shake hands again, and send their requests anew."""
        self._targets.clear()
        self.chains.recover()
        self.busy = False

    def close(self) -> None:
        self.endpoint.close()
        self.chains.model.executor.wait()
        self.chains.model.shut_down()

    def _take(self, peer: bytes, message: protocol.Message) -> None:
        target = self._targets.get(peer)
        if isinstance(message, Hello):
            if target or len(self._targets) < MAX_TARGETS:
                target = self._targets.setdefault(peer, _Target(time.monotonic()))
                target.received = 0  # a damaged number must not make all later messages look stale
                vocabulary = None if message.known_vocabulary == self._fingerprint else self._vocabulary
                self.endpoint.send(Welcome(target.instance, self._fingerprint, vocabulary), peer)
            return
        if not isinstance(message, Sync | Grant):
            raise protocol.Malformed("not a target's message")
        if target is None:
            self.endpoint.send(Stranger(), peer)
        elif message.sequence <= target.received:
            target.dropped += 1
        else:
            target.received = message.sequence
            target.heard = time.monotonic()
            target.has_news = True
            self.busy = True
            self._refuse_grant(target)
            if isinstance(message, Grant):
                target.grant = message
            else:
                self._sync(target, message)

    def _sync(self, target: _Target, sync: Sync) -> None:
        target.answers = sync.sequence
        target.round = sync.round
        target.gaps = []
        self._close(target, keep={update.request for update in sync.updates})
        for update in sync.updates:
            job = target.jobs.get(update.request)
            if job is None and update.opening and not update.start:
                job = target.jobs[update.request] = self._open(update, update.opening)
            if job is None or update.start > len(job.request.tokens):
                target.gaps.append(update.request)
                continue
            job.request.tokens += self._embeddable(update.tokens[len(job.request.tokens) - update.start :])
            job.computed = update.computed
            job.until = update.until

    def _open(self, update: Update, opening: Opening) -> _Job:
        fields = msgspec.structs.asdict(opening)
        size = self.chains.model.executor.vocab_size
        prompt_length = fields.pop("prompt_length")
        prompt_ratio = fields.pop("prompt_ratio")
        if not 0 < prompt_length <= len(update.tokens):
            raise protocol.Malformed("a request opens without its prompt")
        fields["logit_bias"] = {token: bias for token, bias in (opening.logit_bias or {}).items() if token < size}
        params = SamplingParams(**fields)
        tokens = self._embeddable(update.tokens)
        prompt = tokens[:prompt_length]
        request = Request(prompt, params, protocol.MAX_TOKENS, logits_processors=logits_processors_for(params, prompt))
        request.tokens += tokens[prompt_length:]
        self.chains.open(request, prompt_ratio)
        return _Job(request)

    def _embeddable(self, tokens: list[int]) -> list[int]:
        """The target may have more rows than the draft."""
        return [min(token, self.chains.model.executor.vocab_size - 1) for token in tokens]

    def _close(self, target: _Target, keep: set[int] | tuple[()]) -> None:
        for number in [number for number in target.jobs if number not in keep]:
            self.chains.close(target.jobs.pop(number).request)

    def _admit(self, target: _Target, wanted: dict[Request, int]) -> bool:
        """Adds the token that a grant allows, unless the grant is late or for another round."""
        grant = target.grant
        if not grant or grant.round != target.round or time.monotonic() > grant.latest_start:
            self._refuse_grant(target)
            return False
        for job in filter(None, map(target.jobs.get, grant.requests)):
            wanted[job.request] = min(len(self.chains.drafts(job.request)) + 1, 2 * MAX_WIDTH)
        return True

    def _refuse_grant(self, target: _Target) -> None:
        if target.grant:
            target.ack = Ack(target.grant.sequence, None)
            target.grant = None

    def _report(self, peer: bytes, target: _Target) -> None:
        guesses = [Guess(number, 0, [], False, True) for number in target.gaps if number not in target.jobs]
        for number, job in target.jobs.items():
            guess = self.chains.drafts(job.request)
            base = len(job.request.tokens)
            far_behind = self.chains.model.pending(job.request) > self.chains.model.executor.shape.max_tokens
            settled = base + len(guess) >= job.until or (far_behind and not self.shares_devices) or not self.busy
            guesses.append(Guess(number, base, guess, settled, number in target.gaps))
        target.sent = target.sent + 1
        target.told = time.monotonic()
        state = (guesses, self._step_seconds, self.chains.model.executor.used_bytes, target.ack, target.dropped)
        self.endpoint.send(Drafts(target.instance, target.sent, target.answers, target.round, *state), peer)
