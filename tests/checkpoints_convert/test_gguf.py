"""GGUF files against the gguf package's own unpacking, and against the checkpoints that they were made from."""

import re
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from checkpoints_convert import CheckpointError, QuantisedMatrix, Rope, open_checkpoint, random_checkpoint
from checkpoints_convert.gguf.blocks import BLOCK_TYPES
from tests import tiny
from tests.checkpoints_convert.folders import NAMES, TINY, all_weights
from tests.checkpoints_convert.gguf_files import TINY_FILE, edited, from_tiny, llama3_divisors, read, write


def assert_same_values(checkpoint, expected):
    found, wanted = all_weights(checkpoint), all_weights(expected)
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        assert np.array_equal(tensor, wanted[name]), name


def refused(model, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        all_weights(open_checkpoint(model))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_any_bytes_unpack_as_in_the_gguf_package(kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    data = np.random.default_rng(0).integers(256, size=(3, 200, 512 // block * block_bytes), dtype=np.uint8)
    matrix = BLOCK_TYPES[kind].unpack(data, 512)
    assert matrix.codes.max() == 2**matrix.scheme.bits - 1
    np.testing.assert_array_equal(matrix.dequantise(), gguf.dequantize(data, Type[kind]))


def test_a_file_of_llama_quantize_keeps_each_matrix_as_it_is_stored():
    checkpoint = open_checkpoint(TINY_FILE)
    _, tensors = read()
    matrices = {
        "token_embd.weight": checkpoint.read_shared()["embedding"],
        "blk.0.attn_k.weight": checkpoint.read_layer(0)["k"],
        "blk.1.ffn_down.weight": checkpoint.read_layer(1)["down"],
    }
    for name, matrix in matrices.items():
        assert np.array_equal(matrix.dequantise(), gguf.dequantize(*tensors[name])), name
    for index in range(2):
        schemes = {name: t.scheme for name, t in checkpoint.read_layer(index).items() if type(t) is QuantisedMatrix}
        assert schemes == checkpoint.config.layer_schemes(index)
    assert [checkpoint.config.layer_schemes(0)[name].bits for name in "qkv"] == [4, 8, 6]
    assert (checkpoint.config.dtype, checkpoint.stop_token_ids) == ("bfloat16", {262, 264})
    assert random_checkpoint(TINY_FILE).config == checkpoint.config


@pytest.mark.parametrize("name", [name for name in NAMES if name != "dynamic_ntk"])
def test_each_family_is_the_model_that_it_was_made_from(tmp_path, name):
    checkpoint = open_checkpoint(write(tmp_path / "model.gguf", *from_tiny(name)))
    original = open_checkpoint(TINY / name, rope_scaling={} if name == "internlm2" else None)  # GGUF has no dynamic NTK
    assert checkpoint.config == original.config
    assert_same_values(checkpoint, original)


def test_quantised_queries_and_keys_are_put_back_in_order(tmp_path):
    metadata, tensors = from_tiny("internlm2", Type.Q8_0)
    layer = open_checkpoint(write(tmp_path / "model.gguf", metadata, tensors)).read_layer(1)
    for name, original in open_checkpoint(TINY / "internlm2").read_layer(1).items():
        if original.ndim > 1:
            rounded = gguf.dequantize(gguf.quantize(original.astype(np.float32), Type.Q8_0), Type.Q8_0)
            assert np.array_equal(layer[name].dequantise(), rounded), name


def test_experts_stay_quantised_and_a_router_does_not(tmp_path):
    metadata, tensors = from_tiny("qwen3_moe", Type.F32)
    random = np.random.default_rng(0)
    for name, (array, _) in [(name, tensor) for name, tensor in tensors.items() if isinstance(tensor, tuple)]:
        values = random.standard_normal([{48: 64, 16: 32}.get(size, size) for size in array.shape], np.float32)
        tensors[name] = (gguf.quantize(values, Type.Q4_0), Type.Q4_0)
    tensors |= {name: np.ones(64, np.float32) for name, tensor in tensors.items() if len(tensor) == 48}
    metadata |= {"qwen3moe.embedding_length": 64, "qwen3moe.expert_feed_forward_length": 32}
    layer = open_checkpoint(write(tmp_path / "model.gguf", metadata, tensors)).read_layer(0)
    assert np.array_equal(layer["down"].dequantise(), gguf.dequantize(*tensors["blk.0.ffn_down_exps.weight"]))
    assert np.array_equal(layer["router"], gguf.dequantize(*tensors["blk.0.ffn_gate_inp.weight"]))


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F32, "float32"), (Type.F16, "float16")])
def test_a_plain_file_runs_in_its_own_type(tmp_path, kind, dtype):
    checkpoint = open_checkpoint(write(tmp_path / "model.gguf", *from_tiny("qwen3", kind)))
    assert checkpoint.config.dtype == checkpoint.read_layer(0)["q"].dtype == dtype
    assert checkpoint.config.schemes is None


@pytest.mark.parametrize(("factor", "original", "high"), [(8.0, 8192, 4.0), (32.0, 8192, 4.0), (8.0, 1000, 2.5)])
def test_llama3_scaling_is_found_from_its_table(tmp_path, factor, original, high):
    divisors = llama3_divisors(64, 5e5, factor, original, high=high)
    path = edited(tmp_path / "model.gguf", {"qwen3.rope.freq_base": 5e5}, {"rope_freqs.weight": divisors})
    assert open_checkpoint(path).config.rope == Rope(5e5, "llama3", factor, original, high_freq_factor=high)


def test_settings_of_the_file_and_of_the_user(tmp_path):
    path = edited(tmp_path / "model.gguf", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    checkpoint = open_checkpoint(path, rope_scaling={"rope_type": "yarn", "factor": 4.0})
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert checkpoint.config.context_length == 4096


def test_a_split_model_opens_by_any_part_and_needs_them_all(tmp_path):
    edited(tmp_path / "model.gguf", split_max_tensors=10)
    parts = sorted(tmp_path.iterdir())
    for model in (parts[0], parts[2], tmp_path):
        assert_same_values(open_checkpoint(model), open_checkpoint(TINY_FILE))
    parts[1].unlink()
    refused(parts[0], "needs model-00002-of-00003.gguf beside it")
    refused(parts[0].rename(tmp_path / "model.gguf"), "split.count 3, which its name does not agree with")


def test_ways_to_name_a_local_file(tmp_path):
    def file_of(model):
        return open_checkpoint(model).folder.name

    for name in ("a.q4_k_m.gguf", "a-UD-Q4_K_M.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-F16.gguf", "sha256-0f"):
        shutil.copy(TINY_FILE, tmp_path / name)
    assert file_of(tmp_path / "sha256-0f") == "sha256-0f"
    assert file_of(f"{tmp_path}:Q4_K_M") == "a.q4_k_m.gguf"
    assert file_of(f"{tmp_path}:b-Q8_0.gguf") == "b-Q8_0.gguf"
    refused(tmp_path, f"Choose one of Q4_K_M, UD-Q4_K_M, a-Q8_0.gguf, b-Q8_0.gguf, as in {tmp_path}:Q4_K_M.")
    refused(f"{tmp_path}:Q8_0", "has 2 GGUF models named Q8_0")
    refused(tmp_path / "a-Q8.gguf", f"There is no file {tmp_path / 'a-Q8.gguf'}. Did you mean {tmp_path}/a-Q8_0.gguf?")
    tiny.variant(tmp_path)
    assert open_checkpoint(tmp_path).folder == tmp_path  # Its own weights come first.


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    config = open_checkpoint(edited(tmp_path / "model.gguf")).config
    edited(tmp_path / "new.gguf", {"qwen3.context_length": 99}).replace(tmp_path / "model.gguf")
    assert open_checkpoint(tmp_path / "model.gguf").config == replace(config, context_length=99)


def zeros(kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return np.zeros((256, 256 // block * block_bytes), np.uint8), kind


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"blk.0.attn_output.bias": np.ones(256, np.float32)}, "holds the tensor blk.0.attn_output.bias"),
        ({"blk.0.attn_k.weight": zeros(Type.Q4_K)}, "blk.0.attn_k.weight has shape [256, 256]"),
        ({"blk.1.attn_q.weight": zeros(Type.IQ4_XS)}, "IQ4_XS weights (blk.1.attn_q.weight"),
        ({"blk.1.attn_q.weight": zeros(Type.MXFP4)}, "MXFP4 weights"),
        ({"blk.1.attn_q.weight": zeros(Type.Q2_K)}, "Q2_K weights"),
        ({"blk.1.attn_q.weight": (~zeros(Type.Q6_K)[0], Type.Q6_K)}, "holds a scale that is not finite"),
        ({"rope_freqs.weight": np.linspace(1, 8, 32, dtype=np.float32)}, "a table other than Llama 3's"),
    ],
)
def test_tensors_that_stop_the_load(tmp_path, tensors, message):
    refused(edited(tmp_path / "model.gguf", tensors=tensors), message)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "gemma3"}, "the gemma3 architecture"),
        ({"general.architecture": "qwen35"}, "the hybrid qwen35 architecture in GGUF"),
        ({"general.type": "adapter"}, "not a whole model"),
        ({"qwen3.block_count": None}, "qwen3.block_count is missing"),
        ({"qwen3.expert_count": 8}, "experts in the qwen3 architecture"),
        ({"qwen3.pooling_type": 3}, "does not generate text"),
        ({"qwen3.attention.sliding_window": 512}, "a sliding window"),
        ({"qwen3.rope.dimension_count": 32}, "only a part of each head"),
        ({"qwen3.rope.scaling.type": "longrope"}, "longrope RoPE"),
        ({"qwen3.rope.scaling.attn_factor": 1.2}, "qwen3.rope.scaling.attn_factor is 1.2"),
    ],
)
def test_metadata_that_stop_the_load(tmp_path, metadata, message):
    refused(edited(tmp_path / "model.gguf", metadata), message)


def overwritten(data, after, skip, new):
    start = data.index(after) + len(after) + skip
    return data[:start] + new + data[start + len(new) :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "it is cut short: it has 847615 bytes, and its tensors need 847616"),
        (lambda data: data[:3000], "end inside its header"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!doctype html>", "not a GGUF file, as it begins with b'<!doctype html>'"),
        (lambda data: overwritten(data, b"GGUF", 0, b"\1"), "version 1"),
        (lambda data: overwritten(data, b"GGUF", 0, b"\0\0\0\3"), "big-endian"),
        (lambda data: overwritten(data, b"GGUF", 4, b"\xff" * 8), "65536 is the most"),
        (lambda data: overwritten(data, b"ggml.token_type", 8, b"\xff" * 8), "4194304 is the most"),
        (lambda data: overwritten(data, b"general.name", 4, b"\xff" * 8), "longer than 128 MiB"),
        (lambda data: overwritten(data, b"blk.0.attn_q.weight", 20, struct.pack("<I", 250)), "type 250 weights"),
    ],
)
def test_a_damaged_file(tmp_path, change, message):
    (tmp_path / "model.gguf").write_bytes(change(TINY_FILE.read_bytes()))
    refused(tmp_path / "model.gguf", message)
