"""The programs of quantised models, and of one whose embedding table is in host memory, as XLA compiles them."""

import dataclasses
import math
import re

import jax
import pytest

from pallas_kernels.quantised import Packed
from specstream_jax.core.options import Options
from specstream_jax.engine.device_budget import working_bytes
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.executor.ends import embedding_program, head_program
from specstream_jax.executor.fused import fused_programs
from specstream_jax.executor.program_set import GPU
from specstream_jax.models import layer_specs, shared_specs, weight_bytes
from tests.gpu.absent import H100, RTX_3090, RTX_4090
from tests.gpu.models import (
    QWEN3_0_6B,
    QWEN3_8B,
    QWEN3_8B_Q4_K_M,
    QWEN3_30B_A3B,
    QWEN3_32B,
    QWEN3_32B_AWQ,
    quantised,
    shape_on,
    weights_and_pool,
)
from tests.specstream_jax.models.random_models import AWQ, DESC_ACT, FP8, every

SLOTS = GPU.transfer_chunks
QUICKLY = {"xla_backend_optimization_level": 0}  # nothing that is checked here depends on LLVM's work
TABLE_BYTES = 151936 * 5120 * 2


def plan(card, config, **options):
    return card.plan(Options(model="absent", **options), config)


def odd(config):
    """With sizes at which no matrix is as large as the frontier or the hidden states."""
    return dataclasses.replace(config, hidden_size=17 * 256, query_heads=24)


def widened(schedule, shape, rows):
    """The arrays of floats that kernels write, and that are as large as a quantised matrix, but for activations."""
    model = shape.model
    specs = [shared_specs(model), *(layer_specs(model, model.forms.index(form)) for form in set(model.forms))]
    parts = jax.tree.leaves(specs, is_leaf=lambda part: isinstance(part, Packed))
    sizes = {math.prod(part.shape) for part in parts if isinstance(part, Packed)}
    written = " ".join(each.result for each in schedule.kernels)
    arrays = re.findall(r"\b(?:bf16|f16|f32)\[([\d,]+)\]", written)
    shapes = [tuple(map(int, sides.split(","))) for sides in arrays]
    return [sides for sides in shapes if math.prod(sides) in sizes and rows not in sides]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "count", "config"),
    [
        pytest.param(RTX_4090, 1, QWEN3_32B_AWQ, id="AWQ"),
        pytest.param(RTX_3090, 1, odd(QWEN3_8B_Q4_K_M), id="Q4_K_M"),
        pytest.param(H100, 2, quantised(odd(QWEN3_8B), every(DESC_ACT)), id="desc_act"),
        pytest.param(H100, 1, quantised(QWEN3_30B_A3B, every(FP8)), id="FP8 experts"),
    ],
)
def test_a_layer_widens_no_matrix_and_its_copies_span_every_product(card, count, config):
    shape = shape_on(card, count, config, host_embedding=None, pack_history=False)
    bucket = shape.exact_pass(8, streamed=True)
    schedule = card.compile(fused_programs(bucket, False).turn(SLOTS), **QUICKLY)
    assert not widened(schedule, shape, bucket.num_tokens)
    assert not schedule.copies_of(weights_and_pool(shape))
    assert schedule.working_bytes < working_bytes(shape.model, GPU) / 4
    assert not schedule.host_decisions() and not schedule.loops() and not schedule.kernels_on_host_memory()
    events = schedule.events()
    assert events[:SLOTS] + events[-SLOTS:] == ["copy-start"] * SLOTS + ["copy-done"] * SLOTS
    assert not schedule.outside_copies()


@pytest.mark.slow
def test_a_prefill_and_a_quantised_head_widen_no_matrix():
    config = odd(QWEN3_8B_Q4_K_M)
    shape = shape_on(RTX_4090, 1, config)
    prefill = fused_programs(shape.exact_pass(GPU.max_tokens), False).resident(1, embeds=True)
    head = head_program(shape, GPU.head_buckets[-1], config.vocab_size)
    for program, rows in ((prefill, GPU.max_tokens), (head, GPU.head_buckets[-1])):
        schedule = RTX_4090.compile(program, **QUICKLY)
        assert not widened(schedule, shape, rows), program.name
        assert schedule.working_bytes < working_bytes(shape.model, GPU), program.name


def test_layers_that_differ_add_few_programs():
    counts = [
        len(planned_programs(plan(H100, config)).all)
        for config in (QWEN3_8B, quantised(QWEN3_8B, every(AWQ)), QWEN3_8B_Q4_K_M)
    ]
    # Light weights get a bucket of 64, and a smaller carrying layer. Two forms double the single layers' programs, and
    # make four kinds of turn.
    assert [count - counts[0] for count in counts] == [0, 2, 19]


def test_a_table_in_host_memory_is_read_in_place_by_one_kernel():
    shape = plan(RTX_4090, QWEN3_32B_AWQ).target
    schedule = RTX_4090.compile(embedding_program(shape))
    assert schedule.events() == ["host_rows"] and len(schedule.kernels_on_host_memory()) == 1
    assert not schedule.host_decisions()
    assert schedule.working_bytes < TABLE_BYTES / 16


@pytest.mark.parametrize(
    ("card", "config", "options", "on_host"),
    [
        (RTX_4090, QWEN3_32B_AWQ, {}, True),
        (RTX_4090, QWEN3_32B_AWQ, {"host_embedding": False}, False),
        (H100, QWEN3_32B, {}, True),
        (H100, QWEN3_32B, {"attention_backend": "xla"}, False),
        (H100, QWEN3_32B, {"device_kv_bytes": "6GiB"}, False),
        (H100, QWEN3_32B, {"device_kv_bytes": "9.8GiB"}, True),
        (H100, QWEN3_32B_AWQ, {}, False),
        (H100, QWEN3_32B_AWQ, {"host_embedding": True}, True),
        (H100, QWEN3_0_6B, {"host_embedding": True}, False),
    ],
)
def test_the_table_leaves_a_card_that_is_short_of_room(card, config, options, on_host):
    found = plan(card, config, **options)
    model = found.target.model
    assert (model.host_embedding, found.host_weight_bytes) == (on_host, on_host * TABLE_BYTES)
    on_device = dataclasses.replace(model, host_embedding=False)
    assert weight_bytes(on_device) - weight_bytes(model) == found.host_weight_bytes
