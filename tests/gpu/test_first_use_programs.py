"""The first-use check must itself compile on a GPU, or it would stop every start there."""

import pytest

from pallas_kernels.runtime import Devices
from specstream_jax.core.options import Options
from specstream_jax.engine.kernels.comparing import attention_problems, uses
from specstream_jax.engine.kernels.problems import ExpertsMatmul
from tests.gpu.absent import H100
from tests.gpu.models import QWEN3_30B_A3B


@pytest.mark.slow
def test_the_checks_programs_compile_for_an_h100(monkeypatch):
    monkeypatch.setattr(Devices, "upload", lambda _, arrays: arrays)
    shape = H100.plan(Options(model="none"), QWEN3_30B_A3B).target
    problems = [*attention_problems(shape, uses(shape, self_drafts=True)), ExpertsMatmul(shape)]
    for reference in {problem.reference for problem in problems}:
        assert "triton" not in H100.lower(reference).as_text()
        H100.compile(reference)
    for problem in problems:
        assert "triton" in H100.lower(problem.program).as_text()
        H100.compile(problem.program)
