"""Qwen3.6-27B in 4 bits at 262,144 tokens, as XLA compiles it for an RTX 4090 and an H100."""

import dataclasses

import jax
import pytest

from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.state_commit import state_commit_program
from specstream_jax.models import weight_bytes
from tests.gpu.absent import H100, RTX_4090
from tests.gpu.models import QWEN3_6_27B_INT4, between_programs, weights_and_pool
from tests.gpu.schedule import FOLD, MERGE, device_bytes, spanned
from tests.gpu.test_flagfiles import HYBRID, read_options

pytestmark = pytest.mark.slow

OPTIONS = read_options(HYBRID)
QUICKLY = {"xla_backend_optimization_level": 0}  # nothing that is checked here depends on LLVM's work


def check_in_place(schedule, shape):
    state = jax.tree.leaves(shape.state.memory_spec)[0]
    assert state.shape[1:] == (48, 128, 128)
    assert not schedule.copies_of([*weights_and_pool(shape), state])
    # All that comes back anew is a prefill's probes for the draft copy.
    assert schedule.undonated_bytes < device_bytes(state) / shape.state.slots
    assert not schedule.kernels_on_host_memory() + schedule.host_decisions()


@pytest.mark.parametrize(("card", "tokens"), [(RTX_4090, 2048), (H100, 8)], ids=str)
def test_a_blocks_recurrent_layers_run_while_its_history_crosses(card, tokens):
    plan = card.plan(OPTIONS, QWEN3_6_27B_INT4)
    target = plan.target
    bucket = target.exact_pass(tokens, streamed=True)
    turn = card.compile(fused_programs(bucket, False).turn(bucket.small_batch), **QUICKLY)
    assert turn.attention_events() == spanned(bucket.small_batch, FOLD, MERGE, FOLD)
    assert turn.events().count("delta_rule") == 3
    assert not [each.name for each in turn.outside_copies() if each.opcode == "custom-call" or "gemm" in each.name]
    check_in_place(turn, target)

    needed = turn.working_bytes + between_programs(target)
    assert needed < working_bytes(target.model, target.program_set)
    held = sum(weight_bytes(shape.model) for shape in plan.shapes) + plan.device_kv_bytes
    assert held + needed < card.memory_bytes * OPTIONS.gpu_memory_utilization
    print(f"{card}: working {needed / 2**30:.2f} GiB. {plan.describe()}")


def test_a_commit_writes_the_state_in_place():
    target = RTX_4090.plan(OPTIONS, QWEN3_6_27B_INT4).target
    two_layers = dataclasses.replace(target.state.layout, layers=2)  # each is written alike
    shape = dataclasses.replace(target, state=dataclasses.replace(target.state, layout=two_layers))
    check_in_place(RTX_4090.compile(state_commit_program(shape), **QUICKLY), shape)
