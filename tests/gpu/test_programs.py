"""The engine's own programs, at the sizes of real models, as XLA compiles them for A100 and H100."""

import dataclasses
import functools

import jax
import pytest

from checkpoints_convert import Streams
from offload import Offloading, fetch_program, movers, staging_bytes
from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.executor.commit import commit_program
from specstream_jax.executor.ends import embedding_program, head_program
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.program_set import GPU
from specstream_jax.executor.pruning import branching_program
from specstream_jax.executor.sampler_programs import sampler_programs
from tests.gpu import models
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.models import QWEN3_0_6B, QWEN3_8B, QWEN3_30B_A3B, QWEN3_32B, hidden_buffer, weights_and_pool
from tests.gpu.schedule import FOLD, MERGE, device_bytes, folds, spanned

DECODE = 8  # tokens, which a pass pads to its smallest bucket
PREFILL = GPU.max_tokens
SLOTS = GPU.transfer_chunks  # of a small transfer batch
UNPACKING_KERNELS = 2  # for each chunk: one for its values, and one for its exceptions

shape_on = functools.partial(models.shape_on, draft_copy_share=0)  # test_draft_copy_programs.py adds the refresh


def resident(shape, tokens):
    return fused_programs(shape.exact_pass(tokens), False).resident(shape.layout.layers, embeds=True)


def streamed(shape, tokens, streams=False):
    return fused_programs(shape.exact_pass(tokens, streamed=True), streams)


def pool_of(shape):
    return shape.layout.spec(shape.pool_pages)


def frontier_of(shape):
    return shape.layout.spec(shape.frontier_pages)


def buffer_bytes(shape):
    return SLOTS * device_bytes(shape.layout.spec(shape.layout.chunk_pages))


def link_bytes(shape):
    return SLOTS * device_bytes(shape.layout.host_spec())


def check_copies(schedule, shape, *kernels, slots=SLOTS):
    """They are DMAs, and span every attention and matmul. Unpacking can only follow them."""
    assert schedule.host_bytes_read == link_bytes(shape) * slots // SLOTS > 0
    assert not schedule.kernels_on_host_memory()
    assert schedule.events() == spanned(slots, *kernels)
    assert not schedule.copies_of([*weights_and_pool(shape), frontier_of(shape)])
    exposed = schedule.outside_copies()
    assert not [kernel.name for kernel in exposed if kernel.opcode == "custom-call" or "gemm" in kernel.name]
    assert shape.layout.packs or not exposed
    # Each chunk but the last is unpacked while the next one crosses. Its exceptions are a scatter.
    scatters = [kernel for kernel in exposed if "scatter" in kernel.name]
    ends = [each.opcode for each in schedule.instructions if each.opcode == "copy-done" or each in scatters]
    assert ends == ["copy-done", *["fusion"] * shape.layout.packs] * slots


def plain_copies(schedule):
    """XLA adds one for an array that a kernel updates but that was not donated, such as the softmax state."""
    return [kernel.name for kernel in schedule.kernels if kernel.opcode == "copy"]


def check_hidden_buffer(schedule, shape):
    """A small bucket touches only its own rows."""
    assert not schedule.rewrites_of(hidden_buffer(shape))


