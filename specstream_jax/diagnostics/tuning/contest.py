"""Times some settings against the default, and picks one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from specstream_jax.diagnostics.timing import seconds_per_call
from specstream_jax.engine.kernels.comparing import KernelError

MARGIN = 0.03  # by which a setting must beat the default
_ROUNDS = 3


@dataclass
class Trial:
    setting: Any
    label: str
    fault: str = ""  # why it cannot win
    seconds: list[float] = field(default_factory=list)  # in each round


@dataclass
class Contest:
    name: str
    trials: Sequence[Trial]  # the default's comes first
    winner: Trial

    def __str__(self) -> str:
        lines = [self.name]
        for trial in self.trials:
            marks = ["default"] * (trial is self.trials[0]) + ["chosen"] * (trial is self.winner)
            result = f"it {trial.fault}" if trial.fault else f"{1e6 * min(trial.seconds):>10,.1f} us"
            lines.append(f"  {trial.label:32}{result}  {', '.join(marks)}".rstrip())
        return "\n".join(lines)


def hold(
    name: str, trials: Sequence[Trial], run: Callable[[Trial], Any], fault: Callable[[Trial], str], per: str = ""
) -> Contest:
    """`run` issues a trial's work once. `fault` is a last, thorough check, which only a would-be winner gets.

    With `per`, which names the unit, each setting is also the amount of work that a run does.
    """
    sound = [trial for trial in trials if not trial.fault]
    for _ in range(_ROUNDS):  # in turn, so that a card that heats up or is disturbed slows all alike
        for trial in sound:
            trial.seconds.append(_seconds(run, trial) / (trial.setting if per else 1))
    for trial in ranked(trials):
        trial.fault = fault(trial)
        if not trial.fault:
            return Contest(f"{name}, for each {per}" if per else name, trials, trial)
    raise KernelError(
        f"{name}: no setting works on this card, and nothing was stored. The default {trials[0].fault}. "
        "Use attention_backend=xla, which is slower, and report this with the output of `specstream doctor`."
    )


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """The sound ones, best first. One precedes the default only if its worst time clearly beats the other's best."""
    default, *others = trials
    others = sorted((trial for trial in others if not trial.fault), key=lambda trial: min(trial.seconds))
    if default.fault:
        return others
    faster = [trial for trial in others if max(trial.seconds) < (1 - MARGIN) * min(default.seconds)]
    return [*faster, default, *(trial for trial in others if trial not in faster)]


def _seconds(run: Callable[[Trial], Any], trial: Trial) -> float:
    return seconds_per_call(lambda: run(trial), jax.block_until_ready)
