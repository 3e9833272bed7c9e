"""Hybrid checkpoints as releases differ. test_references.py checks their values."""

import json
import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import (
    CheckpointError,
    DeltaNet,
    QuantisedMatrix,
    add_streams,
    convert,
    dequantised,
    layer_shapes,
    mtp_shapes,
    open_checkpoint,
    quantise,
    random_checkpoint,
    read_config,
    shared_shapes,
)
from tests import tiny
from tests.checkpoints_convert.folders import (
    HYBRIDS,
    TINY,
    assert_same_weights,
    tensors_of,
    write_shards,
    write_tensors,
)
from tests.tiny import edit_json

# Name: (billions of parameters, attention layers, recurrent layers, value heads, tied).
REAL = {
    "Qwen3.5-0.8B": (0.8, 6, 18, 16, True),
    "Qwen3.6-27B-NVFP4": (27, 16, 48, 48, False),
    "Qwen3.5-35B-A3B": (35, 10, 30, 32, False),
    "Qwen3-Next-80B-A3B": (80, 12, 36, 32, False),
    "Qwen3.8-2.4T-A95B-FP8": (2400, 23, 69, 128, False),
}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_text_config(folder, name, **changes):
    return tiny.variant(folder, of=name, text_config=settings_of(TINY / name)["text_config"] | changes)


def layers_and_head(checkpoint):
    layers = [checkpoint.read_layer(index) for index in range(checkpoint.config.layers)]
    return layers + ([checkpoint.read_mtp()] if checkpoint.config.has_mtp else [])


def assert_as_described(checkpoint):
    config = checkpoint.config
    described = [(layer_shapes(config, index), config.layer_schemes(index)) for index in range(config.layers)]
    if config.has_mtp:
        head = config.mtp_config()
        described.append((layer_shapes(head) | mtp_shapes(config), head.layer_schemes(0)))
    for tensors, (shapes, schemes) in zip(layers_and_head(checkpoint), described, strict=True):
        assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
        assert {name: tensor.scheme for name, tensor in tensors.items() if type(tensor) is QuantisedMatrix} == schemes


@pytest.mark.parametrize("name", REAL)
def test_real_configs(test_data, tmp_path, name):
    edit_json(tmp_path / "config.json", **settings_of(test_data / "configs" / name) | {"quantization_config": None})
    config = read_config(tmp_path)
    billions, attention, recurrent, value_heads, tied = REAL[name]
    parts = [shared_shapes(config), *(layer_shapes(config, index) for index in range(config.layers))]
    assert sum(math.prod(shape) for part in parts for shape in part.values()) == pytest.approx(billions * 1e9, rel=0.06)
    assert (config.kv_layers, config.recurrent_layers, config.tied_embeddings) == (attention, recurrent, tied)
    assert config.blocks == tuple(range(start, start + 4) for start in range(0, config.layers, 4))
    assert config.delta_net == DeltaNet(16, value_heads, 128, 128, 4)
    assert (config.rotary_dim, config.rope.theta, config.context_length) == (64, 1e7, 262144)
    assert (config.dtype, config.has_mtp) == ("bfloat16", True)


def test_real_quantised_configs(test_data):
    config = read_config(test_data / "configs" / "Qwen3.8-2.4T-A95B-FP8")
    for schemes in (config.layer_schemes(0), config.layer_schemes(3), config.mtp_schemes()):
        assert schemes.keys() == {"gate", "up", "down"}
    with pytest.raises(CheckpointError, match="quantised by modelopt"):
        read_config(test_data / "configs" / "Qwen3.6-27B-NVFP4")


