"""Records rounds for the requests that asked for a trace. It only reads, and never from the device."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.proposal import Proposal, follow
from specstream_jax.core.request import Request
from specstream_jax.core.trace import Round
from specstream_jax.drafting import Drafter
from specstream_jax.executor import Executor

Drafts = dict[Request, tuple[Proposal, list[str]]]  # with the drafter of each draft


class Opened(NamedTuple):
    """What is known of a round once it has been issued."""

    drafts: Drafts
    began: float
    streamed_bytes: int
    batch_size: int


class Recorder:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._began = 0.0
        self._last_end = 0.0
        self._bytes_before = executor.streamed_bytes

    def begin(self) -> None:
        """A round is about to be scheduled."""
        self._began = time.perf_counter()

    def drafts(self, batch: Batch, proposals: Sequence[Proposal], drafter: Drafter) -> Drafts:
        """Before the drafter goes on to other work."""
        drafts: Drafts = {}
        for index, entry in enumerate(batch.entries):
            if entry.request.recording and not entry.prefill:
                proposal = proposals[index] if proposals else Proposal.chain(entry.known)
                drafts[entry.request] = proposal, drafter.sources(entry.request, proposal)
        return drafts

    def issued(self, batch: Batch, drafts: Drafts) -> Opened | None:
        """The bytes since the last round was issued are this one's, with what was prefetched for it."""
        streamed = self._executor.streamed_bytes - self._bytes_before
        self._bytes_before += streamed
        return Opened(drafts, self._began, streamed, len(batch.entries)) if drafts else None

    def record(self, opened: Opened | None, batch: Batch, result: RoundResult, taken: Sequence[int]) -> None:
        """The requests have just added the `taken` tokens to their outputs."""
        now = time.perf_counter()
        last_end, self._last_end = self._last_end, now
        if opened is None:
            return
        seconds = now - max(opened.began, last_end)  # one that was issued ahead waited for the last, even a prefill
        for entry, accepted, count in zip(batch.entries, result.accepted, taken, strict=True):
            request = entry.request
            if not request.recording or entry.prefill:
                continue
            proposal, drafters = opened.drafts[request]
            if proposal.sampled is not None:
                proposal = proposal.resolved(result.deferred)
            tokens = request.tokens[len(request.tokens) - count :]
            # The round's own path counts the nodes that pruning left.
            path = follow(proposal, tokens[: len(accepted.path) - 1])
            recorded = Round(
                width=1 + entry.max_drafts,
                proposed=list(proposal.tokens[1:]),
                parents=[parent - 1 for parent in proposal.parents[1:]],
                drafters=drafters,
                accepted=[node - 1 for node in path[1:]],
                token_ids=tokens,
                position=request.output_length - count,
                batch_size=opened.batch_size,
                streamed_bytes=opened.streamed_bytes,
                seconds=seconds,
                ended=now - request.arrival,
            )
            request.recording.rounds.append(recorded)
