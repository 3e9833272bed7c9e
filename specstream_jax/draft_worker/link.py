"""A target's end of the connection: what it has told the worker, and what it has heard."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from specstream_jax.core.request import Request
from specstream_jax.draft_worker import protocol
from specstream_jax.draft_worker.breaker import CircuitBreaker
from specstream_jax.draft_worker.protocol import Ack, Drafts, Grant, Hello, Opening, Stranger, Sync, Update, Welcome
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.drafting.drafter import rest_of

RESEND_SECONDS = 0.1

_log = logging.getLogger("specstream")


@dataclass
class Mirror:
    """One request as the worker is believed to have it."""

    request: Request
    number: int
    sent: int = 0
    computed: int = 0
    until: int = 0
    base: int = 0  # the guess continues the request's first `base` tokens
    tokens: list[int] = field(default_factory=list)
    settled_at: int = 0  # the last sync for which the worker has said that no more will come

    @property
    def guess(self) -> list[int]:
        return rest_of(self.tokens, self.request.tokens[self.base :]) if self.tokens else []


class DraftLink:
    """A worker that fails only makes guesses stop coming: nothing here raises once `connect` has returned."""

    def __init__(
        self,
        endpoint: Endpoint,
        vocab_size: int,
        check_vocabulary: Callable[[Mapping[int, str]], None],
        timeout: float,
        prompt_ratio: float = 1.0,
    ) -> None:
        self._endpoint = endpoint
        self._vocab_size = vocab_size
        self._check_vocabulary = check_vocabulary
        self._timeout = timeout
        self._prompt_ratio = prompt_ratio
        self.mirrors: dict[Request, Mirror] = {}
        self.breaker = CircuitBreaker()
        self.counts: Counter[str] = Counter()
        self.round = 0
        self.step_seconds = 0.0
        self.device_kv_bytes = 0
        self.ack: Ack | None = None
        self._numbers = itertools.count()
        self._sequence = itertools.count(1)
        self._instance: int | None = None
        self._received = 0
        self._dropped_there = 0
        self._fingerprint = b""
        self._unanswered_since: float | None = None
        self._refusal: ValueError | None = None
        self._refused: bytes | None = None

    def connect(self, keep_waiting: Callable[[], bool]) -> bool:
        """Shakes hands. A worker that does not fit is a ValueError; False if none answers."""
        while self._instance is None and keep_waiting():
            self.receive(10 * RESEND_SECONDS if self._endpoint.send(self._hello()) else RESEND_SECONDS)
            if self._refusal:
                raise self._refusal
        return self._instance is not None

    def open(self, request: Request) -> None:
        self.mirrors[request] = Mirror(request, next(self._numbers))

    def sync(self) -> int:
        """Sends the state of every open request, or a probe if the worker has failed. Returns its number."""
        self.receive()
        now = time.monotonic()
        sequence = next(self._sequence)
        if self._unanswered_since and now - self._unanswered_since > self._timeout:
            self._trip("has fallen silent")
        if not self.breaker.closed:
            if self.breaker.probe_due(now):
                self._endpoint.send(self._hello())
        elif self._endpoint.send(Sync(sequence, self.round, list(map(self._update, self.mirrors.values())))):
            self._unanswered_since = self._unanswered_since or now
        else:
            self._trip("cannot be reached")
        return sequence

    def grant(self, requests: Sequence[Request], latest_start: float) -> int:
        sequence = next(self._sequence)
        self._endpoint.send(Grant(sequence, self.round, [self.mirrors[each].number for each in requests], latest_start))
        return sequence

    def wait(self, mirrors: Sequence[Mirror], sync: int) -> None:
        """Until each has the guess that `sync` asked for, or the worker has no more to give, or the time is up."""
        start = resent = time.monotonic()
        while self.breaker.closed:
            if all(len(m.request.tokens) + len(m.guess) >= m.until or m.settled_at >= sync for m in mirrors):
                self.breaker.succeeded()
                return
            now = time.monotonic()
            if now - start > self._timeout:
                self.counts["timeouts"] += 1
                if self.breaker.missed():
                    self._trip("is too slow")
                return
            if now - resent > RESEND_SECONDS or any(m.sent < len(m.request.tokens) for m in mirrors):
                self.sync()
                resent = now
            self.receive(RESEND_SECONDS)

    def receive(self, timeout: float = 0) -> None:
        for frames in self._endpoint.receive(timeout):
            try:
                message = protocol.decode(frames[-1])
            except protocol.Malformed as error:
                if isinstance(error, protocol.OtherVersion):
                    self._refuse(f"The draft worker does not fit: {error}. Run the same release on both sides.")
                message = None
            if isinstance(message, Drafts) and message.instance == self._instance and message.sequence > self._received:
                self._take(message)
            elif isinstance(message, Welcome):
                self._welcome(message)
            elif isinstance(message, Stranger):
                self._endpoint.send(self._hello())
            else:
                self.counts["dropped"] += 1

    def close(self) -> None:
        self._endpoint.close()

    def _hello(self) -> Hello:
        return Hello(self._refused or self._fingerprint)

    def _update(self, mirror: Mirror) -> Update:
        request = mirror.request
        start = mirror.sent
        opening = None
        if not start:
            sampling = {name: getattr(request.params, name) for name in Opening.__struct_fields__[2:]}
            opening = Opening(request.prompt_length, self._prompt_ratio, **sampling)
        mirror.sent = len(request.tokens)
        return Update(mirror.number, start, request.tokens[start:], mirror.computed, mirror.until, opening)

    def _take(self, drafts: Drafts) -> None:
        self._received = drafts.sequence
        self._unanswered_since = None
        self.ack = drafts.ack
        self.step_seconds = drafts.step_seconds
        self.device_kv_bytes = drafts.device_kv_bytes
        self.counts["dropped"] += max(0, drafts.dropped - self._dropped_there)
        self._dropped_there = drafts.dropped
        mirrors = {mirror.number: mirror for mirror in self.mirrors.values()}
        for guess in drafts.guesses:
            mirror = mirrors.get(guess.request)
            if mirror is None or guess.base > len(mirror.request.tokens):
                continue
            if guess.gap:
                mirror.sent = min(mirror.sent, guess.base)
                continue
            # The draft may have more rows than the target.
            mirror.tokens = list(itertools.takewhile(lambda token: token < self._vocab_size, guess.tokens))
            mirror.base = guess.base
            mirror.settled_at = drafts.answers if guess.settled else 0

    def _welcome(self, welcome: Welcome) -> None:
        if welcome.fingerprint == self._refused:
            return
        if welcome.fingerprint != self._fingerprint:
            try:
                self._check_vocabulary(welcome.vocabulary or {})
            except ValueError as error:
                self._refused = welcome.fingerprint
                return self._refuse(str(error))
        self._fingerprint = welcome.fingerprint
        self._refused = None
        if welcome.instance != self._instance:
            self._instance = welcome.instance
            self._received = 0
            for mirror in self.mirrors.values():
                mirror.sent = 0
        self._unanswered_since = None
        if not self.breaker.closed:
            _log.warning("The draft worker answers again, and speculation resumes.")
            self._received = 0  # a damaged number must not make all later messages look stale
            self.breaker.close()

    def _refuse(self, reason: str) -> None:
        if self._instance is not None and not self._refusal:
            _log.warning("%s", reason)
        self._refusal = ValueError(reason)

    def _trip(self, reason: str) -> None:
        if self.breaker.closed:
            _log.warning("The draft worker at %s %s. Decoding goes on without it.", self._endpoint.address, reason)
            self.counts["outages"] += 1
            self.breaker.open(time.monotonic())
        self._unanswered_since = None
