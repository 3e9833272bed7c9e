"""Adapters here have the tensor names and settings that PEFT 0.22 writes."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from checkpoints_convert import CheckpointError, Streams, add_streams, convert, open_checkpoint
from checkpoints_convert.shapes import stream_shapes
from checkpoints_convert.streams import fingerprints, write_streams
from tests import tiny
from tests.checkpoints_convert.folders import DATA, TINY, all_weights
from tests.tiny import edit_json

RANK = 4
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
HEAD_ONLY = {"lm_head.weight": np.ones((272, 54), np.float32)}


def factors(module, inputs, outputs, names=("lora_A.weight", "lora_B.weight")):
    random = np.random.default_rng(outputs)
    a, b = (random.normal(0, 0.2, shape).astype(np.float32) for shape in [(RANK, inputs), (outputs, RANK)])
    return {f"{module}.{names[0]}": a, f"{module}.{names[1]}": b}


def product(pair):
    a, b = pair.values()
    return b.astype(float) @ a


def write_adapter(folder, tensors, **settings):
    folder.mkdir()
    edit_json(folder / "adapter_config.json", **{"peft_type": "LORA", "r": RANK, "lora_alpha": 6} | settings)
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def assert_changes(tmp_path, name, adapter, changes):
    """Converting adds `changes` to those weights, rounded to bfloat16, and leaves the others as they were."""
    base = all_weights(open_checkpoint(TINY / name))
    base.setdefault("head", base["embedding"])
    merged = all_weights(open_checkpoint(convert(TINY / name, tmp_path / "out", adapter=adapter, verify=True)))
    assert changes.keys() <= merged.keys()
    for key, array in merged.items():
        assert array.dtype == base[key].dtype
        wanted = base[key].astype(float) + changes.get(key, 0)
        rounding = {"rtol": 2**-8, "atol": 1e-6} if key in changes else {"rtol": 0}
        np.testing.assert_allclose(array.astype(float), wanted, **rounding, err_msg=key)


@pytest.mark.parametrize(
    ("settings", "q_scale", "up_scale"),
    [({}, 1.5, 1.5), ({"use_rslora": True}, 3, 3), ({"alpha_pattern": {"proj": 1, r"1\.mlp\..*": 2}}, 1.5, 0.5)],
)
def test_merging(tmp_path, settings, q_scale, up_scale):
    q, up = factors(Q, 54, 144), factors(UP, 54, 64)
    adapter = write_adapter(tmp_path / "lora", q | up, **settings)
    assert_changes(tmp_path, "llama", adapter, {"0/q": q_scale * product(q), "1/up": up_scale * product(up)})


def test_adapting_a_tied_embedding_leaves_the_head(tmp_path):
    pair = factors("model.embed_tokens", 272, 54, ("lora_embedding_A", "lora_embedding_B"))
    shared = open_checkpoint(TINY / "llama").read_shared()
    saved = {"model.embed_tokens.base_layer.weight": shared["embedding"], "model.norm.weight": np.ones(54, np.float32)}
    changes = {"embedding": 1.5 * product(pair).T, "head": 0, "final_norm": 1 - shared["final_norm"].astype(float)}
    assert_changes(tmp_path, "llama", write_adapter(tmp_path / "lora", pair | saved), changes)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_hybrid_takes_an_adapter_trained_with_or_without_its_vision_tower(tmp_path, prefix):
    z = factors(f"{prefix}layers.0.linear_attn.in_proj_z", 48, 64)
    q = factors(f"{prefix}layers.3.self_attn.q_proj", 48, 256)
    vision = factors("model.visual.blocks.0.attn.qkv", 16, 48)
    heads = 1.5 * product(q).reshape(4, 2, 32, 48)
    changes = {"0/z": 1.5 * product(z), "3/q": heads[:, 0].reshape(-1, 48), "3/q_gate": heads[:, 1].reshape(-1, 48)}
    assert_changes(tmp_path, "qwen3_5_moe", write_adapter(tmp_path / "lora", z | q | vision), changes)


def test_a_fused_projection_is_merged_before_it_is_split(tmp_path):
    pair = factors("model.layers.0.attention.wqkv", 192, 256)
    groups = 1.5 * product(pair).reshape(2, 8, 16, 192)
    changes = {"0/q": groups[:, :6], "0/k": groups[:, 6], "0/v": groups[:, 7]}
    adapter = write_adapter(tmp_path / "lora", pair)
    assert_changes(tmp_path, "internlm2", adapter, {key: rows.reshape(-1, 192) for key, rows in changes.items()})


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 2**-22), ("float16", 2**-11)])
def test_a_merge_is_rounded_once_to_the_outputs_dtype(tmp_path, dtype, rounding):
    base = all_weights(open_checkpoint(TINY / "qwen3_moe"))
    _, inner, hidden = base["0/up"].shape
    pair = factors("model.layers.0.mlp.experts.3.up_proj", hidden, inner)
    norm = np.linspace(1, 1.01, hidden, dtype=np.float32)
    adapter = write_adapter(tmp_path / "lora", pair | {"model.norm.weight": norm})
    merged = all_weights(open_checkpoint(convert(TINY / "qwen3_moe", tmp_path / "out", adapter=adapter, dtype=dtype)))
    wanted = base["0/up"].astype(float)
    wanted[3] += 1.5 * product(pair)
    np.testing.assert_allclose(merged["0/up"], wanted, rtol=rounding, atol=1e-7)
    np.testing.assert_array_equal(merged["final_norm"], norm.astype(dtype), strict=True)


def test_a_merge_at_load_is_not_rounded_to_the_bases_dtype(tmp_path):
    base = open_checkpoint(TINY / "qwen3")
    streams = Streams(1, 1, RANK, RANK, main_rank=RANK)
    tensors = {name: np.full(shape, 2**-8, np.float32) for name, shape in stream_shapes(base.config, streams).items()}
    write_streams(tmp_path / "streams", streams, tensors, fingerprints(base), "qwen3")
    merged = add_streams(base, tmp_path / "streams").read_layer(1)["o"]
    np.testing.assert_array_equal(merged, base.read_layer(1)["o"].astype(np.float32) + RANK * 2**-16, strict=True)


def test_a_merge_that_overflows_is_refused(tmp_path):
    adapter = write_adapter(tmp_path / "lora", factors(Q, 54, 144), lora_alpha=1e8)
    with pytest.raises(CheckpointError, match=r"q_proj\.weight holds values too large for float16"):
        convert(TINY / "llama", tmp_path / "out", adapter=adapter, dtype="float16")


@pytest.mark.parametrize(
    ("trained_on", "recorded", "said"),
    [
        ("org/Llama", "org/Llama", False),
        ("/home/someone/llama/", "llama", False),
        ("/cache/models--org--llama-chat/snapshots/c0ffee", "org/llama-chat", True),
        (None, None, False),
    ],
)
def test_another_base_is_said_and_the_manifest_records_both(tmp_path, caplog, trained_on, recorded, said):
    adapter = write_adapter(tmp_path / "lora", factors(Q, 54, 144), base_model_name_or_path=trained_on)
    output = convert(TINY / "llama", tmp_path / "out", adapter=adapter)
    assert (f"trained on {recorded}, and is merged into llama" in caplog.text) == said
    if said:
        output = convert(output, tmp_path / "again", dtype="float32")
    source = json.loads((output / "specstream.json").read_text())["source"]
    assert source == {"model": {"name": "llama"}, "adapter": {"name": "lora", "trained_on": recorded}}


def test_an_adapters_template_and_generation_settings_are_kept(tmp_path):
    adapter = write_adapter(tmp_path / "lora", factors(Q, 54, 144))
    (adapter / "chat_template.jinja").write_text("tuned")
    edit_json(adapter / "generation_config.json", eos_token_id=9)
    output = convert(TINY / "llama", tmp_path / "out", adapter=adapter)
    assert 9 in open_checkpoint(output).stop_token_ids
    assert (output / "chat_template.jinja").read_text() == "tuned"


def test_an_adapter_beside_whole_weights_is_named(tmp_path, caplog):
    open_checkpoint(tiny.variant(write_adapter(tmp_path / "both", factors(Q, 54, 144)), of="llama"))
    assert "holds an adapter beside its weights" in caplog.text


def test_the_adapters_tokenizer_replaces_the_models(tmp_path):
    base, adapter = tiny.variant(tmp_path / "base", of="llama"), write_adapter(tmp_path / "lora", factors(Q, 54, 144))
    for path in (base / "tokenizer.json", base / "chat_template.jinja", adapter / "tokenizer.json"):
        path.write_text(path.parent.name)
    output = convert(base, tmp_path / "out", adapter=adapter)
    assert (output / "tokenizer.json").read_text() == "lora"
    assert not (output / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (factors(Q, 54, 144), {"use_dora": True}, "DoRA"),
        (factors(Q, 54, 144), {"peft_type": "IA3"}, "other than LoRA"),
        (factors(Q, 54, 144), {"init_lora_weights": "pissa"}, "may change the base weights"),
        (factors(Q, 64, 144), {"base_model_name_or_path": "org/base"}, "[144, 54] in the model. Use it with org/base"),
        (factors("model.layers.7.mlp.up_proj", 54, 64), {}, "does not exist in the model"),
        ({f"{Q}.lora_A.weight": np.ones((RANK, 54), np.float32)}, {}, "lacks a matching lora_A and lora_B"),
        (HEAD_ONLY, {"ensure_weight_tying": True}, "one update for both tables"),
        ({}, {}, "holds no tensors"),
    ],
)
def test_an_adapter_that_cannot_be_merged(tmp_path, tensors, settings, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        convert(TINY / "llama", tmp_path / "out", adapter=write_adapter(tmp_path / "lora", tensors, **settings))


def test_the_wrong_kind_of_folder(tmp_path):
    adapter = write_adapter(tmp_path / "lora", factors(Q, 48, 64))
    with pytest.raises(CheckpointError, match=r"holds an adapter, not a model.*--adapter"):
        open_checkpoint(adapter)
    with pytest.raises(CheckpointError, match="is not a PEFT adapter"):
        convert(TINY / "llama", tmp_path / "out", adapter=TINY / "llama")
    with pytest.raises(CheckpointError, match="already converted"):
        convert(DATA / "converted_v1", tmp_path / "out", adapter=adapter)


def test_an_adapter_is_merged_before_quantising_and_never_after(tmp_path):
    q = factors(Q, 54, 144)
    adapter = write_adapter(tmp_path / "lora", q)
    merged = open_checkpoint(convert(TINY / "llama", tmp_path / "out", adapter=adapter, quantization="int8"))
    wanted = open_checkpoint(TINY / "llama").read_layer(0)["q"].astype(float) + 1.5 * product(q)
    np.testing.assert_allclose(merged.read_layer(0)["q"].dequantise(), wanted, atol=0.01)
    with pytest.raises(CheckpointError, match=r"is quantised.*plain release, with --quantization"):
        convert(TINY / "llama_gptq_desc_act", tmp_path / "other", adapter=adapter)


def test_streams_know_a_quantised_base_and_do_not_change_its_weights(tmp_path):
    base = open_checkpoint(TINY / "llama_gptq_desc_act")
    for name, streams in (("apart", Streams(2, 1, 2, 2)), ("main", Streams(2, 1, 2, 2, main_rank=2))):
        tensors = {key: np.zeros(shape, np.float32) for key, shape in stream_shapes(base.config, streams).items()}
        write_streams(tmp_path / name, streams, tensors, fingerprints(base), "tiny")
    converted = open_checkpoint(DATA / "converted_v2")
    assert all_weights(add_streams(converted, tmp_path / "apart")).keys() == all_weights(base).keys()
    with pytest.raises(CheckpointError, match="other weights"):
        add_streams(open_checkpoint(TINY / "llama_compressed_mixed"), tmp_path / "apart")
    with pytest.raises(CheckpointError, match="holds quantised"):
        add_streams(base, tmp_path / "main")
