"""The interpreters accept much that a GPU refuses, so the kernels are also compiled down to machine code."""

import dataclasses

import jax.numpy as jnp
import pytest

from pallas_kernels import Heads
from pallas_kernels.blocks import ARCHITECTURES, PREFILL_ROWS
from pallas_kernels.delta_net import Sizes
from pallas_kernels.quantised.reference import FORMS
from pallas_kernels.runtime import Program
from tests.gpu.absent import A100, CARDS, H100, RTX_4090
from tests.gpu.coverage import KINDS, busy_blocks, most_tokens
from tests.gpu.machine_code import delta_programs, fold_program, matmul_program, usage
from tests.gpu.models import QWEN3_0_6B, shape_on


def check_machine_code(backend, card, form, rows, heads):
    found = usage(card, fold_program(card, card.backend(backend), form, rows, heads))
    assert found.tensor_instructions > 0
    assert found.spilled_bytes == 0
    if form != "streamed" and rows < PREFILL_ROWS:
        assert found.async_copies > 0 or (backend, card, form) == ("triton", A100, "4-bit")
        # Work lists count on two thread blocks for each multiprocessor. The driver takes 1 KiB for each.
        assert 0 < 2 * found.shared_bytes + 1024 <= card.shared_bytes


@pytest.mark.parametrize(
    ("backend", "card", "form", "rows", "group", "dtype", "head_dim", "page_tokens"),
    [
        pytest.param("pallas", A100, "4-bit", 2, 1, "float32", 64, 16, marks=pytest.mark.slow),
        ("pallas", H100, "resident", 8, 3, "float16", 64, 16),
        ("triton", H100, "4-bit", 2, 3, "float32", 16, 16),
        # The largest tile on the card with the least shared memory.
        pytest.param("pallas", RTX_4090, "resident", 512, 8, "float32", 128, 64, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_fold_compiles_and_updates_its_state_in_place(
    backend, card, form, rows, group, dtype, head_dim, page_tokens
):
    program = fold_program(card, card.backend(backend), form, rows, Heads(4, group, head_dim, dtype), page_tokens)
    schedule = card.compile(program)
    assert schedule.events() == ["fold_attention"]
    if form != "resident":  # which makes a new state
        assert schedule.working_bytes < 1 << 10
    assert len(schedule.kernels) == 1


@pytest.mark.parametrize(
    ("backend", "card", "form", "rows"),
    [
        pytest.param("pallas", RTX_4090, "4-bit", 128, marks=pytest.mark.slow),
        pytest.param("pallas", A100, "4-bit", 16, marks=pytest.mark.slow),
        pytest.param("triton", A100, "4-bit", 16, marks=pytest.mark.slow),
        pytest.param("pallas", H100, "exact cells", 16, marks=pytest.mark.slow),
        ("triton", H100, "resident", 2048),
        ("pallas", RTX_4090, "resident", 16),
    ],
    ids=str,
)
def test_a_fold_uses_tensor_cores_and_spills_nothing(backend, card, form, rows):
    check_machine_code(backend, card, form, rows, Heads(4, 8, 128, "bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS.values(), ids=str)
@pytest.mark.parametrize(
    ("backend", "rows", "heads"),
    [("triton", 256, Heads(4, 2, 128, "float16")), ("pallas", 2048, Heads(4, 3, 256, "bfloat16"))],
    ids=["decode", "prefill of wide heads"],
)
def test_every_row_of_the_launch_table_fits_its_card(card, backend, rows, heads):
    check_machine_code(backend, card, "resident", rows, heads)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "rows"), [("streamed", 256), ("4-bit", 128)])
def test_wide_heads_decode_within_the_least_shared_memory(form, rows):
    found = usage(RTX_4090, fold_program(RTX_4090, RTX_4090.backend(), form, rows, Heads(4, 6, 256, "bfloat16")))
    assert found.spilled_bytes == 0
    assert found.async_copies > 0


@pytest.mark.parametrize("name", ["commit", pytest.param("runs and trees", marks=pytest.mark.slow)])
def test_delta_net_spills_nothing_changes_its_memory_in_place_and_keeps_the_host_from_waiting(name):
    program = delta_programs(RTX_4090, RTX_4090.backend(), Sizes(16, 48, 128, 128, 4, "bfloat16"), slots=256)[name]
    schedule = RTX_4090.compile(program)
    assert not schedule.host_decisions()
    memory = program.arguments[0]
    assert not schedule.copies_of([memory.state, memory.window, memory.updates])
    assert schedule.working_bytes < 8 << 20  # the windows of all slots take 15 MiB
    assert usage(RTX_4090, program).spilled_bytes == 0


def test_every_row_of_the_launch_table_has_a_card_to_compile_for():
    assert {card.capability for card in CARDS.values()} == set(ARCHITECTURES)


def test_spills_and_a_lack_of_tensor_cores_are_noticed():
    program = fold_program(
        A100, A100.backend("triton"), "streamed", 2, Heads(4, 1, 32, "float32"), page_tokens=16, slots=1
    )
    found = usage(A100, program, "--override-directive-values", "--maxrregcount=24")
    assert found.tensor_instructions == 0
    assert found.spilled_bytes > 0


@pytest.mark.parametrize("card", [A100, H100, RTX_4090], ids=str)
@pytest.mark.parametrize("group", [2, 6, 8])
def test_one_request_of_any_width_fills_the_gpu_with_half_the_heads(card, group):
    shape = shape_on(card, 2, dataclasses.replace(QWEN3_0_6B, query_heads=8 * group))

    for kind in KINDS:
        widths = [
            width for width in (*range(1, 66), 128, 129, 257, 513, 1025, 2048) if width <= most_tokens(shape, kind)
        ]
        assert not [width for width in widths if busy_blocks(shape, kind, width) < card.multiprocessors], kind


def test_the_xla_backend_compiles_for_one_query_to_a_kv_head():
    program = fold_program(H100, H100.backend("xla"), "streamed", 8, Heads(32, 1, 128, "bfloat16"), slots=1)
    assert H100.compile(program, xla_gpu_disable_gpuasm_optimizations=False).loops()


@pytest.mark.parametrize(("card", "dtype", "tile"), [(H100, "float16", 16), (RTX_4090, "float32", 64)], ids=str)
def test_the_grouped_matmul_compiles_for_sizes_that_fill_no_block(card, dtype, tile):
    devices, matmul = card.devices(1), card.backend().grouped_matmul
    arguments = (devices.spec((5, tile, 200), dtype), devices.spec((3, 88, 200), dtype), devices.spec((5,), jnp.int32))
    program = Program("matmul", devices, matmul, arguments, devices.spec((5, tile, 88), jnp.float32))
    assert card.compile(program).events() == ["grouped_matmul"]


@pytest.mark.parametrize(
    ("card", "form", "rows", "most_shared_kib"),
    [
        (H100, "AWQ", 16, 48),
        pytest.param(RTX_4090, "AWQ", 16, 40, marks=pytest.mark.slow),
        pytest.param(RTX_4090, "Q6_K", 2048, 99, marks=pytest.mark.slow),
        pytest.param(H100, "FP8", 2048, 227, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_quantised_weights_are_widened_in_registers(card, form, rows, most_shared_kib):
    """Weights that went through shared memory would take 32 KiB more of it."""
    found = usage(card, matmul_program(card, FORMS[form], (4096, 4096), rows))
    assert found.tensor_instructions > 0
    assert found.async_copies > 0
    assert found.spilled_bytes == 0
    assert found.shared_bytes <= most_shared_kib << 10


@pytest.mark.slow
def test_fp8_experts_of_ragged_sizes_compile_for_a_card_without_fp8():
    schedule = A100.compile(matmul_program(A100, FORMS["FP8"], (3, 200, 576), 64, "float16"))
    assert schedule.events() == ["quantised_matmul"]
    assert schedule.working_bytes < 200 * 576 * 2  # one widened expert


@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_a_kernel_that_overflows_shared_memory_is_refused(backend):
    card = dataclasses.replace(RTX_4090, shared_bytes=1 << 10)
    with pytest.raises(Exception, match=r"(?i)shared memory"):
        usage(
            card, fold_program(card, card.backend(backend), "resident", 2, Heads(4, 1, 32, "bfloat16"), page_tokens=16)
        )
