"""Holds a backend's kernels against the float64 reference."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from pallas_kernels import Backend, choose_backend
from pallas_kernels.blocks import PREFILL_ROWS
from pallas_kernels.delta_net import Sizes
from pallas_kernels.delta_net.exercise import Exercise
from pallas_kernels.reference import Problem, Request, solve_grouped_matmul
from specstream_jax.diagnostics.findings import Finding, within
from specstream_jax.diagnostics.machine import first_device

TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 5e-5}
REMEDY = "Use another attention_backend, and report this with the versions and the GPU's name."

_DECODING = [Request([-1, 0, 0, 1, 2, 1, 5], 37, 3), Request([-1]), Request([-1, 0, 1, 2], 700, 1)]
_DECODING += [Request([-1, 0], 9, coarse_pages=3, coarse_shares=(1, 0.4), exact_start=True)]
_PREFILL = [Request([-1, 0], 5), Request(range(-1, 249), 70, 2)]


def check_kernel(attention_backend: str = "auto") -> Iterator[Finding]:
    """The one case that nearly every user runs."""
    platform = first_device().platform
    try:
        backend = choose_backend(attention_backend, platform)
    except ValueError as error:
        yield Finding("kernel", "failed", f"attention_backend={attention_backend} cannot run here", str(error))
    else:
        yield check_decoding(backend, "bfloat16")


def check_decoding(backend: Backend, dtype: str) -> Finding:
    return _attention("decoding", backend, Problem(_DECODING, 16, dtype, group=8, head_dim=128, page_tokens=64))


def check_prefill(backend: Backend, dtype: str) -> Finding:
    return _attention("prefill", backend, Problem(_PREFILL, PREFILL_ROWS, dtype, group=6, head_dim=128, page_tokens=64))


def check_grouped_matmul(backend: Backend, dtype: str) -> Finding:
    found, expected = solve_grouped_matmul(backend, [0, 7, 7, 2] * 40 + [4], 200, 88, dtype)
    return within(f"{backend.name} grouped matmul in {dtype}", np.abs(found - expected).max(), 1e-3, REMEDY)


def check_delta_net(backend: Backend, dtype: str) -> Finding:
    """It computes in float32, whatever the model's dtype."""
    exercise = Exercise(Sizes(key_heads=1, value_heads=2, key_dim=128, value_dim=128, taps=4, dtype=dtype))
    found = jax.jit(functools.partial(exercise.solve, backend))(*exercise.arguments)
    pairs = zip(found, exercise.expected(), strict=True)
    error = np.max([np.abs(np.asarray(own, np.float64) - expected).max() for own, expected in pairs])
    return within(f"{backend.name} DeltaNet recurrence in {dtype}", error, TOLERANCE["float32"], REMEDY)


def _attention(phase: str, backend: Backend, problem: Problem) -> Finding:
    found, expected = problem.solve(backend)
    name = f"{backend.name} {phase} attention in {problem.dtype}"
    return within(name, np.abs(found - expected).max(), TOLERANCE[problem.dtype], REMEDY)
