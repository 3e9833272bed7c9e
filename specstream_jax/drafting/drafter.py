"""The interface between the round and a drafter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from offload import History
from specstream_jax.core.batch import Batch, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.executor import Executor, Pending
from specstream_jax.executor.halves import HiddenBuffer


class SelfDrafted(NamedTuple):
    """The tokens that one of self-drafting's inner passes added to a request's drafts."""

    start: Node
    tokens: Sequence[int]
    hidden: HiddenBuffer
    rows: Sequence[int]  # in `hidden`, of the state from which each token was sampled


class Drafter:
    """Sees the whole round, and can change only its speed. This base class is plain decoding: it proposes nothing."""

    name = "drafter"  # in a trace
    sits_out = True  # a round of width 1 asks it for no proposals, and may start before the last one is observed

    def open(self, request: Request) -> None:
        """The request has started to run. After a preemption it is closed, and opened again later."""

    def close(self, request: Request) -> None:
        """The request has ended, or lost its place."""

    def restore(self, request: Request, length: int) -> bool:
        """The target has reused so many tokens of an open request. True while the drafter's KV is still being read."""
        return False

    def prepare(self, decoding: Mapping[Request, History], width: int, transfer_seconds: float) -> int:
        """A round is to come for these requests. Returns how many groups of them should take turns."""
        return 1

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        """For each request, a tree with the likeliest nodes first, no larger than its width unless the pass prunes."""
        return [Proposal.chain(request.tokens[-1:]) for request in requests]

    def sources(self, request: Request, proposal: Proposal) -> list[str]:
        """Who made each draft of a proposal that `propose` has just returned. Asked only for a trace."""
        return [self.name] * (len(proposal.tokens) - 1)

    @property
    def needs_the_device(self) -> bool:
        """Whether `while_verifying` will run passes of the target, after the proposals just made."""
        return False

    def while_verifying(self, pending: Pending) -> None:
        """A drafter that works ahead may advance the round itself, between its own steps."""

    def observe(self, batch: Batch, result: RoundResult) -> None:
        """After every round, prefill included. The requests and their histories already have the new tokens."""

    def forget(self) -> None:
        """No request is open, and a new call begins. What earlier ones taught must not change its proposals."""

    @property
    def executors(self) -> list[Executor]:
        """Of its own models in this process."""
        return []

    @property
    def device_kv_bytes(self) -> int:
        return sum(executor.used_bytes for executor in self.executors)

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

    def propose_from(self, starts: Sequence[Node], widths: Sequence[int], branching: bool) -> list[Proposal]:
        """As `propose`, with these nodes as the roots."""
        raise NotImplementedError

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        return self.propose_from([Node(request) for request in requests], widths, self.branching)

    def observe_drafts(self, drafted: Sequence[SelfDrafted]) -> None:
        """After each inner pass of the drafter that it feeds."""


def rest_of(drafts: list[int], committed: list[int]) -> list[int]:
    """What is left of some drafts once these tokens are committed: nothing, unless they began with them."""
    return drafts[len(committed) :] if drafts[: len(committed)] == committed else []
