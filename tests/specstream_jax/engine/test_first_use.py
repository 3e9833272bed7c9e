"""The check of the kernels at a first start, through Pallas's interpreter."""

import dataclasses
import json
import logging

import jax.numpy as jnp
import pytest

from checkpoints_convert import read_config
from pallas_kernels.blocks import Launch, Launches
from pallas_kernels.pallas_fold import PallasBackend
from pallas_kernels.quantised import widening
from pallas_kernels.runtime import Program
from specstream_jax import LLM
from specstream_jax.core.options import Options
from specstream_jax.draft_worker import worker_process
from specstream_jax.engine import assembly, runtime
from specstream_jax.engine.kernels import comparing, first_use, tuned, weights
from specstream_jax.engine.kernels.comparing import KernelError, Outcome
from specstream_jax.engine.kernels.problems import Form
from specstream_jax.executor.program_set import GPU
from tests import tiny

QWEN3 = tiny.TINY / "qwen3"
RESIDENT = {"attention_backend": "pallas", "dtype": "float32", "drafter": "none", **tiny.ALONE}
STREAMED = RESIDENT | tiny.OFFLOADED | {"host_kv_bytes": "1MiB", "drafter": "self", "widths": [4]}
ONE_BUCKET = tiny.small_gpu(buckets=(32,))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "costs_folder", lambda: tmp_path / "costs")
    return tmp_path / "costs"


@pytest.fixture
def checked(monkeypatch):
    """Lets every kernel pass unrun, and lists the names of each check's problems."""
    checks = []

    def compare(problems, dtype):
        checks.append([problem.name for problem in problems])
        return [Outcome(0.0)] * len(problems)

    monkeypatch.setattr(first_use, "compare", compare)
    return checks


def plan(model=QWEN3, program_set=ONE_BUCKET, draft=None, **given):
    options = Options(model=str(model), **given)
    return assembly.plan_for_this_machine(options, read_config(model), draft and read_config(draft), program_set)


def break_method(monkeypatch, name, change):
    """`change` gets the true method, and then its arguments."""
    true = getattr(PallasBackend, name)
    monkeypatch.setattr(PallasBackend, name, lambda self, *given: change(true.__get__(self), *given))


def test_a_wrong_kernel_stops_a_start_before_any_weight_is_read_and_is_not_remembered(folder, monkeypatch):
    def without_the_tree_mask(first_fold, rows, queries, sources, work):
        return first_fold(rows, queries, [dataclasses.replace(source, mask=None) for source in sources], work)

    break_method(monkeypatch, "first_fold", without_the_tree_mask)
    monkeypatch.setattr(assembly, "default_program_set", lambda _: ONE_BUCKET)
    monkeypatch.setattr("specstream_jax.engine.memory.default_program_set", lambda _: ONE_BUCKET)
    monkeypatch.setattr("specstream_jax.models.weights._place", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(
        ValueError, match=r"pallas kernel for .* resident KV .* differs from XLA.*attention_backend=xla"
    ):
        LLM(QWEN3, **RESIDENT)
    assert not folder.exists()


def test_every_form_passes_once_and_is_then_remembered(folder):
    shape = plan(**STREAMED).target
    assembly.check_kernels(shape, self_drafts=True)
    (path,) = folder.glob("KernelCheck-v1-*.json")
    errors = json.loads(path.read_text())["errors"]
    assert list(errors) == [f"attention over {form.value} for 32 rows" for form in Form]
    assert all(0 < error < 1e-5 for error in errors.values())
    compiled = Program.compiled
    assembly.check_kernels(shape, self_drafts=True)
    assert Program.compiled == compiled


def test_each_form_of_quantised_matrix_is_checked_and_so_is_a_table_on_the_host(checked):
    for model in ("qwen3_moe_awq", "internlm2_awq"):
        assembly.check_kernels(plan(tiny.TINY / model, host_embedding=True, **RESIDENT).target)
    kinds = {name.split(" in ")[0] for names in checked for name in names}
    assert kinds >= {"4-bit matrices", "4-bit experts", "the embedding table"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "message"),
    [("matmul", "4-bit .* differs.*attention_backend=xla"), ("table", "table .* differs.*host_embedding=False")],
)
def test_a_kernel_that_misreads_weights_is_refused(monkeypatch, broken, message):
    monkeypatch.setattr(first_use, "attention_problems", lambda *_: [])
    uses, read = first_use.matmul_uses, weights.read_host_rows
    monkeypatch.setattr(first_use, "matmul_uses", lambda shape: uses(shape)[-1:])
    if broken == "matmul":
        monkeypatch.setattr(widening, "_thread_words", lambda load, true=widening._thread_words: true(load)[::-1])
    else:
        monkeypatch.setattr(weights, "read_host_rows", lambda table, rows, interpret: read(table, rows + 1, interpret))
    with pytest.raises(KernelError, match=message):
        assembly.check_kernels(plan(tiny.TINY / "internlm2_awq", host_embedding=True, **RESIDENT).target)


