"""Quantised checkpoints as releases differ, and as they go wrong. test_references.py checks their values."""

import json
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import CheckpointError, Scheme, open_checkpoint, random_checkpoint, read_config
from checkpoints_convert.quantised import words
from checkpoints_convert.shapes import MATRICES
from checkpoints_convert.shards import list_tensors
from tests import tiny
from tests.checkpoints_convert.folders import (
    QUANTISED,
    TINY,
    all_weights,
    assert_same_weights,
    write_shards,
    write_tensors,
)
from tests.tiny import edit_json

UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
DESC_ACT = "llama_gptq_desc_act"
ACTORDER = "qwen3_moe_w4a16_actorder"
MIXED = "llama_compressed_mixed"


def stored(name):
    return {key: np.array(tensor.load()) for key, tensor in list_tensors(TINY / name).items()}


def variant(folder, name, tensors=None, **settings):
    """A tensor's change is an array, a function of the old one, or None to drop it."""
    tiny.variant(folder, of=name)
    if settings:
        section = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=section | settings)
    if tensors:
        old = stored(name)
        new = old | {key: change(old[key]) if callable(change) else change for key, change in tensors.items()}
        write_tensors(folder, {key: array for key, array in new.items() if array is not None})
    return folder


def first_is(value):
    def change(array):
        array.flat[0] = value
        return array

    return change


def weights(**settings):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize("name", QUANTISED)
def test_the_config_alone_tells_the_schemes(name):
    def schemes(config):
        groups = (config.shared_schemes(), config.layer_schemes(0), config.layer_schemes(1))
        return [{key: replace(scheme, scale_dtype="") for key, scheme in group.items()} for group in groups]

    real, random = open_checkpoint(TINY / name), random_checkpoint(TINY / name)
    assert random.config == read_config(TINY / name)
    assert schemes(random.config) == schemes(real.config)
    for checkpoint in (real, random):
        found = {key: tensor.scheme for key, tensor in checkpoint.read_layer(1).items() if key in MATRICES}
        assert found == checkpoint.config.layer_schemes(1)


@pytest.mark.parametrize(
    ("release", "scheme"),
    [
        ("Genz-70b-GPTQ-4bit-32g", replace(Scheme.symmetric(4, 32, "float16"), reordered=True)),
        ("Qwen2-VL-2B-AWQ", Scheme(4, 128, "float16", "zeros")),
        ("Llama-4-Scout-FP8-dynamic", Scheme.float8(128, "bfloat16")),
        ("Qwen3.8-2.4T-A95B-FP8", Scheme.float8(128, "float32")),  # It skips mlp.gate, and not mlp.gate_proj.
        ("Kimi-K2.5-W4A16", None),  # It skips all but experts.
    ],
)
def test_the_settings_of_real_releases(test_data, tmp_path, release, scheme):
    config = json.loads((test_data / "configs" / release / "config.json").read_text())
    section = config.get("quantization_config") or config["text_config"]["quantization_config"]
    folder = tiny.variant(tmp_path, of="qwen3_fp8", quantization_config=section)
    assert read_config(folder).layer_schemes(0).get("gate") == scheme


@pytest.mark.parametrize(
    ("name", "tensors", "settings"),
    [
        ("qwen3_awq", {}, {"modules_to_not_convert": ["up_proj"]}),
        ("qwen3_awq", {}, {"version": None, "format": "gemm", "backend": "auto"}),
        ("qwen3_gptq", {f"{UP}.g_idx": None}, {}),
        ("qwen3_gptq", {f"{UP}.qzeros": lambda zeros: zeros + 0x11111111}, {}),
        ("qwen3_gptq", {}, {"desc_act": True}),
        ("qwen3_fp8", {}, {"weight_block_size": [128.0, 128.0]}),
        ("qwen3_fp8", {f"{UP}.weight_scale_inv": None, f"{UP}.weight_scale": "weight_scale_inv"}, {}),
        ("qwen3_moe_fp8", {f"{EXPERT}.weight_scale": lambda scale: scale.reshape(())}, {}),
        ("qwen3_fp8", {"model.layers.0.self_attn.k_scale": np.ones(1, np.float32)}, {"kv_cache_scheme": {"x": 8}}),
        ("qwen3_w4a16", {f"{UP}.weight_zero_point": np.zeros((256, 8), np.int8)}, {"ignore": ["re:.*mlp"]}),
        ("qwen3_w4a16", {f"{UP}.weight_g_idx": np.full(128, -1, np.int32)}, {}),
        ("qwen3_w4a16", {}, {"sparsity_config": {"format": "dense"}, "transform_config": {}}),
    ],
)
def test_what_releases_differ_in_changes_no_weight(tmp_path, name, tensors, settings):
    tensors = {key: stored(name)[f"{UP}.{new}"] if isinstance(new, str) else new for key, new in tensors.items()}
    assert_same_weights(open_checkpoint(variant(tmp_path, name, tensors, **settings)), open_checkpoint(TINY / name))