# test_flagfiles.py adds steps of a decoding round and turns of a prefill, for two A100s, both packed and not.
@pytest.mark.parametrize(
    ("card", "count", "tokens", "packs", "backend"),
    [
        pytest.param(A100, 1, PREFILL, False, "pallas", marks=pytest.mark.slow),
        (H100, 2, DECODE, True, "pallas"),
        pytest.param(A100, 2, DECODE, False, "triton", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_step_copies_by_dma_into_the_spare_buffer_while_the_kernel_runs(card, count, tokens, packs, backend):
    shape = shape_on(card, count, pack_history=packs, attention_backend=backend)
    slots = shape.exact_pass(tokens, streamed=True).large_batch
    assert slots == (SLOTS if tokens == PREFILL else 16)
    schedule = card.compile(streamed(shape, tokens).step(slots))
    check_copies(schedule, shape, *folds(slots), slots=slots)
    assert buffer_bytes(shape) == (32 << 20) // count
    assert link_bytes(shape) / buffer_bytes(shape) == pytest.approx(12.2 / 16 if packs else 1, abs=0.002)
    # Packed words land in a temporary, and are unpacked straight into the spare buffer.
    assert schedule.working_bytes < packs * link_bytes(shape) * slots / SLOTS + buffer_bytes(shape) / 100
    assert schedule.working_bytes < working_bytes(shape.model, GPU) / 4
    launches = len(folds(slots))
    cutting_work_lists = launches + 1 if launches > 1 else 0
    assert len(schedule.kernels) <= launches + cutting_work_lists + packs * UNPACKING_KERNELS * slots


@pytest.mark.parametrize(
    ("card", "count", "packs"), [(A100, 2, False), pytest.param(H100, 1, True, marks=pytest.mark.slow)], ids=str
)
def test_the_next_layers_copies_span_both_attentions_and_the_mlp_between(card, count, packs):
    shape = shape_on(card, count, pack_history=packs)
    schedule = card.compile(streamed(shape, DECODE).turn(SLOTS))
    check_copies(schedule, shape, FOLD, MERGE, FOLD)
    assert sum(kernel.opcode in ("all-reduce", "all-reduce-start") for kernel in schedule.kernels) == 2 * (count - 1)
    assert not schedule.rewrites_of(pool_of(shape))
    if not packs:  # an unpacked chunk is as large as the frontier
        assert not schedule.rewrites_of(frontier_of(shape))
    assert schedule.undonated_bytes < 1 << 10
    if count > 1 and jax.__version_info__ >= (0, 11) and len(plain_copies(schedule)) == 1:
        pytest.xfail("Across an all-reduce, this XLA copies the hidden states once a layer.")
    check_hidden_buffer(schedule, shape)
    assert not plain_copies(schedule)


def test_a_streamed_pass_begins_and_ends_in_place():
    shape = shape_on(H100, 1)
    programs = streamed(shape, DECODE)
    begin = H100.compile(programs.begin())
    finish = H100.compile(programs.finish())
    assert begin.events() == [FOLD]
    assert finish.events() == [FOLD, MERGE]
    for schedule in (begin, finish):
        assert not schedule.copies_of([*weights_and_pool(shape), frontier_of(shape)])
        assert not plain_copies(schedule)
        check_hidden_buffer(schedule, shape)
    assert finish.undonated_bytes < 1 << 10


@pytest.mark.slow
def test_experts_compile_and_copies_also_span_cublas():
    """With a card at hand, the autotuner may give any matmul to cuBLAS, which the scheduler weighs differently."""
    shape = shape_on(H100, 2, QWEN3_30B_A3B)
    schedule = H100.compile(streamed(shape, PREFILL).turn(SLOTS), xla_gpu_enable_triton_gemm=False)
    assert any("__cublas" in kernel.attributes for kernel in schedule.kernels)
    assert schedule.events() == spanned(SLOTS, FOLD, MERGE, "grouped_matmul", "grouped_matmul", FOLD)
    assert not schedule.copies_of(weights_and_pool(shape))
    assert schedule.working_bytes < working_bytes(shape.model, GPU)


@pytest.mark.slow
def test_a_history_of_one_chunk_moves_only_that_chunk():
    shape = shape_on(A100, 2)
    check_copies(A100.compile(streamed(shape, DECODE).turn(1)), shape, FOLD, MERGE, FOLD, slots=1)


@pytest.mark.slow
def test_a_step_that_copies_nothing_is_the_kernel_alone():
    """It serves where the next batch is partly filled or could not be packed, and so crosses by itself."""
    schedule = A100.compile(streamed(shape_on(A100, 2), PREFILL).step(0))
    assert schedule.events() == [FOLD]
    assert len(schedule.kernels) == 1
    assert schedule.working_bytes < 1 << 10


def test_staging_is_two_buffers_whatever_the_history():
    """A step's arguments are all that it has, and the history's length is no part of them."""
    configs = (dataclasses.replace(QWEN3_32B, context_length=length) for length in (4096, 1 << 20))
    short, long = (shape_on(A100, 2, config, pack_history=False) for config in configs)
    assert streamed(short, DECODE).step(SLOTS).arguments == streamed(long, DECODE).step(SLOTS).arguments
    assert staging_bytes(long.layout, long.staging_slots) == 2 * buffer_bytes(short) * short.staging_slots / SLOTS
    fetch = A100.compile(fetch_program(long.layout, 1))
    assert fetch.host_bytes_read == buffer_bytes(long) // SLOTS
    assert not fetch.kernels
    assert fetch.working_bytes < fetch.host_bytes_read / 100


@pytest.mark.parametrize(
    ("card", "count", "packs", "behind"),
    [
        (A100, 2, False, False),
        pytest.param(H100, 1, False, True, marks=pytest.mark.slow),
        pytest.param(A100, 2, True, False, marks=pytest.mark.slow),
        (RTX_4090, 1, True, True),
    ],
    ids=str,
)
def test_offloading_some_layers_takes_only_dmas_and_the_working_memory_of_a_few(card, count, packs, behind):
    shape = shape_on(card, count, QWEN3_8B, pack_history=packs)
    layers = 3
    schedule = card.compile(movers.offload_program(shape.layout, shape.pool_pages, Offloading(layers, behind)))
    copies = 0 if behind else layers  # a chunk that leaves behind later programs is copied by the runtime
    offloaded_bytes = layers * device_bytes(shape.layout.host_spec())
    assert sorted(schedule.events()) == sorted(spanned(copies))
    assert schedule.host_bytes_written == (0 if behind else offloaded_bytes)
    assert schedule.undonated_bytes == pytest.approx(offloaded_bytes if behind else 0, abs=1 << 10)
    assert not schedule.kernels_on_host_memory() + schedule.loops()
    assert not schedule.rewrites_of(pool_of(shape)) + schedule.copies_of([pool_of(shape)])
    # Packing counts its exceptions in 32 bits for each value.
    assert schedule.temporary_bytes < (6 if packs else 1.1) * layers * buffer_bytes(shape) / SLOTS


@pytest.mark.parametrize(("card", "count", "packs"), [(H100, 1, False), (A100, 2, True)], ids=str)
def test_loading_back_is_one_dma_and_leaves_the_pool_in_place(card, count, packs):
    shape = shape_on(card, count, pack_history=packs)
    fetch = card.compile(fetch_program(shape.layout, 1))
    write = card.compile(movers.write_program(shape.layout, shape.pool_pages))
    assert fetch.host_bytes_read == link_bytes(shape) // SLOTS
    assert fetch.events() == spanned(1)
    assert not write.events()
    for schedule in (fetch, write):
        assert not schedule.kernels_on_host_memory()
        assert not schedule.rewrites_of(pool_of(shape)) + schedule.copies_of([pool_of(shape)])
        assert schedule.working_bytes < 1.1 * buffer_bytes(shape) / SLOTS


@pytest.mark.parametrize(("card", "count", "bucket"), [(A100, 2, GPU.commit_buckets[0]), (H100, 1, PREFILL)], ids=str)
def test_a_commit_accepts_without_the_host_and_writes_the_pools_in_place(card, count, bucket):
    shape = shape_on(card, count)
    layout = dataclasses.replace(shape.layout, layers=2)  # each layer has its own pool, and compiles anew
    schedule, launches = card.compile_with_launches(commit_program(dataclasses.replace(shape, layout=layout), bucket))
    assert not schedule.rewrites_of(pool_of(shape)) + schedule.copies_of([pool_of(shape)])
    assert schedule.undonated_bytes < 1 << 10
    assert schedule.temporary_bytes < 1.1 * layout.layers * device_bytes(frontier_of(shape))
    assert launches == ["CommandBuffer"]


@pytest.mark.slow
def test_a_whole_resident_model_needs_the_memory_of_one_layer():
    config = dataclasses.replace(QWEN3_32B, layers=12)  # all 64 take five times as long to show the same
    shape = shape_on(H100, 2, config)
    schedule, launches = H100.compile_with_launches(
        resident(shape, PREFILL), xla_gpu_enable_command_buffer="FUSION,CUBLAS,CUSTOM_CALL,COLLECTIVES"
    )
    assert schedule.events() == [FOLD, MERGE] * config.layers
    assert not schedule.rewrites_of(pool_of(shape))
    assert not schedule.copies_of(weights_and_pool(shape))
    assert schedule.working_bytes < 400 << 20  # each layer's softmax state is 80 MiB
    assert launches == ["CommandBuffer"]  # without the flag, XLA launches each all-reduce between two graphs


def test_a_draft_step_on_one_gpu_is_one_cuda_graph():
    shape = shape_on(RTX_4090, 1, dataclasses.replace(QWEN3_0_6B, layers=2))
    schedule, launches = RTX_4090.compile_with_launches(resident(shape, DECODE))
    assert launches == ["CommandBuffer"]
    assert not schedule.copies_of([*weights_and_pool(shape), frontier_of(shape)])
    # Only the result is padded to the hidden buffer's size.
    assert sum(f"f32[{PREFILL},{QWEN3_0_6B.hidden_size}]" in kernel.result for kernel in schedule.kernels) == 1


@pytest.mark.slow
def test_both_ends_of_the_model_and_the_sampler_compile():
    shape = shape_on(H100, 2)
    vocab_size = QWEN3_32B.vocab_size
    budget = working_bytes(shape.model, dataclasses.replace(GPU, buckets=(0,)))  # without the layers' share
    for rows in GPU.head_buckets:
        head = H100.compile(head_program(shape, rows, vocab_size))
        assert head.working_bytes < budget
        assert not head.copies_of([*weights_and_pool(shape), hidden_buffer(shape)])
    # The head's tiles wait while one is sampled, with the two tables of its penalties.
    held = 4 * (GPU.head_buckets[-1] + 3 * GPU.sampler_rows) * vocab_size
    for program in sampler_programs(shape.model.devices, vocab_size, GPU):
        assert held + H100.compile(program).working_bytes < budget, program.name
    embedding = H100.compile(embedding_program(shape))
    assert embedding.working_bytes < 3 * device_bytes(hidden_buffer(shape))
    assert not embedding.copies_of(weights_and_pool(shape))


@pytest.mark.slow
def test_speculative_streams_keep_the_overlap_and_prune_in_place():
    shape = shape_on(H100, 2, dataclasses.replace(QWEN3_32B, streams=Streams(3, 60, 16, 8)), pack_history=False)
    check_copies(H100.compile(streamed(shape, 32, streams=True).turn(SLOTS)), shape, FOLD, MERGE, FOLD)
    pruning = H100.compile(branching_program(shape.exact_pass(16), shape.exact_pass(32)))
    assert not pruning.copies_of([*weights_and_pool(shape), frontier_of(shape)])
    assert pruning.temporary_bytes < 8 << 20
    assert pruning.undonated_bytes < 1.01 * device_bytes(hidden_buffer(shape))
