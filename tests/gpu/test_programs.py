"""The engine's own programs, at the sizes of real models, as XLA compiles them for A100 and H100."""

import dataclasses
import re

import pytest

from checkpoints_convert import Streams
from offload import staging_bytes
from offload.store import commit_program, load_back_program, offload_program, quantise_program, read_program
from specstream_jax.engine.memory import working_bytes
from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.pruning import branching_program
from specstream_jax.executor.sampler import Sampler
from specstream_jax.executor.shapes import LOGIT_TILE
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.models import QWEN3_0_6B, QWEN3_30B_A3B, QWEN3_32B, shape_on, weights_and_pool
from tests.gpu.schedule import device_bytes, spanned

DRAFT, DECODE, PREFILL, SLOTS = 2, 8, 2048, 4
FOLD = "fold_attention"
UNPACKING_KERNELS = 2  # for each chunk: one for its values, and one for its exceptions


def pool_of(shape):
    return shape.layout.spec(shape.pool_pages)


def buffer_bytes(shape):
    return SLOTS * device_bytes(shape.layout.spec(shape.layout.chunk_pages))


def link_bytes(shape):
    return SLOTS * device_bytes(shape.layout.host_spec())


def check_copies(schedule, shape, *kernels, slots=SLOTS):
    """They are DMAs, and span every attention and matmul. Unpacking can only follow them."""
    assert schedule.host_bytes_read == link_bytes(shape) * slots // SLOTS > 0
    assert not schedule.kernels_on_host_memory()
    assert schedule.events() == spanned(slots, *kernels)
    assert not schedule.copies_of(weights_and_pool(shape))
    exposed = schedule.outside_copies()
    assert not [kernel.name for kernel in exposed if kernel.opcode == "custom-call" or "gemm" in kernel.name]
    assert shape.layout.packs or not exposed
    # Each chunk but the last is unpacked while the next one crosses. Its exceptions are a scatter.
    scatters = [kernel for kernel in exposed if "scatter" in kernel.name]
    ends = [each.opcode for each in schedule.instructions if each.opcode == "copy-done" or each in scatters]
    assert ends == ["copy-done", *["fusion"] * shape.layout.packs] * slots


# test_flagfiles.py adds steps of 64 rows and turns of a prefill, for two A100s, both packed and not.
@pytest.mark.parametrize(
    ("card", "count", "rows", "packs", "backend"),
    [(A100, 1, PREFILL, False, "pallas"), (H100, 2, DECODE, True, "pallas"), (A100, 2, DRAFT, False, "triton")],
    ids=str,
)
def test_a_step_copies_by_dma_into_the_spare_buffer_while_the_kernel_runs(card, count, rows, packs, backend):
    shape = shape_on(card, count, pack_history=packs, attention_backend=backend)
    schedule = card.compile(pass_programs(shape, rows).step(SLOTS))
    check_copies(schedule, shape, FOLD)
    assert buffer_bytes(shape) == (32 << 20) // count
    assert link_bytes(shape) / buffer_bytes(shape) == pytest.approx(12.2 / 16 if packs else 1, abs=0.002)
    # Packed words land in a temporary, and are unpacked straight into the spare buffer.
    assert schedule.working_bytes < packs * link_bytes(shape) + buffer_bytes(shape) / 100
    assert len(schedule.kernels) == 1 + packs * UNPACKING_KERNELS * SLOTS


@pytest.mark.parametrize(("card", "count", "packs"), [(A100, 2, False), (H100, 1, True)], ids=str)
def test_the_next_layers_copies_span_both_attentions_and_the_mlp_between(card, count, packs):
    shape = shape_on(card, count, pack_history=packs)
    schedule = card.compile(pass_programs(shape, DRAFT).turn(SLOTS))
    check_copies(schedule, shape, FOLD, FOLD)
    assert sum(kernel.opcode in ("all-reduce", "all-reduce-start") for kernel in schedule.kernels) == 2 * (count - 1)
    assert not schedule.rewrites_of(pool_of(shape))
    if not packs:  # an unpacked chunk is as large as the frontier
        assert not schedule.rewrites_of(shape.layout.spec(shape.frontier_pages))
    assert schedule.undonated_bytes < buffer_bytes(shape) * 0.15  # the next layer's softmax state is an eighth of it


