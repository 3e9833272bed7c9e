"""Quantising a plain model as it is read, and storing quantised models."""

import json
import re
import shutil
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import (
    QUANTISATIONS,
    CheckpointError,
    Scheme,
    convert,
    dequantised,
    open_checkpoint,
    quantise,
    quantised_config,
    read_config,
)
from checkpoints_convert.quantised import storage
from checkpoints_convert.quantised.random_matrix import random_matrix
from checkpoints_convert.quantised.rounding import round_matrix
from tests.checkpoints_convert.folders import DATA, TINY, assert_same_weights
from tests.tiny import edit_json

INT4 = Scheme(4, 32, "bfloat16", "minima")
INT8 = Scheme.symmetric(8, 32, "bfloat16")
FP8 = Scheme.float8(32, "bfloat16")
# Relative, on normal weights. Plain rounding to 16 levels between a group's ends gives 0.078.
ERRORS = {"int4": 0.075, "int8": 0.007, "fp8": 0.027}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def relative_error(found, wanted):
    wanted = wanted.astype(float)
    return np.linalg.norm(dequantised(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("method", QUANTISATIONS)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])  # 54, 48 and 16 inputs fill no group
def test_every_matrix_comes_close_to_the_plain_one(name, method):
    plain = open_checkpoint(TINY / name)
    small = quantise(plain, method)
    assert small.config == quantised_config(read_config(TINY / name), method)
    for found, wanted, schemes, bound in (
        (small.read_shared(), plain.read_shared(), small.config.shared_schemes(), ERRORS["int8"]),
        (small.read_layer(1), plain.read_layer(1), small.config.layer_schemes(1), ERRORS[method] * 1.03),
    ):
        assert schemes.keys() == {key for key, array in wanted.items() if array.ndim > 1} - {"router"}
        for key, tensor in found.items():
            assert getattr(tensor, "scheme", None) == schemes.get(key)
            assert relative_error(tensor, wanted[key]) <= (bound if key in schemes else 0)


@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
@pytest.mark.parametrize(("method", "scheme"), [("int4", INT4), ("int8", INT8), ("fp8", FP8)])
def test_the_error_does_not_depend_on_the_weights_size(method, scheme, size):
    weights = normal(600, 512) * size
    assert relative_error(round_matrix("w", weights, scheme), weights) < ERRORS[method]


def test_fp8_codes_are_the_nearest():
    weights = normal(64, 64) ** 5  # down to the subnormal codes
    matrix = round_matrix("w", weights, FP8)
    scaled = weights / matrix.scales.astype(np.float32).repeat(32, -1)
    np.testing.assert_array_equal(matrix.codes, scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


@pytest.mark.parametrize("scheme", [INT4, INT8, FP8])
def test_rows_of_one_value_and_lone_outliers_survive(scheme):
    weights = np.zeros((3, 64), np.float32)
    weights[1] = -0.25
    weights[2, 5] = 3
    np.testing.assert_allclose(round_matrix("w", weights, scheme).dequantise(), weights, rtol=0.005, atol=1e-3)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_a_weight_that_cannot_be_rounded_is_named(value):
    weights = normal(4, 64)
    weights[3, 7] = value
    with pytest.raises(CheckpointError, match="Cannot quantise up of layer 3"):
        round_matrix("up of layer 3", weights, INT4)


def test_no_whole_matrix_is_widened(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    weights = np.resize(normal(1009).astype(ml_dtypes.bfloat16), (4096, 2048))
    tracemalloc.start()
    round_matrix("w", weights, INT4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes


def test_what_is_quantised_is_not_rounded_again(tmp_path):
    awq = open_checkpoint(TINY / "qwen3_awq")
    assert quantise(awq, None) is awq
    with pytest.raises(CheckpointError, match=r"quantised already.*Leave quantization unset"):
        quantise(awq, "int4")
    with pytest.raises(CheckpointError, match=r"'q4'. It must be one of int4, int8, fp8"):
        convert("org/never-fetched", tmp_path / "out", quantization="q4")


def test_convert_stores_what_loading_would_give(tmp_path):
    stored = open_checkpoint(convert(TINY / "llama", tmp_path / "out", quantization="int4", verify=True))
    loaded = quantise(open_checkpoint(TINY / "llama"), "int4")
    assert stored.config == loaded.config == read_config(stored.folder)
    assert_same_weights(stored, loaded)
    assert quantise(stored, "int4") is stored
    with pytest.raises(CheckpointError, match="quantised already"):
        quantise(stored, "int8")


@pytest.mark.parametrize("name", ["qwen3_fp8", "qwen3_awq", "qwen3_gguf/model.gguf"])
def test_convert_keeps_a_quantised_model_as_it_is_and_as_small(tmp_path, name):
    source = open_checkpoint(TINY / name)
    stored = open_checkpoint(convert(TINY / name, tmp_path / "out"))
    assert stored.config == source.config
    assert_same_weights(stored, source)
    items = json.loads((stored.folder / "specstream.json").read_text())["items"]
    size = sum(size for item in items.values() for size in item["files"].values())
    assert size < 1.2 * next((TINY / name.partition("/")[0]).glob("model.*")).stat().st_size


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_stored_codes_take_their_bits_and_no_more(bits):
    scheme = replace(INT4, bits=bits, super_group=256)
    for inputs in (37, 256):
        matrix = random_matrix(scheme, (2, 3, inputs), np.random.default_rng(0), 1009)
        packed = storage.pack(matrix)
        np.testing.assert_array_equal(storage.unpack(scheme, matrix.shape, packed).dequantise(), matrix.dequantise())
    assert sum(packed[name].nbytes for name in packed if name.startswith(("codes", "bit_"))) == 6 * 256 * bits / 8


def test_format_version_2_stays_readable():
    stored, source = open_checkpoint(DATA / "converted_v2"), open_checkpoint(TINY / "llama_gptq_desc_act")
    assert stored.config == source.config
    assert_same_weights(stored, source)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"bits": 3}, "bits is 3"), ({"group": 16}, "For head/head.scales"), ({"scale_dtype": "float32"}, "head.scales")],
)
def test_a_damaged_scheme_is_named(tmp_path, change, message):
    manifest = shutil.copytree(DATA / "converted_v2", tmp_path / "out") / "specstream.json"
    items = json.loads(manifest.read_text())["items"]
    items["head"]["schemes"]["head"] |= change
    edit_json(manifest, items=items)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(manifest.parent).read_shared()
