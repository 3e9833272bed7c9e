"""Chooses the verification width: the one with the least estimated round time for each committed token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specstream_jax.core.options import Options
from specstream_jax.engine.acceptance import Acceptance, Offer

USUAL_WIDTHS, WIDE_WIDTHS = (1, 2, 4, 6, 8), (16, 32, 64)
STREAM_WIDTHS = (1, 2, 4, 8, 16)
SWITCH_THRESHOLD = 0.08  # the gain that a switch must promise at once
PATIENCE = 16  # rounds for which a gain of a quarter of that must hold
PROBE_SHARE = 0.02  # of all time, spent on trying the neighbouring widths
COST_MEMORY = 0.85  # weight of the past in each timing
SURPRISE = 1.3  # a verification time off by this factor, twice running, means that the machine has changed


class Widths(NamedTuple):
    """What there is to choose from."""

    resident: Sequence[int]
    streamed: Sequence[int]  # while there is offloaded history
    self_drafted_from: float = math.inf  # among those

    @property
    def all(self) -> list[int]:
        return sorted({*self.resident, *self.streamed})

    @property
    def self_drafts(self) -> bool:
        return max(self.streamed) >= self.self_drafted_from


def width_choices(options: Options) -> Widths:
    usual = (1,) if options.drafter == "none" else options.widths or USUAL_WIDTHS
    if options.uses_streams:
        return Widths(options.widths or STREAM_WIDTHS, options.widths or STREAM_WIDTHS)
    if options.drafter == "self":
        return Widths(usual, options.widths or WIDE_WIDTHS[1:], self_drafted_from=2)
    if options.drafter == "auto" and options.placement == "inline":
        return Widths(usual, options.widths or USUAL_WIDTHS + WIDE_WIDTHS, self_drafted_from=WIDE_WIDTHS[0])
    return Widths(usual, usual)


class Load(NamedTuple):
    requests: int
    context_tokens: int
    transfer_seconds: float  # what the link alone would need for all the requests' offloaded history

    def level(self) -> tuple[int, ...]:
        """Timings carry over between loads of the same level."""
        transfer = round(math.log2(1 + 1e3 * self.transfer_seconds))
        return (self.requests - 1).bit_length(), (self.context_tokens // 1024).bit_length(), transfer


class Measurement(NamedTuple):
    draft_seconds: float
    verify_seconds: float  # from start to result, so transfers and the compute that they hide count once
    offers: Sequence[Offer]  # for each request that the round served


@dataclass
class _Cost:
    """For each request that a round serves."""

    draft: float
    verify: float  # beyond the transfer
    measured_at: float = 0.0  # on the controller's clock
    samples: int = 1


class WidthController:
    """Has no clock but the times that it is told.

    A wide round can take as long as many narrow ones, so a width is tried only if it could win with the least cost
    that the measured ones allow it.
    """

    def __init__(self, widths: Widths | Sequence[int]) -> None:
        self._choices = widths if isinstance(widths, Widths) else Widths(sorted(widths), sorted(widths))
        self.widths = self._choices.all
        self.forget()

    def forget(self) -> None:
        self.width = self._choices.resident[len(self._choices.resident) // 2]
        self._acceptance = {False: Acceptance(self.widths[-1], 3, 4), True: Acceptance(self.widths[-1], 31, 32)}
        self._costs: dict[tuple[int, ...], dict[int, _Cost]] = {}
        self._clock = self._probe_credit = 0.0
        self._beaten = self._surprises = 0

    def widest(self, streamed: bool) -> int:
        return self.widths[-1] if streamed else self._choices.resident[-1]

    def choose(self, load: Load) -> int:
        widths = self._choices.streamed if load.transfer_seconds else self._choices.resident
        self.width = min(widths, key=lambda width: abs(width - self.width))
        measured = self._costs.setdefault(load.level(), {})
        if self.width not in measured:
            return self.width
        costs = {width: cost for width in widths if (cost := measured.get(width) or self._least_cost(width, load))}
        transfer = load.transfer_seconds / load.requests
        seconds = {width: max(cost.draft + cost.verify + transfer, 1e-9) for width, cost in costs.items()}
        per_token = {width: seconds[width] / self._tokens(width, load) for width in costs}
        self._switch({width: per_token[width] for width in costs if width in measured})
        hopeful = min((width for width in costs if width not in measured), key=per_token.__getitem__, default=None)
        if hopeful and per_token[hopeful] < per_token[self.width] * (1 - SWITCH_THRESHOLD / 4):
            return hopeful
        # A first self-drafted round must make the 4-bit copies too, which is too much for a probe.
        known = [width for width in costs if width in measured or not self._self_drafted(width, load)]
        others = [width for width in known if abs(known.index(width) - known.index(self.width)) == 1]
        if not others:
            return self.width

        def loss(width: int) -> float:
            share = max(1 - per_token[self.width] / per_token[width], SWITCH_THRESHOLD)
            return seconds[width] * load.requests * share

        # The stalest first, and the near-best more often: they cost little to try, and are likeliest to win.
        probe = max(others, key=lambda width: (self._clock - costs[width].measured_at) / loss(width))
        if self._probe_credit < loss(probe):
            return self.width
        self._probe_credit -= loss(probe)
        return probe

    def record(self, width: int, load: Load, measurement: Measurement) -> None:
        seconds, served = measurement.draft_seconds + measurement.verify_seconds, len(measurement.offers)
        self._clock += seconds
        self._probe_credit = min(self._probe_credit + PROBE_SHARE * seconds, 8 * seconds)
        self._acceptance[self._self_drafted(width, load)].record(measurement.offers)
        costs, transfer = self._costs.setdefault(load.level(), {}), load.transfer_seconds / load.requests
        new = _Cost(measurement.draft_seconds / served, measurement.verify_seconds / served - transfer, self._clock)
        old = costs.setdefault(width, new)
        if old is new:
            return
        if width == self.width:
            usual = (old.verify + transfer) / SURPRISE < new.verify + transfer < (old.verify + transfer) * SURPRISE
            self._surprises = 0 if usual else self._surprises + 1
            if self._surprises == 2:
                self._surprises, self._costs[load.level()] = 0, {width: new}
            if not usual:
                return
            weight = max(1 - COST_MEMORY, 1 / (old.samples + 1))
        else:  # probes are rare, and a disturbance can only slow one
            weight = 1.0 if new.draft + new.verify < old.draft + old.verify else 0.5
        draft, verify = old.draft + weight * (new.draft - old.draft), old.verify + weight * (new.verify - old.verify)
        costs[width] = _Cost(draft, verify, self._clock, old.samples + 1)

    def _self_drafted(self, width: int, load: Load) -> bool:
        return load.transfer_seconds > 0 and width >= self._choices.self_drafted_from

    def _tokens(self, width: int, load: Load) -> float:
        return self._acceptance[self._self_drafted(width, load)].tokens(width)

    def _least_cost(self, width: int, load: Load) -> _Cost | None:
        """Of a width that has not been tried. None if another should be tried first."""
        measured, self_drafted = self._costs[load.level()], self._self_drafted(width, load)
        alike = [other for other in measured if self._self_drafted(other, load) == self_drafted]
        if not self_drafted:
            narrower = max((other for other in alike if other < width), default=None)
            return _Cost(measured[narrower].draft, measured[narrower].verify) if narrower else _Cost(0, 0)
        if alike:
            nearest = min(alike, key=lambda other: abs(other - width))
            return _Cost(measured[nearest].draft * width / nearest, measured[nearest].verify * width / nearest)
        if any(other < width and self._self_drafted(other, load) for other in self._choices.streamed):
            return None
        # Drafting for itself, the target decodes as it otherwise does, but without the transfers.
        per_token = min(
            (cost.draft + max(cost.verify, 0)) / self._tokens(other, load) for other, cost in measured.items()
        )
        return _Cost(per_token * (width - 1), max(0, measured[max(measured)].verify))

    def _switch(self, per_token: dict[int, float]) -> None:
        best = min(per_token, key=per_token.__getitem__)
        gain = 1 - per_token[best] / per_token[self.width]
        self._beaten = self._beaten + 1 if gain > SWITCH_THRESHOLD / 4 else 0
        if gain > SWITCH_THRESHOLD or self._beaten >= PATIENCE:
            self.width, self._beaten, self._surprises = best, 0, 0
