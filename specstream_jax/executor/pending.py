"""A round that has been submitted."""

from collections.abc import Callable
from typing import NamedTuple

from specstream_jax.core.batch import RoundResult
from specstream_jax.core.request import Request
from specstream_jax.executor.passes import Pass


class Issued(NamedTuple):
    """A round of which the device has every program, up to the commit."""

    next_tokens: Callable[[], dict[Request, int]]  # deferred. Only for a round with no drafts
    read: Callable[[], RoundResult]


class Pending:
    """More than a future: a streamed pass is thousands of programs, and only `advance` and `issue` issue them.

    So a drafter can put its own work between them.
    """

    def __init__(self, target: Pass, issue: Callable[[], Issued]) -> None:
        self._target = target
        self._issue = issue
        self._issued: Issued | None = None
        self._result: RoundResult | None = None

    def advance(self) -> bool:
        """Issues one more step. False once there is none left."""
        return self._target.advance()

    def progress(self) -> tuple[int, int]:
        """The stages that the device has ended, and how many there are."""
        return self._target.stages_done(), self._target.stages

    def issue(self) -> Issued:
        """The rest of the pass, sampling, acceptance and the commit. After this, another round may be submitted."""
        if self._issued is None:
            self._issued = self._issue()
        return self._issued

    def result(self) -> RoundResult:
        """This is where the host waits."""
        if self._result is None:
            self._result = self.issue().read()
        return self._result
