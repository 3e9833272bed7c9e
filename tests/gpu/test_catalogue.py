"""The list of all programs that an engine can run on a GPU: it is short, and each of them compiles."""

import dataclasses

import pytest

from specstream_jax.core.options import Options
from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.executor.program_set import GPU, default_program_set
from specstream_jax.models import ShardedConfig
from tests.gpu.absent import H100
from tests.gpu.models import QWEN3_0_6B, QWEN3_8B, weights_and_pool

WITH_DRAFT = Options(model="absent", draft_model="absent")


def two_layer_plan():
    return H100.plan(WITH_DRAFT, *(dataclasses.replace(config, layers=2) for config in (QWEN3_8B, QWEN3_0_6B)))


def test_qwen3_8b_on_an_h100_has_few_programs():
    assert len(planned_programs(H100.plan(Options(model="absent"), QWEN3_8B)).all) <= 35
    assert len(planned_programs(H100.plan(WITH_DRAFT, QWEN3_8B, QWEN3_0_6B)).all) <= 55


@pytest.mark.slow
def test_every_listed_program_lowers():
    programs = planned_programs(two_layer_plan()).all
    assert len(programs) == len(planned_programs(H100.plan(WITH_DRAFT, QWEN3_8B, QWEN3_0_6B)).all)
    for program in programs:
        H100.lower(program)


@pytest.mark.slow
def test_every_listed_program_compiles_and_fits_and_copies_no_weight():
    plan = two_layer_plan()
    kept_in_place = [spec for shape in plan.shapes for spec in weights_and_pool(shape)]
    budget = working_bytes(plan.target.model, plan.target.program_set)
    for program in planned_programs(plan).all:
        schedule = H100.compile(program)
        assert not schedule.copies_of(kept_in_place), program.name
        assert not schedule.kernels_on_host_memory(), program.name
        assert not schedule.host_decisions(), program.name
        if program.arguments:  # the one without allocates the pool
            assert schedule.working_bytes < budget, program.name


@pytest.mark.parametrize(
    ("capability", "dtype", "added"),
    [
        (80, "bfloat16", set()),
        (89, "float16", set()),
        (90, "bfloat16", set()),
        (None, "bfloat16", set()),
        (100, "bfloat16", set()),
        (120, "bfloat16", {64}),
        (86, "bfloat16", {64}),
        (80, "float32", {32, 64}),
        (90, "float32", {32, 64}),
    ],
)
def test_buckets_are_added_where_padding_costs_arithmetic(capability, dtype, added):
    devices = dataclasses.replace(H100.devices(1), capability=capability)
    found = default_program_set(ShardedConfig(QWEN3_8B, devices, dtype, 4096))
    carrying = GPU.quantised_buckets if added else GPU.carrying_buckets
    assert found == dataclasses.replace(GPU, buckets=tuple(sorted({*GPU.buckets, *added})), carrying_buckets=carrying)