def test_the_yarn_setting_of_the_model_cards():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    scaling |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    config = read_config(TINY / "qwen3_5", scaling)
    assert (config.context_length, config.rotary_dim, config.rope.theta) == (4096, 8, 1e7)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_the_text_form_is_the_same_model(tmp_path, name, prefix):
    edit_json(tmp_path / "config.json", **settings_of(TINY / name)["text_config"])
    tensors = {key: tensor for key, tensor in tensors_of(name).items() if "visual" not in key}
    write_tensors(tmp_path, {key.replace("model.language_model.", prefix): tensor for key, tensor in tensors.items()})
    text, nested = open_checkpoint(tmp_path), open_checkpoint(TINY / name)
    assert text.config == replace(nested.config, family=f"{name}_text")
    assert text.stop_token_ids == nested.stop_token_ids == {2}
    assert_same_weights(text, nested)


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_names_that_transformers_5_5_saved(tmp_path, repeats):
    def saved(key):
        key = key.replace("language_model.", "language_model." * repeats)
        return key.replace("model.visual.", "model.language_model.visual.")

    tensors = {saved(key): tensor for key, tensor in tensors_of("qwen3_5").items()}
    assert any("language_model.visual" in key for key in tensors)
    write_shards(tiny.variant(tmp_path, of="qwen3_5"), tensors)
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(TINY / "qwen3_5"))


@pytest.mark.parametrize(("lost", "message"), [("mtp.", "lacks its family's MTP head"), ("mtp.fc", "mtp.fc.weight")])
def test_a_model_that_lost_its_head_opens_without(tmp_path, caplog, lost, message):
    folder = tiny.variant(tmp_path / "model", of="qwen3_5")
    write_shards(folder, {key: tensor for key, tensor in tensors_of("qwen3_5").items() if not key.startswith(lost)})
    assert open_checkpoint(folder).config == replace(read_config(TINY / "qwen3_5"), has_mtp=False)
    assert message in caplog.text
    if lost == "mtp.":
        assert not read_config(folder).has_mtp
        assert not read_config(convert(folder, tmp_path / "out")).has_mtp
        assert not open_checkpoint(tmp_path / "out").config.has_mtp


def test_a_head_that_the_config_does_not_mention_is_found(tmp_path):
    folder = with_text_config(tmp_path, "qwen3_5", mtp_num_hidden_layers=None)
    assert read_config(folder).has_mtp
    assert_same_weights(open_checkpoint(folder), open_checkpoint(TINY / "qwen3_5"))


@pytest.mark.parametrize("method", [None, "int4"])
def test_converting_keeps_the_head_and_drops_the_vision_tower(tmp_path, method):
    source = quantise(open_checkpoint(TINY / "qwen3_5_moe"), method)
    converted = open_checkpoint(convert(TINY / "qwen3_5_moe", tmp_path / "out", quantization=method, verify=True))
    assert converted.config == source.config == read_config(converted.folder)
    assert converted.config.has_mtp
    assert_same_weights(converted, source)
    assert "visual" not in (converted.folder / "specstream.json").read_text()


def test_converting_never_rounds_the_decay(tmp_path):
    source = open_checkpoint(TINY / "qwen3_5_moe").read_layer(0)
    converted = open_checkpoint(convert(TINY / "qwen3_5_moe", tmp_path / "out", dtype="float16"))
    layer = converted.read_layer(0)
    assert converted.config.dtype == layer["q"].dtype == "float16"
    for name in ("a_log", "dt_bias", "delta_norm"):
        np.testing.assert_array_equal(layer[name], source[name], strict=True)


@pytest.mark.parametrize("name", HYBRIDS)
def test_quantising_on_load(name):
    plain = open_checkpoint(TINY / name)
    small = quantise(plain, "int8")
    assert_as_described(small)
    assert {"q", "k", "v", "z", "o"} <= small.config.layer_schemes(0).keys()
    for rounded, exact in zip(layers_and_head(small), layers_and_head(plain), strict=True):
        for key, tensor in exact.items():
            values = tensor.astype(np.float32)
            np.testing.assert_allclose(
                dequantised(rounded[key]).astype(np.float32), values, atol=abs(values).max() / 100
            )


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize("method", [None, "fp8"])
def test_random_weights(name, method):
    assert_as_described(quantise(random_checkpoint(TINY / name), method))