@pytest.mark.slow
def test_a_hybrids_recurrence_is_checked_to_float32s_tolerance(folder, monkeypatch):
    def slightly_off(commit, memory, accepted):
        return commit(memory._replace(updates=1.005 * memory.updates), accepted)

    monkeypatch.setattr(first_use, "attention_problems", lambda *_: [])
    shape = plan(tiny.TINY / "qwen3_5", **RESIDENT | {"dtype": "bfloat16"}).target
    assembly.check_kernels(shape)
    (path,) = folder.glob("KernelCheck-v1-*.json")
    assert json.loads(path.read_text())["errors"]["the DeltaNet recurrence"] < 1e-5

    path.unlink()
    # A backend of its own, since the commit is traced once for each.
    shape = dataclasses.replace(shape, backend=dataclasses.replace(shape.backend, name="broken"))
    break_method(monkeypatch, "delta_commit", slightly_off)
    with pytest.raises(KernelError, match=r"DeltaNet recurrence differs.*attention_backend=xla"):
        assembly.check_kernels(shape)


def skip_last_slot(fold, state, queries, sources, work):
    return fold(state, queries, sources, work.at[:, -1].set(0) if sources[0].whole_pages else work)


def swap_heads_cells(fold, state, queries, sources, work):
    if sources[0].cells is not None:
        sources = [dataclasses.replace(sources[0], cells=jnp.roll(sources[0].cells, 1, axis=0)), *sources[1:]]
    return fold(state, queries, sources, work)


def merge_one_split(finish, state, merges, dtype):
    return finish(state, merges.at[:, 2].min(1), dtype)


def one_nan(finish, state, merges, dtype):
    return finish(state, merges, dtype).at[3, 1, 0, 5].set(jnp.nan)


def drop_last_inputs(multiply, tiles, weights, groups):
    return multiply(tiles.at[..., -4:].set(0), weights, groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "change", "message"),
    [
        ("qwen3", "fold", skip_last_slot, "streamed KV .* differs"),
        ("qwen3", "fold", swap_heads_cells, "4-bit copies .* differs"),
        ("qwen3", "finish", merge_one_split, "differs"),
        ("qwen3", "finish", one_nan, "gives NaN"),
        ("qwen3_moe", "grouped_matmul", drop_last_inputs, "the experts' matmul differs"),
    ],
)
def test_each_kernel_is_compared_even_in_bfloat16(folder, monkeypatch, model, method, change, message):
    break_method(monkeypatch, method, change)
    with pytest.raises(KernelError, match=message):
        assembly.check_kernels(plan(tiny.TINY / model, **STREAMED | {"dtype": "bfloat16"}).target, self_drafts=True)
    assert not folder.exists()


@pytest.mark.slow
def test_a_cpus_own_buckets_experts_and_two_devices_pass(folder):
    shape = plan(tiny.TINY / "qwen3_moe", None, **RESIDENT, tensor_parallel=2).target
    assembly.check_kernels(shape)
    (path,) = folder.iterdir()
    assert {"attention over resident KV for 2 rows", "the experts' matmul"} < set(
        json.loads(path.read_text())["errors"]
    )


