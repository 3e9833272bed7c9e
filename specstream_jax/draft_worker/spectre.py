"""SPECTRE's two policies: when a target should wait for its draft, and how a draft server shares its time."""

from collections.abc import Sequence

REGULAR_AFTER = 10  # draft steps
_MEMORY = 0.8


def critical_ratio(width: int, accept_length: float, draft_step: float, verify: float) -> float:
    """r*, the paper's equation 3: below this share of rollbacks, not waiting for them is faster."""
    drafting = (width - 1) * draft_step
    if accept_length <= 1:
        return float("inf")
    return drafting * accept_length / ((verify + drafting) * (accept_length - 1))


class ModeSwitch:
    def __init__(self) -> None:
        self._verify = self._accept_length = 0.0
        self._rollback_ratio = 1.0

    def record(self, verify_seconds: float, accept_lengths: Sequence[int], rolled_back: Sequence[bool]) -> None:
        """`accept_lengths` are of the requests that had drafts, and `rolled_back` of all."""
        self._verify = _average(self._verify, verify_seconds)
        if accept_lengths:
            self._accept_length = _average(self._accept_length, sum(accept_lengths) / len(accept_lengths))
        self._rollback_ratio = sum(rolled_back) / len(rolled_back)

    def draft_is_the_bottleneck(self, width: int, draft_step: float) -> bool:
        return not self._accept_length or width * draft_step > self._verify

    def favours_parallel(self, width: int, draft_step: float) -> bool:
        return self._rollback_ratio <= critical_ratio(width, self._accept_length, draft_step, self._verify)


class FairShare:
    """Drafts come first, with a round for the server's own users after every `REGULAR_AFTER` steps."""

    def __init__(self) -> None:
        self._steps = 0

    def drafts_next(self, drafts_wait: bool, users_wait: bool) -> bool:
        drafts = drafts_wait and not (users_wait and self._steps >= REGULAR_AFTER)
        self._steps = self._steps + 1 if drafts else 0
        return drafts


def _average(old: float, new: float) -> float:
    return _MEMORY * old + (1 - _MEMORY) * new if old else new
