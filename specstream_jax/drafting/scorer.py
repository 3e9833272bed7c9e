"""What a `ModelDrafter` needs of the model that drafts: a draft model, or the checkpoint's MTP head."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import SelfDrafted
from specstream_jax.executor import DraftExecutor, DraftStep
from specstream_jax.executor.sampler import Children


class Scorer(Protocol):
    level_by_level: bool  # whether a node can be scored only after its parent

    @property
    def executor(self) -> DraftExecutor: ...

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None: ...

    def close(self, request: Request) -> None: ...

    def restore(self, request: Request, length: int) -> bool:
        """As a drafter's."""

    def held(self, max_drafts: Mapping[Node, int]) -> Iterator[list[Entry]]:
        """Groups of the requests that have rows in the frontier, to draft from these nodes. Some may get none."""

    def score(self, steps: Sequence[DraftStep]) -> list[Children]:
        """As the executor's, for entries of the latest group."""

    def observe(self, batch: Batch, result: RoundResult) -> None:
        """As a drafter's."""

    def observe_drafts(self, drafted: Sequence[SelfDrafted]) -> None:
        """As a proposer's."""

    def recover(self) -> None: ...

    def shut_down(self) -> None: ...
