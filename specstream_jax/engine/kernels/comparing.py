"""Compares a backend's kernels with their XLA versions."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.blocks import PREFILL_ROWS, BlockedBackend, Launch
from pallas_kernels.runtime import Program
from specstream_jax.engine.kernels.problems import Attention, Form, Problem, RandomKV
from specstream_jax.executor import ExecutorShape

# Of a row's largest value. Kernels round their weights, their decoded 4-bit values and their output to the dtype.
TOLERANCE = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 2e-4}

_LONG_PAGES = 9  # enough for several KV splits, and for a loop that is longer than its pipeline
_MESSAGE_CHARACTERS = 400  # a compiler may quote the whole kernel


class KernelError(ValueError):
    """A kernel cannot be trusted on this card."""


class Use(NamedTuple):
    """One way in which an executor launches the fold and the merge."""

    form: Form
    launch: Launch
    rows: int  # the smallest bucket that has it
    slots: int  # of a streamed fold


class Outcome(NamedTuple):
    error: float | None  # None if there is nothing to compare
    fault: str = ""  # a sentence without its subject


def uses(shape: ExecutorShape, self_drafts: bool) -> list[Use]:
    """Buckets that differ only in their arrays' lengths count as one."""
    backend = shape.backend
    if not isinstance(backend, BlockedBackend):
        return []
    program_set = shape.program_set
    buckets = {Form.RESIDENT: program_set.buckets}
    if shape.staging_slots:
        buckets[Form.STREAMED] = program_set.streamed_buckets
    if shape.staging_slots and self_drafts:
        buckets[Form.QUANTISED] = program_set.quantised_buckets
    found: dict[object, Use] = {}
    for form, sizes in buckets.items():
        for rows in sizes:
            launch = backend.launch(rows, shape.heads, quantised=form is Form.QUANTISED)
            slots = shape.exact_pass(rows, streamed=True).large_batch if form is Form.STREAMED else 0
            found.setdefault((form, launch, slots, rows >= PREFILL_ROWS), Use(form, launch, rows, slots))
    return list(found.values())


def attention_problems(shape: ExecutorShape, chosen: Sequence[Use]) -> list[Problem]:
    """A long history, none, and part of a page; under a chain that spans query blocks, one token, and a tree."""
    page_tokens = shape.layout.page_tokens
    lengths = [_LONG_PAGES * page_tokens + 5, 0, page_tokens // 2 + 1]
    kvs = {count: RandomKV(shape, lengths[:count]) for count in {min(use.rows, len(lengths)) for use in chosen}}
    problems: list[Problem] = []
    for form, launch, rows, slots in chosen:
        tree = [-1, 0, 0, 1, 2, 1, 5][: max(1, rows // 2 - 1)]
        others = [[-1], tree][: rows - 1]
        wanted = max(2 * launch.tile // shape.heads.group, page_tokens) + 3
        chain = range(-1, min(wanted, rows - sum(map(len, others))) - 1)
        problems.append(Attention(kvs[1 + len(others)], shape.backend, form, rows, [chain, *others], slots))
    return problems


def compare(problems: Sequence[Problem], dtype: str) -> list[Outcome]:
    """Compiles them all together. A lack of memory is no fault of a kernel, and is raised."""
    faults = compile_all(program for each in problems for program in (each.reference, each.program))
    outcomes = []
    for problem in problems:
        fault = faults[problem.program] or faults[problem.reference]
        outcomes.append(Outcome(None, fault) if fault else _run(problem, TOLERANCE[dtype]))
    return outcomes


def first_fault(shape: ExecutorShape, chosen: Sequence[Use]) -> str:
    """Empty if the attention kernels pass in all these uses."""
    outcomes = compare(attention_problems(shape, chosen), shape.model.dtype)
    return next((outcome.fault for outcome in outcomes if outcome.fault), "")


def compile_all(programs: Iterable[Program]) -> dict[Program, str]:
    """Each one's fault. Unlike `compile_together`, it goes on after one."""
    distinct = dict.fromkeys(programs)
    threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        return dict(zip(distinct, threads.map(_compile, distinct), strict=True))
    finally:
        threads.shutdown(cancel_futures=True)


def _compile(program: Program) -> str:
    try:
        program.compile()
    except Exception as error:  # Pallas, Triton and XLA each raise their own kinds
        return f"does not compile ({_brief(error)})"
    return ""


def _run(problem: Problem, tolerance: float) -> Outcome:
    try:
        found, expected = problem.answers()
    except jax.errors.JaxRuntimeError as failure:
        if "RESOURCE_EXHAUSTED" in str(failure):
            raise
        return Outcome(None, f"fails as it runs ({_brief(failure)})")
    if not np.isfinite(found).all():
        return Outcome(None, "gives NaN or infinity")
    error = float((np.abs(found - expected).max(1) / np.abs(expected).max(1)).max())
    if error <= tolerance:  # which NaN is not
        return Outcome(error)
    return Outcome(error, f"differs from XLA's by {error:.2g} of a row's largest value, where {tolerance:g} is allowed")


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:_MESSAGE_CHARACTERS] or type(error).__name__