def test_a_modules_tensors_may_lie_in_different_shards_or_in_autogptqs_file(tmp_path):
    write_shards(tiny.variant(tmp_path / "shards", of=DESC_ACT), stored(DESC_ACT))
    named = tiny.variant(tmp_path / "named", of=DESC_ACT)
    (named / "model.safetensors").rename(named / "gptq_model-4bit-32g.safetensors")
    for folder in ("shards", "named"):
        assert_same_weights(open_checkpoint(tmp_path / folder), open_checkpoint(TINY / DESC_ACT))


def test_g_idx_counts_whatever_the_settings_say_and_a_quantised_head_unties(tmp_path):
    folder = tiny.variant(tmp_path, of=DESC_ACT, tie_word_embeddings=True)
    edit_json(folder / "quantize_config.json", desc_act=False, lm_head=False)
    assert_same_weights(open_checkpoint(folder), open_checkpoint(TINY / DESC_ACT))


def test_a_module_that_no_list_skips_may_be_plain(tmp_path):
    plain = np.ones((256, 256), np.float16)
    changes = dict.fromkeys([f"{UP}.qweight", f"{UP}.qzeros", f"{UP}.scales"]) | {f"{UP}.weight": plain}
    checkpoint = open_checkpoint(variant(tmp_path, "qwen3_awq", changes))
    assert checkpoint.config.layer_schemes(0).keys() - checkpoint.config.layer_schemes(1).keys() == {"up"}
    np.testing.assert_array_equal(checkpoint.read_layer(1)["up"], plain)


def test_a_zero_point_of_0_survives_gptq_version_1(tmp_path):
    def with_zero(packed):
        packed[0, 0] = 0x76543210 - 0x11111111
        return packed

    zeros = open_checkpoint(variant(tmp_path, DESC_ACT, {f"{UP}.qzeros": with_zero})).read_layer(1)["up"].zeros
    assert zeros[:8, 0].tolist() == list(range(8))


def test_one_expert_may_keep_its_inputs_in_order(tmp_path):
    folder = variant(tmp_path, ACTORDER, {f"{EXPERT}.weight_g_idx": np.sort})
    order = open_checkpoint(folder).read_layer(1)["up"].order
    assert [row.tolist() == list(range(64)) for row in order] == [False, False, True, False]


def test_a_quantised_router_is_widened(tmp_path):
    router = "model.layers.0.mlp.gate.weight"
    codes = np.ones((4, 64), ml_dtypes.float8_e4m3fn)
    folder = variant(tmp_path, "qwen3_moe_fp8", {router: codes, f"{router}_scale": np.float32([0.5])})
    np.testing.assert_array_equal(open_checkpoint(folder).read_layer(0)["router"], np.full((4, 64), 0.5))


def test_fp8_experts_may_be_stacked(tmp_path):
    prefix = "model.layers.1.mlp.experts."
    old = stored("qwen3_moe_fp8")
    changes = dict.fromkeys(key for key in old if key.startswith(prefix))
    for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        for new, part in ((name, "weight"), (f"{name}_scale_inv", "weight_scale")):
            each = [np.vstack([old[f"{prefix}{index}.{of}_proj.{part}"] for of in parts]) for index in range(4)]
            changes[prefix + new] = np.stack(each)
    folder = variant(tmp_path, "qwen3_moe_fp8", changes, weight_block_size=[64, 64])
    assert_same_weights(open_checkpoint(folder), open_checkpoint(TINY / "qwen3_moe_fp8"))


