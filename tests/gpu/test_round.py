"""The counts of `scripts/compile_report.py round`, at small shapes, and that each of them can exceed its limit."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Heads
from scripts import compile_report
from specstream_jax.core.options import Options
from specstream_jax.executor.sampler_programs import sampler_programs
from specstream_jax.models import DecoderLayer
from tests.gpu.absent import CARDS, H100
from tests.gpu.host_reads import Round, noting, rounds_with
from tests.gpu.machine_code import merge_program
from tests.gpu.models import QWEN3_8B, shape_on
from tests.gpu.round_counts import (
    HEAD_READS,
    HOST_WAITS,
    IMBALANCE,
    LAYER_KERNELS,
    LIMITS,
    Counts,
    host_waits,
    kind_of,
    spilling,
)

SMALL = dataclasses.replace(
    QWEN3_8B, vocab_size=2048, hidden_size=1024, intermediate_size=512, layers=3, query_heads=8, kv_heads=2, head_dim=64
)


@functools.cache
def small_counts():
    return Counts(H100, shape_on(H100, 1, SMALL))


def test_the_kernels_of_a_layer():
    assert 8 < small_counts().layer_kernels() <= LIMITS[LAYER_KERNELS]


@pytest.mark.slow
def test_one_more_kernel_in_a_layer_is_counted(monkeypatch):
    def with_a_kernel_more(self, *arguments, after_attention=DecoderLayer.after_attention):
        return jax.lax.optimization_barrier(jnp.tanh(jax.lax.optimization_barrier(after_attention(self, *arguments))))

    usual = small_counts().layer_kernels()
    monkeypatch.setattr(DecoderLayer, "after_attention", with_a_kernel_more)
    shape = H100.plan(Options(model="absent", max_num_seqs=63), SMALL).target  # of its own, so that it is traced anew
    assert Counts(H100, shape).layer_kernels() > usual


@pytest.mark.parametrize(("drafter", "draft_tokens"), [("plain", 0), ("suffix", 1), ("a chain of 8", 2 * 8)])
def test_the_host_waits_once_in_a_round(drafter, draft_tokens):
    rounds = rounds_with(drafter)
    assert host_waits(rounds, small_counts().waits_in_programs()) == LIMITS[HOST_WAITS]
    assert max(noted.draft_tokens for noted in rounds) >= draft_tokens
    assert any(noted.programs["sampling"] and noted.programs["logprobs"] for noted in rounds)


@pytest.mark.parametrize(
    "read",
    [
        lambda array: jax.device_get([array, array]),
        lambda array: jax.block_until_ready(array),
        lambda array: array.block_until_ready(),
        lambda array: np.asarray(array),
        lambda array: np.array(array),
        lambda array: array.tolist(),
        lambda array: array.item(),
        int,
        bool,
    ],
)
def test_every_way_to_read_a_device_array_is_counted(read):
    array = jax.device_put(np.int32(1))
    with noting() as noted:
        read(array)
    assert noted.reads == 1


def test_a_sampler_that_branches_makes_the_host_wait():
    shape = shape_on(H100, 1, SMALL)
    draw = sampler_programs(shape.model.devices, 256, dataclasses.replace(shape.program_set, free_branches=True)).draw
    waits = {kind_of(draw.name): len(H100.compile(draw).host_decisions())}
    assert host_waits([Round(reads=1, programs={draw.name: 1})], waits) > LIMITS[HOST_WAITS]


@pytest.mark.parametrize("card", CARDS.values(), ids=str)
def test_one_long_history_among_short_ones_is_shared_out(card):
    assert Counts(card, shape_on(card, 1, QWEN3_8B)).imbalance() <= LIMITS[IMBALANCE]


def test_a_backend_that_splits_no_keys_leaves_the_long_history_to_one_line():
    assert Counts(H100, shape_on(H100, 1, QWEN3_8B, attention_backend="xla")).imbalance() > 60


def test_the_head_is_read_once_for_256_rows_and_again_for_more():
    assert small_counts().head_reads(256) == LIMITS[HEAD_READS]
    assert small_counts().head_reads(512) == 2


def test_a_kernel_that_spills_is_counted():
    programs = [merge_program(H100, H100.backend(), 16, Heads(8, 4, 128, "bfloat16"))]
    assert spilling(H100, programs) == 0
    assert spilling(H100, programs, "--override-directive-values", "--maxrregcount=24") == 1


@pytest.mark.parametrize(("good", "status"), [(True, 0), (False, "1 rows have a fault.")])
def test_the_report_fails_if_a_row_does(monkeypatch, good, status):
    monkeypatch.setitem(compile_report.TABLES, "round", lambda _: [({"count": 1}, True), ({"count": 2}, good)])
    monkeypatch.setattr(sys, "argv", ["compile_report.py", "round"])
    with pytest.raises(SystemExit) as ending:
        compile_report.main()
    assert ending.value.code == status
