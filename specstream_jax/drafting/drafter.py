"""The interface between the round and a drafter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Node


class Outcome(NamedTuple):
    """What a round did for a request, whose tokens already include the new ones."""

    request: Request
    computed: int  # tokens for which the target now has KV
    path: Sequence[int]  # the accepted nodes; after a prefill slice, all of its tokens
    stream_rows: Sequence[int]  # of the last accepted node's speculative streams, if it had any


class Drafter:
    """Sees the whole round, and can change only its speed. This base class is plain decoding: it proposes nothing."""

    def open(self, request: Request) -> None:
        """The request has started to run. After a preemption it is closed, and opened again later."""

    def close(self, request: Request) -> None:
        """The request has ended, or lost its place."""

    def prepare(self, requests: Sequence[Request], width: int, transfer_seconds: float) -> int:
        """These requests are decoding, and a round is to come. Returns how many groups of them should take turns."""
        return 1

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        """For each request, a tree with the likeliest nodes first, no larger than its width unless the pass prunes."""
        return [Proposal.chain(request.tokens[-1:]) for request in requests]

    def verifying(self, target: Pass) -> None:
        """Verification starts. A drafter that works ahead may advance the pass itself, between its own steps."""

    def observe(self, outcomes: Sequence[Outcome], hidden: Float[Array, "rows hidden"]) -> None:
        """After every round, prefill included, with the target's last hidden state at each row."""

    def programs(self, rows: int) -> list[Program]:
        return []

    def offloading_programs(self, rows: int, requests: int) -> list[Program]:
        """Those that it runs only over the target's offloaded history, for at most so many requests at once."""
        return []

    @property
    def runners(self) -> list[Runner]:
        """Its own models in this process."""
        return []

    @property
    def device_kv_bytes(self) -> int:
        return sum(runner.used_bytes for runner in self.runners)

    def counts(self) -> Mapping[str, int]:
        """Of events since the start or `reset_counts`."""
        return {}

    def reset_counts(self) -> None:
        pass

    def recover(self) -> None:
        """A round was interrupted. Every request counts as closed, and no KV is kept."""

    def shut_down(self) -> None:
        """Gives back all memory."""


class Proposer(Drafter):
    """A drafter that can also go on from tokens that are not committed, and so can feed another."""

    branching = False  # whether it proposes trees

    def guess(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        """As `propose`, with these nodes as the roots."""
        raise NotImplementedError

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        return self.guess([Node(request) for request in requests], widths, self.branching)