@pytest.mark.parametrize(("card", "count"), [(A100, 2), (H100, 1)], ids=str)
def test_a_drafting_layer_carries_the_copies_of_another_pass(card, count):
    shape = shape_on(card, count)
    schedule = card.compile(pass_programs(shape, DRAFT).coarse(SLOTS))
    check_copies(schedule, shape, FOLD, FOLD)
    assert not schedule.rewrites_of(pool_of(shape))


@pytest.mark.parametrize("card", [A100, H100], ids=str)
def test_the_words_of_a_4_bit_copy_reach_the_pool_as_bits(card):
    """Many of them are NaNs, which any conversion between floats may change."""
    shape = shape_on(card, 2)
    read, coarsen = (card.compile(make(shape.layout, shape.pool_pages)) for make in (read_program, quantise_program))
    assert not read.copies_of([pool_of(shape)]) + coarsen.copies_of([pool_of(shape)])
    assert coarsen.working_bytes < buffer_bytes(shape) / SLOTS
    ((kind, update, combiner),) = re.findall(
        r"= (\w+)\S+ scatter\(%\S+ %\S+ %(\S+)\).*?to_apply=%([\w.]+)", coarsen.text
    )
    assert kind == "bf16"
    assert re.search(rf"\n%{combiner} .*\n(.* parameter\(\d\).*\n)+}}", coarsen.text)  # it only picks the new value
    source = re.search(rf"%{update} = bf16\S+ bitcast(?:-convert)?\(%(\S+)\)", coarsen.text)[1]
    assert f"%{source} = u16[" in coarsen.text


def test_experts_compile_and_copies_also_span_cublas():
    """With a card at hand, the autotuner may give any matmul to cuBLAS, which the scheduler weighs differently."""
    shape = shape_on(H100, 2, QWEN3_30B_A3B)
    schedule = H100.compile(pass_programs(shape, PREFILL).turn(SLOTS), xla_gpu_enable_triton_gemm=False)
    assert any("__cublas" in kernel.attributes for kernel in schedule.kernels)
    assert schedule.events() == spanned(SLOTS, FOLD, "grouped_matmul", "grouped_matmul", FOLD)
    assert not schedule.copies_of(weights_and_pool(shape))
    assert schedule.working_bytes < working_bytes(shape.model, PREFILL)


def test_a_partly_filled_batch_moves_only_its_chunks():
    shape = shape_on(A100, 2)
    check_copies(A100.compile(pass_programs(shape, DRAFT).step(3)), shape, FOLD, slots=3)


def test_a_chunk_that_could_not_be_packed_crosses_as_it_is():
    shape = shape_on(A100, 2)
    schedule = A100.compile(pass_programs(shape, DRAFT).step(1, raw=True))
    assert schedule.host_bytes_read == buffer_bytes(shape) // SLOTS
    assert schedule.events() == spanned(1, FOLD)
    assert len(schedule.kernels) == 1


def test_staging_is_two_buffers_whatever_the_history():
    """A step's arguments are all that it has, and the history's length is no part of them."""
    configs = (dataclasses.replace(QWEN3_32B, context_length=length) for length in (4096, 1 << 20))
    short, long = (shape_on(A100, 2, config, pack_history=False) for config in configs)
    assert pass_programs(short, DECODE).step(SLOTS).arguments == pass_programs(long, DECODE).step(SLOTS).arguments
    assert staging_bytes(long.layout, long.staging_slots) == 2 * buffer_bytes(short)
    fetch = A100.compile(pass_programs(long, DECODE).fetch(SLOTS))
    assert (fetch.host_bytes_read, fetch.kernels) == (buffer_bytes(long), [])
    assert fetch.working_bytes < buffer_bytes(long) / 100