def test_a_kernel_that_does_not_compile_is_not_taken_for_a_lack_of_memory(folder, monkeypatch):
    def refuse(*_):
        raise ValueError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")

    break_method(monkeypatch, "first_fold", refuse)
    path = tuned.TunedFile(
        tuned.subject_of(plan(**RESIDENT).target), "", tuned.Tuned(Launches(*[Launch(64, 8, 5)] * 3))
    )
    with pytest.raises(KernelError, match=rf"does not compile \(RES.*Shared memory.* delete {path.save(folder)}"):
        tiny.load(QWEN3, ONE_BUCKET, **RESIDENT)
    assert not list(folder.glob("KernelCheck*"))


def test_an_8b_models_kernels_take_five_programs():
    from scripts.gpu_parts import configs

    options = Options(model="none", attention_backend="pallas", device_kv_bytes="4GiB")
    config = configs.with_random_weights(configs.QWEN3_8B).config
    models = assembly.sharded_configs(options, config, None, runtime.start_jax(options))
    shape = assembly.plan_memory(options, *models, 80 << 30, 64 << 30, GPU).target
    found = [(use.form, use.rows, use.slots) for use in comparing.uses(shape, self_drafts=True)]
    streamed = [(Form.STREAMED, 256, shape.staging_slots), (Form.STREAMED, 2048, GPU.transfer_chunks)]
    assert found == [(Form.RESIDENT, 16, 0), (Form.RESIDENT, 512, 0), *streamed, (Form.QUANTISED, 16, 0)]


def test_a_pass_holds_only_for_what_was_checked(folder, checked, monkeypatch):
    shape = plan(**RESIDENT).target

    def checks_again(shape):
        before = len(checked)
        assembly.check_kernels(shape)
        assembly.check_kernels(shape)
        return len(checked) - before

    assert checks_again(shape) == 1
    assert checks_again(dataclasses.replace(shape, pool_pages=shape.pool_pages + 1)) == 0
    for change in ({"dtype": "float16"}, {"chunk_tokens": 16}, {"tensor_parallel": 2}, STREAMED):
        assert checks_again(plan(**RESIDENT | change).target) == 1
    other_launch = PallasBackend(True, tuned=Launches(*[Launch(64, 8, 5)] * 3))
    assert checks_again(dataclasses.replace(shape, backend=other_launch)) == 1
    for module, name in [(first_use, "_driver"), (first_use, "_source_digest"), (first_use, "_library_versions")]:
        monkeypatch.setattr(module, name, lambda *_: "newer")
        assert checks_again(shape) == 1
    monkeypatch.setattr(tuned, "card", lambda _: "another card")
    assert checks_again(shape) == 1
    for damage in ("", "[]", "{}", '{"version": 1, "subject": {}}'):
        for path in folder.iterdir():
            path.write_text(damage)
        assert checks_again(shape) == 1


def test_an_unwritable_folder_means_checking_each_time(folder, checked, caplog):
    folder.touch()
    shape = plan(**RESIDENT).target
    with caplog.at_level(logging.WARNING, "specstream"):
        assembly.check_kernels(shape)
        assembly.check_kernels(shape)
    assert len(checked) == 2
    assert "JAX_COMPILATION_CACHE_DIR" in caplog.text


def test_a_draft_and_experts_are_checked_too(checked):
    given = RESIDENT | {"drafter": "model", "draft_model": tiny.TINY / "llama", "device_kv_bytes": 1_000_000}
    tiny.load(tiny.TINY / "qwen3_moe", ONE_BUCKET, **given).close()
    attention = "attention over resident KV for 32 rows"
    assert checked == [[attention, "the experts' matmul"], [attention]]


def test_a_drafts_own_process_checks_before_its_weights_load(tmp_path, monkeypatch):
    monkeypatch.setattr(first_use, "compare", lambda problems, _: [Outcome(None, "is wrong")] * len(problems))
    monkeypatch.setattr("specstream_jax.models.weights._place", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(KernelError, match="is wrong"):
        worker_process._serve(Options(model=str(QWEN3), **RESIDENT), tmp_path, None, snapshots=0)


def test_the_xla_backend_is_not_checked(folder):
    compiled = Program.compiled
    assembly.check_kernels(plan(**STREAMED | {"attention_backend": "auto"}).target, self_drafts=True)
    assert Program.compiled == compiled
    assert not folder.exists()
