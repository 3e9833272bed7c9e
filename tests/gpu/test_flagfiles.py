"""The deployments in launch/ compile for their cards, and fit them by the compiler's figures."""

from pathlib import Path

import pytest
from absl import flags

import launch
from checkpoints_convert import read_config
from launch import flag_sets
from scripts.gpu_parts import configs
from specstream_jax.core.options import Options
from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.executor.ends import head_program
from specstream_jax.executor.fused import fused_programs
from specstream_jax.models import weight_bytes
from tests.gpu.absent import A100, RTX_4090
from tests.gpu.models import between_programs, quantised, weights_and_pool
from tests.gpu.schedule import FOLD, MERGE, folds, spanned
from tests.specstream_jax.models.random_models import AWQ, every

FOLDER = Path(launch.__file__).parent
# The card, and the tokens that one request must be able to have.
DEPLOYMENTS = {
    "qwen3_32b": (A100, 40960),
    "internlm2_5_20b": (A100, 32768),
    "qwen3_8b_100k": (RTX_4090, 100_000),
    "qwen3_32b_awq_128k": (RTX_4090, 131_072),
}
HYBRID = "qwen3_6_27b_int4_256k"  # test_hybrid_programs.py compiles it


def read_options(name):
    values = flags.FlagValues()
    flag_sets.define_fields(values, Options)
    flag_sets.parse_flags(values, [f"--flagfile={FOLDER / name}.flags"])
    return flag_sets.options(values)


def config_of(model, options, test_data):
    name = model.split("/")[1]
    config = read_config(test_data / "models/configs" / name.removesuffix("-AWQ"), options.rope_scaling)
    return quantised(config, every(AWQ)) if name.endswith("-AWQ") else config


def test_every_flagfile_is_valid_and_has_a_card():
    assert {path.stem for path in FOLDER.glob("*.flags")} == {*DEPLOYMENTS, HYBRID}
    assert [read_options(name).tensor_parallel for name in DEPLOYMENTS] == [2, 2, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_copies_overlap_and_all_fits(name, test_data):
    card, tokens = DEPLOYMENTS[name]
    options = read_options(name)
    models = filter(None, (options.model, options.draft_model))
    plan = card.plan(options, *(config_of(model, options, test_data) for model in models))
    assert min(plan.longest_request, plan.target.model.max_context) >= tokens

    target = plan.target
    slots = target.staging_slots
    step = card.compile(fused_programs(target.exact_pass(plan.widths.all[-1], streamed=True), False).step(slots))
    prefill = target.exact_pass(target.max_tokens, streamed=True)
    turn = card.compile(fused_programs(prefill, False).turn(prefill.small_batch))
    assert step.events() == spanned(slots, *folds(slots))
    assert turn.attention_events() == spanned(prefill.small_batch, FOLD, MERGE, FOLD)
    assert step.host_bytes_read / slots == turn.host_bytes_read / prefill.small_batch > 0
    assert not step.kernels_on_host_memory() + turn.kernels_on_host_memory()
    assert not turn.copies_of(weights_and_pool(plan.target))

    others = [head_program(target, target.program_set.head_buckets[-1], target.model.config.vocab_size)]
    for shape in plan.shapes:  # more layers need no more
        others.append(
            fused_programs(shape.exact_pass(shape.max_tokens), False).resident(1, not shape.model.host_embedding)
        )
    largest = max(each.working_bytes for each in (step, turn, *map(card.compile, others)))
    needed = largest + between_programs(target)
    assert needed < working_bytes(target.model, target.program_set) < 2 * needed
    weights = sum(weight_bytes(shape.model) for shape in plan.shapes)
    assert weights + plan.device_kv_bytes + needed < card.memory_bytes * options.gpu_memory_utilization
    print(f"{name}: weights {weights / 2**30:.2f} GiB, working {needed / 2**30:.2f} GiB. {plan.describe()}")


@pytest.mark.slow
def test_every_program_of_qwen3_32b_awq_at_128k_fits_an_rtx_4090(tmp_path):
    options = read_options("qwen3_32b_awq_128k")
    plan = RTX_4090.plan(options, read_config(configs.write(configs.QWEN3_32B_AWQ, tmp_path), options.rope_scaling))
    target = plan.target
    assert plan.longest_request >= target.model.max_context == 131072
    assert plan.host_kv_bytes + plan.host_weight_bytes < 40 << 30

    # All 64 layers in one program are slow to compile, and the largest bucket, which comes first, needs the most.
    programs = planned_programs(plan).all
    smaller = [program for program in programs if "resident layers" in program.name][1:]
    assert programs[0].name.startswith("64 resident layers") and programs[0].name.endswith("for 2048 tokens")
    largest = 0
    for program in programs:
        if program not in smaller:
            schedule = RTX_4090.compile(program)
            assert not schedule.copies_of(weights_and_pool(target)), program.name
            largest = max(largest, schedule.working_bytes)
    needed = largest + between_programs(target)
    assert needed < working_bytes(target.model, target.program_set)
    total = weight_bytes(target.model) + plan.device_kv_bytes + needed
    assert total < RTX_4090.memory_bytes * options.gpu_memory_utilization
    print(f"working {needed / 2**30:.2f} GiB, in all {total / 2**30:.2f} GiB. {plan.describe()}")
