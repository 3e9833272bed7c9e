"""Decides, a token at a time, whether the draft may run while the target verifies on the same GPUs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

SLOWDOWN_BUDGET = 0.05
MARGIN_SECONDS = 200e-6
ALONE_EVERY = 16  # rounds; the target's own time drifts as histories grow
RETRY_EVERY = 24  # rounds without a grant, after which one step tests whether it still costs too much
_LONGEST_DEBT = 100  # rounds; a stall longer than that was not the draft's doing
_MEMORY = 0.75


class Regime(NamedTuple):
    """Estimates are kept for each. Requests and context are in powers of two."""

    requests: int
    context: int
    width: int

    @classmethod
    def of(cls, requests: int, context_tokens: int, width: int) -> "Regime":
        return cls((requests - 1).bit_length(), (context_tokens // 1024).bit_length(), width)

    def distance(self, other: "Regime") -> float:
        return (
            abs(self.requests - other.requests) + abs(self.context - other.context) + abs(self.width - other.width) / 8
        )


@dataclass
class Estimate:
    step_seconds: float  # of the draft, beside the target
    step_cost: float  # the seconds by which one step delays the target
    alone_seconds: float = 0.0  # of a verification with no draft beside it
    steps_per_round: float = 0.0  # in rounds that had any
    rounds_since_alone: int = 0
    rounds_since_step: int = RETRY_EVERY

    @property
    def slowdown(self) -> float:
        return self.steps_per_round * self.step_cost / self.alone_seconds if self.alone_seconds else 0.0


class Admission:
    """The paper's two conditions, and an account: time lost beyond the budget is paid back before the next grant."""

    def __init__(
        self,
        calibration: Mapping[Regime, Estimate] | None = None,
        budget: float = SLOWDOWN_BUDGET,
        alone_every: int = ALONE_EVERY,
    ) -> None:
        self.estimates: dict[Regime, Estimate] = {}
        self._calibration = calibration or {}
        self._budget = budget
        self._alone_every = alone_every
        self._estimate = Estimate(0.0, 0.0)
        self._credit = self._start = self._stage_start = 0.0
        self._steps = self._stage = 0

    def begin(self, regime: Regime, solo_step_seconds: float, now: float) -> None:
        if regime not in self.estimates:
            known = {**self._calibration, **self.estimates}
            # With nothing to go by, a step is taken to hold the target up for all of its length.
            like = known[min(known, key=regime.distance)] if known else Estimate(solo_step_seconds, solo_step_seconds)
            idle = 0 if regime in known else RETRY_EVERY  # a guess is put to the test at once
            self.estimates[regime] = Estimate(like.step_seconds, like.step_cost, rounds_since_step=idle)
        self._estimate = self.estimates[regime]
        self._start = now
        self._stage_start = now
        self._steps = self._stage = 0

    def latest_start(self, stages_done: int, stages: int, now: float) -> float | None:
        """By when one more step must start, or None if it may not. The stages are those the device has ended."""
        estimate = self._estimate
        if stages_done > self._stage:
            self._stage = stages_done
            self._stage_start = now
        if not estimate.alone_seconds or estimate.rounds_since_alone + 1 >= self._alone_every or self._credit < 0:
            return None
        retry = not self._steps and estimate.rounds_since_step >= RETRY_EVERY
        if (self._steps + 1) * estimate.step_cost > self._budget * estimate.alone_seconds and not retry:
            return None
        stage_seconds = estimate.alone_seconds / stages
        window = (stages - stages_done) * stage_seconds - min(now - self._stage_start, stage_seconds)
        slack = window - estimate.step_seconds - MARGIN_SECONDS
        return now + slack if slack > 0 else None

    def granted(self) -> None:
        self._steps += 1

    def acknowledged(self, seconds: float | None) -> None:
        """None for a step that was not run."""
        if seconds is None:
            self._steps -= 1
        else:
            self._estimate.step_seconds = _average(self._estimate.step_seconds, seconds)

    def end(self, now: float, solo_step_seconds: float) -> None:
        estimate = self._estimate
        seconds = now - self._start
        # A little under the budget is earned, to cover the round in which interference jumps.
        allowance = 0.9 * self._budget * estimate.alone_seconds if math.isfinite(self._budget) else math.inf
        if self._steps <= 0:
            estimate.alone_seconds = _average(estimate.alone_seconds or seconds, seconds)
            estimate.rounds_since_alone = 0
            estimate.rounds_since_step = estimate.rounds_since_step + 1
            # Or one slow step would close every window for good.
            estimate.step_seconds = _average(estimate.step_seconds, solo_step_seconds, memory=0.95)
            lost = 0.0
        else:
            lost = seconds - estimate.alone_seconds
            trusted = estimate.rounds_since_step < RETRY_EVERY and lost < 2 * allowance
            estimate.step_cost = max(0.0, _average(estimate.step_cost, lost / self._steps, _MEMORY * trusted))
            estimate.steps_per_round = _average(estimate.steps_per_round or self._steps, self._steps)
            estimate.rounds_since_alone = estimate.rounds_since_alone + 1
            estimate.rounds_since_step = 0
        self._credit = min(max(self._credit + allowance - lost, -_LONGEST_DEBT * allowance), 4 * allowance)


def _average(old: float, new: float, memory: float = _MEMORY) -> float:
    return memory * old + (1 - memory) * new
