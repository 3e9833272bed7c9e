"""Each fault that the other tests rule out is found in a program that has it."""

import jax
import jax.numpy as jnp
import pytest

from offload import KVLayout
from pallas_kernels import Source, choose_backend
from pallas_kernels.runtime import Program
from tests.gpu.absent import A100
from tests.gpu.schedule import device_bytes, spanned

LAYOUT = KVLayout(A100.devices(1), layers=1, kv_heads=2, head_dim=16, dtype="bfloat16", chunk_tokens=2048)
PAGES, HOST = LAYOUT.spec(32), LAYOUT.spec(32, host=True)


def compiled(function, argument, result, donate=()):
    return A100.compile(Program("faulty", LAYOUT.devices, function, (argument,), result, donate))


def fold_over(move):
    def fold(host):
        queries, work = jnp.ones((2, 2, 1, 16), jnp.bfloat16), jnp.array([[0, 0, 2, 0, 64]])
        return choose_backend("auto", "gpu").first_fold(2, queries, [Source(move(host))], work).total

    return compiled(fold, HOST, LAYOUT.devices.spec((2, 2, 1), jnp.float32))


def test_a_kernel_that_reads_host_memory():
    schedule = fold_over(lambda host: host)
    assert schedule.kernels_on_host_memory()
    assert schedule.events() == ["fold_attention"]


def test_a_kernel_that_waits_for_its_copy_into_a_third_buffer():
    schedule = fold_over(lambda host: jax.device_put(host, jax.memory.Space.Device))
    assert schedule.events() == [*spanned(1), "fold_attention"]
    assert schedule.temporary_bytes >= device_bytes(PAGES)
    assert any(kernel.opcode == "custom-call" for kernel in schedule.outside_copies())


def test_an_update_of_a_pool_that_is_not_donated():
    schedule = compiled(lambda pool: pool.at[jnp.array([1, 5])].set(1), PAGES, PAGES)
    assert schedule.undonated_bytes >= device_bytes(PAGES)
    assert schedule.rewrites_of(PAGES)
    assert schedule.copies_of([PAGES])


def test_an_update_of_some_rows_that_is_not_donated():
    rows = LAYOUT.devices.spec((2048, 64), jnp.float32)

    def update(buffer):
        return jax.lax.dynamic_update_slice(buffer, jnp.ones((16, 64)), (0, 0))

    assert compiled(update, rows, rows).rewrites_of(rows)
    assert not compiled(update, rows, rows, donate=(0,)).rewrites_of(rows)


def test_a_transpose_of_a_pool():
    schedule = compiled(lambda pool: pool.swapaxes(0, 3).reshape(pool.shape), PAGES, PAGES, donate=(0,))
    assert schedule.rewrites_of(PAGES)
    assert schedule.copies_of([PAGES])


def test_a_copy_in_another_type():
    assert compiled(lambda pool: pool.astype("float32"), PAGES, PAGES.update(dtype="float32")).copies_of([PAGES])


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x: jax.lax.cond(x[0] > 0, jnp.flip, jnp.cumsum, x), 1),
        (lambda x: jax.lax.while_loop(lambda x: x[0] < 9, jnp.exp, x), 1),
        (lambda x: jax.lax.fori_loop(0, 99, lambda _, x: jnp.exp(x[::-1]), x), 0),
    ],
    ids=["a branch", "a loop that its data ends", "a loop of fixed length"],
)
def test_what_the_host_must_decide(function, waits):
    vector = LAYOUT.devices.spec((8,), jnp.float32)
    assert len(compiled(function, vector, vector).host_decisions()) == waits
