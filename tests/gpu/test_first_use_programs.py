"""The first-use check must itself compile on a GPU, or it would stop every start there."""

import dataclasses

import pytest

from pallas_kernels.delta_net import Sizes
from pallas_kernels.runtime import Devices
from specstream_jax.core.options import Options
from specstream_jax.engine.kernels.comparing import attention_problems, uses
from specstream_jax.engine.kernels.problems import ExpertsMatmul, RandomKV
from specstream_jax.engine.kernels.recurrence import RecurrenceProblem
from tests.gpu.absent import H100, RTX_4090
from tests.gpu.models import QWEN3_0_6B, QWEN3_30B_A3B


@pytest.fixture(autouse=True)
def no_uploads(monkeypatch):
    monkeypatch.setattr(Devices, "upload", lambda _, arrays: arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "dtype"),
    [(32, 1, 128, "float16"), (3, 3, 64, "float32"), (1, 16, 256, "bfloat16"), (8, 6, 128, "bfloat16")],
)
def test_xlas_answers_compile_for_any_heads(kv_heads, group, head_dim, dtype):
    config = dataclasses.replace(QWEN3_0_6B, kv_heads=kv_heads, query_heads=kv_heads * group, head_dim=head_dim)
    reference = RandomKV(RTX_4090.plan(Options(model="none", dtype=dtype), config).target, [581, 0, 33]).reference
    assert "triton" not in RTX_4090.lower(reference).as_text()
    RTX_4090.compile(reference)


@pytest.mark.slow
def test_the_checks_programs_compile_for_an_h100():
    shape = H100.plan(Options(model="none"), QWEN3_30B_A3B).target
    problems = [*attention_problems(shape, uses(shape, self_drafts=True)), ExpertsMatmul(shape)]
    for reference in {problem.reference for problem in problems}:
        assert "triton" not in H100.lower(reference).as_text()
        H100.compile(reference)
    for problem in problems:
        assert "triton" in H100.lower(problem.program).as_text()
        H100.compile(problem.program)


@pytest.mark.slow
def test_xlas_answer_for_delta_net_compiles():
    problem = RecurrenceProblem(RTX_4090.devices(1), Sizes(16, 48, 128, 128, 4, "bfloat16"), RTX_4090.backend())
    assert RTX_4090.compile(problem.reference).loops()
    assert "triton" in RTX_4090.lower(problem.program).as_text()
