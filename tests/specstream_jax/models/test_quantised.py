"""Each quantised checkpoint against its own library's float32 output, and the option that quantises a plain one."""

import json
from unittest import mock

import numpy as np
import pytest

from checkpoints_convert import QUANTISATIONS, convert, open_checkpoint, quantise
from launch.main import run
from pallas_kernels import choose_backend
from specstream_jax.api import llm_engine
from specstream_jax.core.options import Options
from specstream_jax.engine import memory
from specstream_jax.engine.opening import Models, model_checksum, open_models, read_configs
from tests import tiny
from tests.specstream_jax.models.random_models import widened
from tests.specstream_jax.models.test_families import PARAMS, check

QWEN3 = tiny.TINY / "qwen3"
AWQ = tiny.TINY / "qwen3_awq"
GGUF = tiny.TINY / "qwen3_gguf"
ONE_BUCKET = tiny.few_buckets().ending_at(32)
SAME_KERNELS = {"internlm2_awq", "qwen2_gptq_v2", "qwen3_moe_awq"}  # only their files differ from others'


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3_gguf")) for name in tiny.QUANTISED]
)
def test_as_saved_and_converted(name, tmp_path):
    check(name, program_set=ONE_BUCKET)
    check(name, convert(tiny.TINY / name, tmp_path / "converted"), ONE_BUCKET)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(tiny.QUANTISED) - SAME_KERNELS))
def test_through_the_pallas_kernels_on_two_devices_with_itself_as_its_draft(name):
    """Attention stays with XLA, since its kernel takes long to interpret. Target and draft share their programs."""
    expected = tiny.expected(name)
    drafting = {"draft_model": tiny.TINY / name, "proposal_shape": "chain", "widths": 4}
    resident = {"max_context": 192, "max_num_seqs": 1, "host_kv_bytes": 0}
    devices = {"tensor_parallel": 2, "attention_backend": "pallas", "host_embedding": True}
    with (
        mock.patch.object(memory, "choose_backend", lambda *_: choose_backend("xla", "cpu")),
        tiny.load(tiny.TINY / name, ONE_BUCKET, **devices, **drafting, **resident) as llm,
    ):
        [result] = llm.generate(expected["prompt_ids"], PARAMS)
        assert llm.stats().accept_length > 3.5
    assert result.token_ids == expected["greedy_ids"]
    np.testing.assert_allclose(result.logprobs, expected["greedy_logprobs"], atol=1e-3)


@pytest.mark.slow
def test_auto_is_bfloat16_where_the_config_says_float16_and_stays_near_float32():
    expected = tiny.expected("qwen3_awq")
    with tiny.load(AWQ, ONE_BUCKET, dtype="auto", **tiny.ALONE) as llm:
        [result] = llm.generate(expected["prompt_ids"], PARAMS)
        executor = tiny.engine_of(llm).executor
        norm = executor.weights.layers[0]["mlp_norm"]
        np.testing.assert_array_equal(norm, open_checkpoint(AWQ).read_layer(0)["mlp_norm"])
    assert executor.shape.layout.dtype == "bfloat16"
    assert result.token_ids[:4] == expected["greedy_ids"][:4]
    np.testing.assert_allclose(result.logprobs[:4], expected["greedy_logprobs"][:4], atol=0.1)


@pytest.mark.slow
def test_the_option_runs_what_the_quantiser_makes(monkeypatch):
    prompt = tiny.random_prompt(20)
    with tiny.load(QWEN3, ONE_BUCKET, quantization="int4", **tiny.ALONE) as llm:
        [found] = llm.generate(prompt, PARAMS)
    twin = widened(quantise(open_checkpoint(QWEN3), "int4"))
    monkeypatch.setattr(llm_engine, "open_models", lambda _: Models(twin, None, None, None))
    with tiny.load(QWEN3, ONE_BUCKET, **tiny.ALONE) as llm:
        [expected] = llm.generate(prompt, PARAMS)
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("method", QUANTISATIONS)
def test_the_option_changes_the_target_alone_and_a_plan_sees_the_same(method):
    options = Options(model=str(QWEN3), draft_model=str(QWEN3), quantization=method)
    target, draft, *_ = open_models(options)
    assert target.config.schemes and not draft.config.schemes
    assert read_configs(options) == (target.config, draft.config)


def test_each_quantisation_has_its_own_checksum_and_a_plain_model_keeps_that_of_0_1_0():
    checksums = [model_checksum(Options(model=str(QWEN3), quantization=each)) for each in (None, *QUANTISATIONS)]
    checksums += (model_checksum(Options(model=str(tiny.TINY / name))) for name in tiny.QUANTISED)
    assert checksums[0] == "0bcb062c50bc5298" and len(set(checksums)) == len(checksums)


def test_a_quantised_checkpoint_takes_no_option():
    with pytest.raises(ValueError, match=r"int4, int8, fp8, not 'awq'\. .* needs no option"):
        Options(model=str(AWQ), quantization="awq")
    with pytest.raises(ValueError, match="quantised already"):
        tiny.load(AWQ, quantization="int8")


def training_command(folder):
    pairs = [{"prompt_ids": tiny.random_prompt(6, seed), "completion_ids": [5, 6, 7, 8, 9]} for seed in range(3)]
    (folder / "pairs").write_text("\n".join(map(json.dumps, pairs)))
    return ["train_streams", str(GGUF), f"--input={folder / 'pairs'}", f"--output={folder / 'streams'}", "--steps=2"]


def test_fine_tuning_a_quantised_model_is_refused(tmp_path, capsys):
    assert run([*training_command(tmp_path), "--mode=finetune"]) == 2
    assert "are quantised. Use mode=lossless" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["pairs"]


@pytest.mark.slow
def test_streams_are_trained_on_a_quantised_model_and_leave_its_tokens_alone(tmp_path):
    with mock.patch("specstream_jax.training.batches._FEWEST_ROWS", 32):
        assert run([*training_command(tmp_path), "--batch_tokens=1"]) == 0
    streams = {"speculative_streams": tmp_path / "streams", "drafter": "streams", "widths": 4}
    assert check("qwen3_gguf", program_set=ONE_BUCKET, tensor_parallel=2, **streams).draft_tokens
