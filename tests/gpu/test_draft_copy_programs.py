"""The programs that refresh the draft copy and draft from it, as XLA compiles them for an H100 and an RTX 4090."""

import dataclasses
import re

import jax
import pytest

from offload import refresh_program
from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.halves import Specs
from specstream_jax.executor.program_set import GPU
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.models import QWEN3_8B, QWEN3_32B, QWEN3_32B_AWQ, between_programs, shape_on, weights_and_pool
from tests.gpu.schedule import FOLD, MERGE, device_bytes, folds, spanned

SLOTS = GPU.transfer_chunks
QUICKLY = {"xla_backend_optimization_level": 0}  # nothing that is checked here depends on LLVM's work
REFRESH_KERNELS = 40  # with a sort as one
UNPACKING_KERNELS = 3  # for each chunk
CASES = {
    "H100": (H100, 1, QWEN3_8B, {}),
    "RTX4090": (RTX_4090, 1, dataclasses.replace(QWEN3_32B_AWQ, context_length=131072), {"max_num_seqs": 4}),
    "two A100s": (A100, 2, QWEN3_32B, {}),
}


def case(name):
    card, count, config, options = CASES[name]
    return card, shape_on(card, count, config, host_embedding=None, **options)


def decoding(shape):
    return fused_programs(shape.exact_pass(1, streamed=True), False)


def check_in_place(schedule, shape):
    state = Specs(shape.exact_pass(1, streamed=True), streams=False).attention.state
    assert not schedule.copies_of(weights_and_pool(shape))
    assert not schedule.rewrites_of(shape.layout.spec(shape.pool_pages))
    sizes = {",".join(map(str, part.sharding.shard_shape(part.shape)[:2])) for part in jax.tree.leaves(state)}
    copied = [kernel.result for kernel in schedule.kernels if kernel.opcode == "copy"]
    assert not [result for result in copied if any(f"[{size}" in result for size in sizes)]
    assert not schedule.host_decisions() + schedule.loops() + schedule.kernels_on_host_memory()
    assert schedule.undonated_bytes < 1 << 10
    assert schedule.working_bytes + between_programs(shape) < working_bytes(shape.model, shape.program_set)


def check_overlap(schedule, slots, *kernels):
    """All that the copies do not span is the unpacking of each chunk, and the copy of a few numbers."""
    assert schedule.attention_events() == spanned(slots, *kernels)
    exposed = [kernel for kernel in schedule.outside_copies() if kernel.opcode != "copy"]
    assert all(kernel.result.startswith(("u16", "pred")) for kernel in exposed)
    assert len(exposed) <= UNPACKING_KERNELS * (slots + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_step_refreshes_in_place_while_its_copies_run(name):
    card, shape = case(name)
    slots = shape.staging_slots
    schedule = card.compile(decoding(shape).step(slots), **QUICKLY)
    check_overlap(schedule, slots, *folds(slots))
    check_in_place(schedule, shape)
    assert len(schedule.kernels) <= REFRESH_KERNELS + 2 * len(folds(slots)) + UNPACKING_KERNELS * slots


@pytest.mark.slow
@pytest.mark.parametrize("name", ["H100", "RTX4090"])
def test_a_layer_ends_with_the_fold_and_refresh_of_a_small_batch(name):
    card, shape = case(name)
    turn = card.compile(decoding(shape).turn(SLOTS), **QUICKLY)
    check_overlap(turn, SLOTS, FOLD, MERGE, FOLD)
    check_in_place(turn, shape)
    check_in_place(card.compile(decoding(shape).finish(), **QUICKLY), shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["H100", "RTX4090"])
def test_a_drafting_layer_carries_a_step_of_the_exact_pass(name):
    card, shape = case(name)
    programs = fused_programs(shape.quantised_pass(1, carries=True), False)
    schedule = card.compile(programs.carrying(), **QUICKLY)
    events = schedule.attention_events()
    assert sorted(events[SLOTS:-SLOTS]) == [FOLD, FOLD, FOLD, MERGE]
    check_overlap(schedule, SLOTS, *events[SLOTS:-SLOTS])
    check_in_place(schedule, shape)


@pytest.mark.parametrize("name", [pytest.param("H100", marks=pytest.mark.slow), "RTX4090"])
def test_the_refresh_by_itself_writes_cells_to_the_pool_as_bits(name):
    """Many of their words are NaNs, which any conversion between floats may change."""
    card, shape = case(name)
    schedule = card.compile(refresh_program(shape.refresh(SLOTS), shape.pool_pages), **QUICKLY)
    check_in_place(schedule, shape)
    assert schedule.working_bytes < 3 * SLOTS * device_bytes(shape.layout.spec(shape.layout.chunk_pages))
    text = schedule.text
    scatters = re.findall(r"= bf16\S+ scatter\(%\S+ %\S+ %(\S+)\).*?to_apply=%([\w.]+)", text)
    assert len(scatters) == 2  # of the cells, and of the sinks
    for _, combiner in scatters:
        assert re.search(rf"\n%{combiner} .*\n(.* parameter\(\d\).*\n)+}}", text)  # it only picks the new value
    sources = [re.search(rf"%{update} = bf16\S+ bitcast(?:-convert)?\(%(\S+)\)", text) for update, _ in scatters]
    assert any(source and f"%{source[1]} = u16[" in text for source in sources)
