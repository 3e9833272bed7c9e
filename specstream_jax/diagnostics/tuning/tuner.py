"""Holds every contest for a model and its draft, and stores the winners."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from specstream_jax.core.options import Options
from specstream_jax.diagnostics.tuning.contest import Contest
from specstream_jax.diagnostics.tuning.launches import tune_launches, with_launches
from specstream_jax.diagnostics.tuning.transfers import batch_bytes, tune_transfers
from specstream_jax.engine import runtime
from specstream_jax.engine.assembly import plan_for_this_machine
from specstream_jax.engine.kernels import tuned
from specstream_jax.engine.opening import read_configs
from specstream_jax.executor import ExecutorShape, ProgramSet


def tune(options: Options, program_set: ProgramSet | None = None) -> Iterator[Contest | str]:
    """What to tell the user, as it becomes known. It reads configs alone. `program_set` replaces the device's own."""
    plan = plan_for_this_machine(options, *read_configs(options), program_set, use_tuned=False)
    folder = runtime.costs_folder()
    _need_writable(folder)
    models = [(options.model, plan.target)]
    if plan.draft and tuned.subject_of(plan.draft) != tuned.subject_of(plan.target):
        models.append((str(options.draft_model), plan.draft))
    for name, shape in models:
        yield f"{name}: {tuned.describe(tuned.subject_of(shape))}"
        with runtime.explaining_memory("gpu_memory_utilization"):
            yield from _tune_model(name, shape, bool(plan.widths.self_drafts), folder)


def _tune_model(name: str, shape: ExecutorShape, self_drafts: bool, folder: Path) -> Iterator[Contest | str]:
    """Where the defaults win they are not written down, so that a later release's can replace them."""
    launches = None
    contests = []
    for contest, so_far in tune_launches(shape, self_drafts):
        contests.append(contest)
        if contest.winner is not contest.trials[0]:
            launches = so_far
        yield contest
    settings = tuned.Tuned(launches)
    if shape.staging_slots and shape.program_set.transfer_bytes:
        contest = tune_transfers(with_launches(shape, launches))
        contests.append(contest)
        if contest.winner is not contest.trials[0]:
            settings = dataclasses.replace(settings, transfer_bytes=batch_bytes(shape, contest.winner.setting))
        yield contest
    else:  # what an earlier run found with other options
        settings = dataclasses.replace(settings, transfer_bytes=tuned.find(folder, shape).transfer_bytes)
    if not contests:
        yield "There is nothing to tune: the xla backend has no launch settings, and no history is offloaded."
        return
    yield f"Stored in {tuned.TunedFile(tuned.subject_of(shape), name, settings).save(folder)}."


def _need_writable(folder: Path) -> None:
    """Known before the timing, and not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        writable = os.access(folder, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        raise ValueError(f"{folder} cannot be written. Set JAX_COMPILATION_CACHE_DIR to a writable folder.")
