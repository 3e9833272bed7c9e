"""Gets an engine's programs and cost table ready: before they are needed, or behind the requests that lack none."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.runtime import BackgroundCompilation, Program, compile_together
from specstream_jax.core.progress import report_progress
from specstream_jax.engine.memory import MemoryPlan
from specstream_jax.executor import Executor, catalogue

_PAUSE_SECONDS = 0.01  # the most that a new request waits while the engine has nothing that it can run


class Programs(NamedTuple):
    """All that an engine can ever run."""

    resident: list[Program]
    offloading: list[Program]  # what offloaded history adds

    @property
    def all(self) -> list[Program]:
        return self.resident + self.offloading

    @classmethod
    def of(cls, resident: Sequence[Program], offloading: Sequence[Program]) -> "Programs":
        first = dict.fromkeys(resident)
        return cls(list(first), [program for program in dict.fromkeys(offloading) if program not in first])


def planned_programs(plan: MemoryPlan) -> Programs:
    target = plan.target
    vocab_size = target.model.config.vocab_size
    resident = catalogue.resident_programs(target, vocab_size)
    if plan.draft:
        resident += catalogue.resident_programs(plan.draft, vocab_size)
    if plan.draft or target.model.config.streams:
        resident.append(catalogue.ranking_program(target, vocab_size))
    offloading = []
    if target.staging_slots:
        offloading += catalogue.streaming_programs(target)
        if target.copy:
            offloading += catalogue.self_drafting_programs(target)
    return Programs.of(resident, offloading)


class WarmUp:
    """None of this is needed for a right answer: a program that is missing compiles when it is first called."""

    def __init__(self, programs: Programs, timed: Sequence[Executor]) -> None:
        """`timed` are the executors whose costs decide a width."""
        self.programs = programs
        self._untimed = list(timed)
        self._background: BackgroundCompilation | None = None

    @property
    def can_offload(self) -> bool:
        """False while a round that offloads would have to wait for the background."""
        return self._background is None or self._background.done

    def now(self, offloading: bool = True) -> None:
        """Compiles what is missing, while the caller waits."""
        wanted = self.programs.all if offloading else self.programs.resident
        for program in wanted:
            program.touch()  # or compiling the others might unload one that an earlier engine left
        missing = [program for program in wanted if not program.ready]
        if missing:
            report_progress("Compiling", 0, len(missing), "program")
        for done, _ in enumerate(compile_together(missing), 1):
            report_progress("Compiling", done, len(missing), "program")

    def in_background(self) -> None:
        """Returns once resident requests can run."""
        self.now(offloading=False)
        self.load_costs()
        if self._background is None:
            self._background = BackgroundCompilation(self.programs.offloading)

    def load_costs(self) -> None:
        """It may run passes, so after an interruption the executors must recover. `Engine.step` sees to both."""
        while self._untimed:
            self._untimed[0].load_costs()
            del self._untimed[0]

    def pause(self) -> None:
        """For when every open request waits for the background."""
        if self._background:
            self._background.wait(_PAUSE_SECONDS)

    def cancel(self) -> None:
        if self._background:
            self._background.cancel()