@pytest.mark.parametrize(
    ("name", "quantised"),
    [
        ("qwen3_5", r"model\..*(_proj|in_proj_qkv)\.weight"),  # as is usual: z, a, b and the head are plain
        ("qwen3_5_moe", r".*(proj.*|fc|gate)\.weight"),
        ("qwen3_next", r".*proj.*\.weight"),
    ],
)
def test_the_tensors_decide_what_is_quantised(tmp_path, name, quantised):
    """Blocks of 24 rows straddle the parts of every fused matrix."""
    stored, widened = tensors_of(name), tensors_of(name)
    random = np.random.default_rng(0)
    for key in [key for key in stored if re.fullmatch(quantised, key) and "visual" not in key]:
        rows, columns = stored[key].shape
        scales = random.uniform(0.5, 2, (-(-rows // 24), columns // 16)).astype(np.float32)
        stored[key] = stored[key].astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scales
        widened[key] = stored[key].astype(np.float32) * np.kron(scales, np.ones((24, 16), np.float32))[:rows]
    settings = {"quant_method": "fp8", "weight_block_size": [24, 16]}
    write_tensors(tiny.variant(tmp_path / "fp8", of=name, quantization_config=settings), stored)
    write_tensors(tiny.variant(tmp_path / "wide", of=name), widened)
    small = open_checkpoint(tmp_path / "fp8")
    assert_as_described(small)
    assert read_config(tmp_path / "fp8") == small.config  # which a plan uses
    assert ("z" in small.config.layer_schemes(0)) == (name != "qwen3_5")
    assert bool(small.config.mtp_schemes()) == (name == "qwen3_5_moe")
    for found, wanted in zip(layers_and_head(small), layers_and_head(open_checkpoint(tmp_path / "wide")), strict=True):
        for key, tensor in wanted.items():
            np.testing.assert_array_equal(dequantised(found[key]), tensor, err_msg=key)


def test_quantisation_settings_may_lie_in_text_config(tmp_path):
    settings = {"quant_method": "awq", "group_size": 16, "modules_to_not_convert": ["linear_attn", "mtp"]}
    (with_text_config(tmp_path, "qwen3_5", quantization_config=settings) / "model.safetensors").unlink()
    config = read_config(tmp_path)
    assert config.layer_schemes(0).keys() == {"gate", "up", "down"}
    assert config.layer_schemes(3).keys() == {"q", "q_gate", "k", "v", "o", "gate", "up", "down"}
    assert config.mtp_schemes() == {}


def test_layers_may_follow_any_pattern(tmp_path):
    kinds = ["linear_attention", "full_attention", "full_attention", *["linear_attention"] * 4, "full_attention"]
    config = read_config(with_text_config(tmp_path, "qwen3_5", layer_types=kinds))
    assert config.blocks == (range(2), range(2, 3), range(3, 8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention", "linear_attention"] * 4}, "last layer is not attention"),
        ({"layer_types": None, "full_attention_interval": 3}, "last layer is not attention"),
        ({"layer_types": None, "full_attention_interval": 10**12}, "last layer is not attention"),
        ({"layer_types": ["full_attention"]}, "an entry for each of the 8 layers"),
        ({"layer_types": ["sliding_attention"] * 8}, "layers of sliding_attention"),
        ({"output_gate_type": "sigmoid"}, "a gate other than silu"),
        ({"attn_output_gate": False}, "attention has no gate"),
        ({"linear_num_key_heads": 3}, "a divisor of linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 3}, "config.json implies [192, 1, 3]"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "an even number of the 32 dimensions"),
        ({"num_hidden_layers": 4, "layer_types": None}, "has no place for"),
    ],
)
def test_refusals_name_their_cause(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(with_text_config(tmp_path, "qwen3_5", **changes))


def test_streams_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="speculative streams on a qwen3_5 model"):
        add_streams(open_checkpoint(TINY / "qwen3_5"), tmp_path)