@pytest.mark.parametrize(("card", "count", "raw"), [(A100, 2, True), (H100, 1, True), (A100, 2, False)], ids=str)
def test_offloading_and_restoring_are_one_dma_and_leave_the_pool_in_place(card, count, raw):
    shape = shape_on(card, count)
    offload, restore = (
        card.compile(make(shape.layout, shape.pool_pages, raw)) for make in (offload_program, load_back_program)
    )
    slot_bytes = buffer_bytes(shape) // SLOTS
    assert offload.host_bytes_written == restore.host_bytes_read == (slot_bytes if raw else link_bytes(shape) // SLOTS)
    for schedule in (offload, restore):
        assert schedule.events() == spanned(1)
        assert not schedule.kernels_on_host_memory()
        assert not schedule.rewrites_of(pool_of(shape)) + schedule.copies_of([pool_of(shape)])
        # Packing counts its exceptions in 32 bits for each value.
        assert schedule.working_bytes < (1.1 if raw else 6) * slot_bytes


@pytest.mark.parametrize(("card", "count", "rows"), [(A100, 2, DECODE), (H100, 1, PREFILL)], ids=str)
def test_a_commit_writes_the_pools_in_place(card, count, rows):
    shape = shape_on(card, count)
    layout = dataclasses.replace(shape.layout, layers=2)  # each layer has its own pool, and compiles anew
    schedule = card.compile(commit_program(layout, shape.pool_pages, shape.frontier_pages, rows))
    assert not schedule.rewrites_of(pool_of(shape))
    assert schedule.working_bytes < device_bytes(pool_of(shape)) / 2


def test_a_whole_resident_model_needs_the_memory_of_one_layer():
    config = dataclasses.replace(QWEN3_32B, layers=12)  # all 64 take five times as long to show the same
    shape = shape_on(H100, 2, config)
    schedule, launches = H100.compile_with_launches(
        pass_programs(shape, PREFILL).resident(config.layers),
        xla_gpu_enable_command_buffer="FUSION,CUBLAS,CUSTOM_CALL,COLLECTIVES",
    )
    assert schedule.events() == [FOLD] * config.layers
    assert not schedule.rewrites_of(pool_of(shape))
    assert not schedule.copies_of(weights_and_pool(shape))
    assert schedule.working_bytes < 400 << 20  # each layer's softmax state is 32 MiB
    assert launches == ["CommandBuffer"]  # without the flag, XLA launches each all-reduce between two graphs


def test_a_draft_step_on_one_gpu_is_one_cuda_graph():
    shape = shape_on(RTX_4090, 1, dataclasses.replace(QWEN3_0_6B, layers=2))
    schedule, launches = RTX_4090.compile_with_launches(pass_programs(shape, DRAFT).resident(2))
    assert launches == ["CommandBuffer"]
    assert not schedule.copies_of(weights_and_pool(shape))


def test_both_ends_of_the_model_and_the_sampler_compile():
    shape = shape_on(H100, 2)
    programs, sampler = pass_programs(shape, PREFILL), Sampler(shape.model.devices, QWEN3_32B.vocab_size)
    for program in (programs.logits(QWEN3_32B.vocab_size), *sampler.programs(LOGIT_TILE)):
        arguments = 3 * 4 * LOGIT_TILE * QWEN3_32B.vocab_size  # logits, and the two tables of penalties
        schedule = H100.compile(program)
        assert arguments + schedule.working_bytes < working_bytes(shape.model, rows=0), program.name
        assert not schedule.copies_of(weights_and_pool(shape)), program.name
    embed = H100.compile(programs.embed())
    assert embed.working_bytes < working_bytes(shape.model, PREFILL)
    assert not embed.copies_of(weights_and_pool(shape))


def test_speculative_streams_keep_the_overlap_and_prune_in_place():
    shape = shape_on(H100, 2, dataclasses.replace(QWEN3_32B, streams=Streams(3, 60, 16, 8)), pack_history=False)
    check_copies(H100.compile(pass_programs(shape, 32, True).turn(SLOTS)), shape, FOLD, FOLD)
    pruning = H100.compile(branching_program(shape, 16, 32))
    assert not pruning.copies_of([*weights_and_pool(shape), shape.layout.spec(shape.frontier_pages)])
    assert pruning.working_bytes < 8 << 20
