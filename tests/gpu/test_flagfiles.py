"""The deployments in launch/ compile for their cards, and fit them by the compiler's figures."""

from pathlib import Path

import pytest
from absl import flags

import launch
from checkpoints_convert import read_config
from launch import flag_sets
from specstream_jax.core.options import Options
from specstream_jax.engine.memory import working_bytes
from specstream_jax.executor.programs import pass_programs
from specstream_jax.models import weight_bytes
from tests.gpu.absent import A100, RTX_4090
from tests.gpu.models import weights_and_pool
from tests.gpu.schedule import spanned

FOLDER = Path(launch.__file__).parent
# The card, and the tokens that one request must be able to have.
DEPLOYMENTS = {"qwen3_32b": (A100, 40960), "internlm2_5_20b": (A100, 32768), "qwen3_8b_100k": (RTX_4090, 100_000)}


def read_options(name):
    values = flags.FlagValues()
    flag_sets.define_fields(values, Options)
    flag_sets.parse_flags(values, [f"--flagfile={FOLDER / name}.flags"])
    return flag_sets.options(values)


def test_every_flagfile_is_valid_and_has_a_card():
    assert {path.stem for path in FOLDER.glob("*.flags")} == set(DEPLOYMENTS)
    assert [read_options(name).tensor_parallel for name in DEPLOYMENTS] == [2, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_copies_overlap_and_all_fits(name, test_data):
    (card, tokens), options = DEPLOYMENTS[name], read_options(name)
    models = [model.split("/")[1] for model in (options.model, options.draft_model) if model]
    plan = card.plan(options, *(read_config(test_data / "models/configs" / m, options.rope_scaling) for m in models))
    assert min(plan.longest_request, plan.target.model.max_context) >= tokens

    rows, slots = plan.limits.max_rows, plan.target.staging_slots
    step = card.compile(pass_programs(plan.target, plan.widths.all[-1]).step(slots))
    turn = card.compile(pass_programs(plan.target, rows).turn(slots))
    assert step.events() == spanned(slots, "fold_attention")
    assert turn.events() == spanned(slots, "fold_attention", "fold_attention")
    assert step.host_bytes_read == turn.host_bytes_read > 0
    assert not step.kernels_on_host_memory() + turn.kernels_on_host_memory()
    assert not turn.copies_of(weights_and_pool(plan.target))

    others = [pass_programs(plan.target, rows).logits(plan.target.model.config.vocab_size)]
    others += [pass_programs(plan.draft, rows).resident(1)] if plan.draft else []  # more layers need no more
    # The largest program, beside the results of the turn before it.
    needed = max(each.working_bytes for each in (step, turn, *map(card.compile, others))) + turn.undonated_bytes
    assert needed < working_bytes(plan.target.model, rows) < 4 * needed
    weights = sum(weight_bytes(shape.model) for shape in (plan.target, plan.draft) if shape)
    assert weights + plan.device_kv_bytes + needed < card.memory_bytes * options.gpu_memory_utilization
    print(f"{name}: weights {weights / 2**30:.2f} GiB, working {needed / 2**30:.2f} GiB. {plan.describe()}")