def test_matrices_of_many_blocks_unpack_like_small_ones():
    packed = np.random.default_rng(0).integers(2**32, size=(700, 500), dtype=np.uint32)
    nibbles = (packed[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15).astype(np.uint8)
    np.testing.assert_array_equal(words.unpack_awq(packed), nibbles[..., [0, 4, 1, 5, 2, 6, 3, 7]].reshape(700, -1).T)
    np.testing.assert_array_equal(words.unpack_rows(packed.T, 4, 5597), nibbles.swapaxes(0, 1).reshape(500, -1)[:, :-3])


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("qwen3_fp8", {f"{UP}.weight_scale_inv": None}, f"lacks the tensor {UP}.weight_scale"),
        ("qwen3_fp8", {f"{UP}.weight": lambda w: w.astype(np.float16)}, f"holds the tensor {UP}.weight_scale_inv"),
        ("qwen3_fp8", {f"{UP}.weight_scale": np.ones(1, np.float32)}, f"holds the tensor {UP}.weight_scale,"),
        (
            "qwen3_fp8",
            {f"{UP}.weight_scale_inv": np.ones((4, 4), np.float32)},
            "[4, 4], but config.json implies [2, 1]",
        ),
        ("qwen3_fp8", {f"{UP}.weight_scale_inv": np.ones((2, 2), np.uint8)}, f"U8 weights ({UP}.weight_scale_inv"),
        ("qwen3_fp8", {f"{UP}.weight_scale_inv": first_is(np.inf)}, "holds a scale that is not finite"),
        ("qwen3_fp8", {f"{UP}.weight": first_is(np.nan)}, f"{UP}.weight holds a weight that is not a number"),
        ("qwen3_awq", {f"{UP}.qzeros": None}, f"lacks the tensor {UP}.qzeros"),
        ("qwen3_awq", {f"{UP}.scales": first_is(np.nan)}, f"{UP}.scales in "),
        ("qwen3_awq", {f"{UP}.bias": np.ones(256, np.float16)}, f"holds the tensor {UP}.bias"),
        ("qwen3_awq", {f"{UP}.pre_quant_scale": np.ones(256, np.float16)}, f"holds the tensor {UP}.pre_quant_scale"),
        ("qwen3_gptq", {f"{UP}.scales": first_is(-np.inf)}, "holds a scale that is not finite"),
        ("qwen3_gptq", {f"{UP}.qzeros": first_is(0x77777767)}, "holds zero points other than 8"),
        (DESC_ACT, {f"{UP}.g_idx": None}, f"lacks the tensor {UP}.g_idx"),
        (DESC_ACT, {f"{UP}.g_idx": first_is(2)}, f"{UP}.g_idx does not put 32 inputs in each of the groups 0 to 1"),
        (DESC_ACT, {f"{UP}.g_idx": np.zeros_like}, f"{UP}.g_idx does not put 32 inputs"),
        (ACTORDER, {f"{EXPERT}.weight_g_idx": None}, f"lacks the tensor {EXPERT}.weight_g_idx"),
        (ACTORDER, {f"{EXPERT}.weight_zero_point": None}, f"lacks the tensor {EXPERT}.weight_zero_point"),
        (ACTORDER, {f"{EXPERT}.weight_scale": lambda s: s.astype(np.float32)}, f"and {EXPERT} in "),
        ("qwen3_w4a16", {f"{UP}.weight_scale": first_is(np.nan)}, f"{UP}.weight_scale in "),
        ("qwen3_w4a16", {f"{UP}.weight_zero_point": np.ones(1, np.int8)}, f"holds the tensor {UP}.weight_zero_point"),
        (MIXED, {"model.embed_tokens.weight": lambda w: w.astype(np.int8)}, "none of its config_groups targets it"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, tensors, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        all_weights(open_checkpoint(variant(tmp_path, name, tensors)))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "mxfp4"}, "quantised by mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quantised by modelopt in NVFP4"),
        ({"load_in_4bit": True}, "quantised by bitsandbytes"),
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ's gemv layout"),
        ({"quant_method": "awq", "zero_point": False}, "AWQ without zero points"),
        ({"quant_method": "awq", "group_size": 0}, "group_size is 0"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit weights"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up": {"bits": 2}}}, "2-bit weights"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:*up": {}}}, "regular expressions, which *up is not"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotated weights"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        ({"format": "nvfp4-pack-quantized"} | weights(num_bits=4, type="float"), "nvfp4-pack-quantized format"),
        ({"format": "mixed-precision"} | weights(num_bits=4, type="float"), "4-bit floats, such as NVFP4 and MXFP4"),
        ({"format": "dense"} | weights(), "the dense format"),
        ({"format": "pack-quantized"} | weights(strategy="tensor_group"), "scales by tensor_group"),
        ({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "rotated weights"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored sparse"),
    ],
)
def test_an_unknown_scheme_is_named_before_any_weight_is_read(tmp_path, section, message):
    if section.keys() & {"format", "transform_config", "sparsity_config"}:
        section = section | {"quant_method": "compressed-tensors"}
    with pytest.raises(CheckpointError, match=re.escape(message)):
        read_config(tiny.variant(tmp_path, quantization_config=section))


@pytest.mark.parametrize(
    ("name", "section", "message"),
    [
        ("qwen3", {"quant_method": "awq"}, "none of its weights is quantised"),
        ("qwen3_awq", None, "quantised in a way that config.json does not describe"),
        ("qwen3_w4a16", {"quant_method": "awq"}, "quantised in a way that config.json does not describe"),
        ("qwen3_fp8", None, "float8_e4m3fn weights"),
        ("qwen3_awq", {"quant_method": "gptq", "bits": 4}, "qweight in"),
        ("qwen3_gptq", {"quant_method": "gptq", "bits": 8, "group_size": 64}, "qweight in"),
    ],
)
def test_settings_that_belong_to_other_weights_are_refused(tmp_path, name, section, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tiny.variant(tmp_path, of=name, quantization_config=section))
