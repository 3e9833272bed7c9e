"""The interpreters accept much that a GPU refuses, so the kernels are also compiled down to machine code."""

import dataclasses

import jax.numpy as jnp
import pytest

from pallas_kernels.runtime import Program
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.coverage import MOST_UNDERFILLED_STREAMED_TOKENS, busy_blocks, most_tokens
from tests.gpu.machine_code import fold_program, usage
from tests.gpu.models import QWEN3_0_6B, shape_on


@pytest.mark.parametrize(
    ("backend", "card", "form", "rows", "group", "dtype", "head_dim", "page_tokens"),
    [
        ("pallas", A100, "4-bit", 2, 1, "float32", 64, 16),
        ("pallas", H100, "resident", 8, 3, "float16", 64, 16),
        ("triton", H100, "4-bit", 2, 3, "float32", 16, 16),
        # The largest tile on the card with the least shared memory.
        ("pallas", RTX_4090, "resident", 512, 8, "float32", 128, 64),
    ],
    ids=str,
)
def test_the_fold_compiles_and_updates_its_state_in_place(
    backend, card, form, rows, group, dtype, head_dim, page_tokens
):
    program = fold_program(card, card.backend(backend), form, rows, group, dtype, head_dim, page_tokens)
    # The assembler takes long to optimise float32 products, which use no tensor core.
    schedule = card.compile(program, xla_gpu_disable_gpuasm_optimizations=dtype == "float32")
    assert schedule.events() == ["fold_attention"]
    assert not schedule.copies_of(list(program.arguments[0]))
    assert len(schedule.kernels) == 1 + (backend == "triton")  # which joins its tables first


@pytest.mark.parametrize(
    ("backend", "card", "form"), [("pallas", RTX_4090, "4-bit"), ("triton", H100, "resident")], ids=str
)
def test_the_largest_tile_uses_tensor_cores_and_spills_nothing(backend, card, form):
    found = usage(card, fold_program(card, card.backend(backend), form, rows=2048, group=8))
    assert found.tensor_instructions > 0
    assert found.spilled_bytes == 0


def test_spills_and_a_lack_of_tensor_cores_are_noticed():
    program = fold_program(A100, A100.backend("triton"), "resident", 2, 1, "float32", 32, 16)
    found = usage(A100, program, "--override-directive-values", "--maxrregcount=24")
    assert found.tensor_instructions == 0
    assert found.spilled_bytes > 0


@pytest.mark.parametrize("card", [A100, H100, RTX_4090], ids=str)
@pytest.mark.parametrize("group", [2, 6, 8])
def test_one_request_of_any_width_fills_the_gpu_with_half_the_heads(card, group):
    shape = shape_on(card, 2, dataclasses.replace(QWEN3_0_6B, query_heads=8 * group))

    def underfilled(kind):
        widths = [*range(1, 66), 128, 129, 257, 513, 1025, 2048]
        fitting = [width for width in widths if width <= most_tokens(shape, kind)]
        return [width for width in fitting if busy_blocks(shape, kind, width) < card.multiprocessors]

    assert not underfilled("resident")
    assert not underfilled("quantised")
    assert max(underfilled("streamed"), default=0) <= MOST_UNDERFILLED_STREAMED_TOKENS


@pytest.mark.parametrize(("card", "dtype", "tile"), [(H100, "float16", 16), (RTX_4090, "float32", 64)], ids=str)
def test_the_grouped_matmul_compiles_for_sizes_that_fill_no_block(card, dtype, tile):
    devices, matmul = card.devices(1), card.backend().grouped_matmul
    arguments = (devices.spec((5, tile, 200), dtype), devices.spec((3, 88, 200), dtype), devices.spec((5,), jnp.int32))
    program = Program("matmul", devices, matmul, arguments, devices.spec((5, tile, 88), jnp.float32))
    assert card.compile(program).events() == ["grouped_matmul"]


@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_a_kernel_that_overflows_shared_memory_is_refused(backend):
    card = dataclasses.replace(RTX_4090, shared_bytes=1 << 10)
    with pytest.raises(Exception, match=r"(?i)shared memory"):
        usage(card, fold_program(card, card.backend(backend), "resident", 2, 1, head_dim=32, page_tokens=16))
