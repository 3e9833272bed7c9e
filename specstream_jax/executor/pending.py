"""A round that has been submitted."""

from collections.abc import Callable

from specstream_jax.core.batch import RoundResult
from specstream_jax.executor.passes import Pass


class Pending:
    """More than a future: a streamed pass is thousands of programs, and only `advance` and `result` issue them.

    So a drafter can put its own work between them.
    """

    def __init__(self, target: Pass, conclude: Callable[[], RoundResult]) -> None:
        self._target = target
        self._conclude = conclude
        self._result: RoundResult | None = None

    def advance(self) -> bool:
        """Issues one more step. False once there is none left."""
        return self._target.advance()

    def progress(self) -> tuple[int, int]:
        """The stages that the device has ended, and how many there are."""
        return self._target.stages_done(), self._target.stages

    def result(self) -> RoundResult:
        """Samples, accepts and commits. This is where the host waits."""
        if self._result is None:
            self._result = self._conclude()
        return self._result
