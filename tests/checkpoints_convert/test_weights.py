import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints_convert import (
    CheckpointError,
    convert,
    layer_shapes,
    open_checkpoint,
    random_checkpoint,
    read_config,
    shared_shapes,
)
from checkpoints_convert.hf_weights import HuggingFaceWeights
from checkpoints_convert.stored import StoredTensor
from tests import tiny
from tests.checkpoints_convert.folders import (
    DATA,
    TINY,
    all_weights,
    assert_same_weights,
    tensors_of,
    write_shards,
    write_tensors,
)
from tests.tiny import edit_json

UP = "model.layers.1.mlp.up_proj.weight"


def test_opening_imports_no_framework():
    code = (
        "import sys, checkpoints_convert as c; [c.open_checkpoint(folder) for folder in sys.argv[1:]];"
        "print({'jax', 'orbax', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, TINY / "qwen3", DATA / "converted_v1"]
    assert subprocess.check_output(command, cwd=DATA.parent.parent, text=True) == "set()\n"


def test_shards_read_like_one_file(tmp_path):
    write_shards(tiny.variant(tmp_path, of="qwen3_moe"), tensors_of("qwen3_moe"))
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(TINY / "qwen3_moe"))


def test_stacked_experts(tmp_path):
    tensors = tensors_of("qwen3_moe")
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    write_tensors(tiny.variant(tmp_path, of="qwen3_moe"), tensors)
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(TINY / "qwen3_moe"))


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_table_under_either_name_and_harmless_extras(tmp_path, keep_embedding):
    tensors = tensors_of("llama")
    tensors["lm_head.weight"] = (tensors.get if keep_embedding else tensors.pop)("model.embed_tokens.weight")
    tensors |= {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8), "v_head.weight": np.ones(3, np.int64)}
    write_tensors(tiny.variant(tmp_path, of="llama"), tensors)
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(TINY / "llama"))


@pytest.mark.parametrize("wider", [False, True])
def test_a_tied_config_with_a_head_of_its_own(tmp_path, wider):
    tensors = tensors_of("llama")
    head = tensors["model.embed_tokens.weight"].astype(np.float32 if wider else "bfloat16")
    write_tensors(folder := tiny.variant(tmp_path / "source", of="llama"), tensors | {"lm_head.weight": head})
    assert open_checkpoint(folder).config.tied_embeddings
    head[-1, -1] += 1
    write_tensors(folder, tensors | {"lm_head.weight": head})
    for checkpoint in map(open_checkpoint, (folder, convert(folder, tmp_path / "out"))):
        assert not checkpoint.config.tied_embeddings
        np.testing.assert_array_equal(checkpoint.read_shared()["head"], head)
    write_tensors(folder, tensors | {"lm_head.weight": head[1:]})
    with pytest.raises(CheckpointError, match=r"lm_head\.weight .* has shape"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["tuned/all.safetensors", "tuned.safetensors.index.json"])
def test_the_config_may_name_the_weights(tmp_path, name):
    folder = tiny.variant(tmp_path / "source", transformers_weights=name)
    write_shards(folder, tensors_of("qwen3"), stem="tuned")
    (folder / "tuned").mkdir()
    save_file(tensors_of("qwen3"), folder / "tuned/all.safetensors")
    write_tensors(folder, tensors_of("llama"))
    assert_same_weights(open_checkpoint(folder), open_checkpoint(TINY / "qwen3"))
    assert "transformers_weights" not in (convert(folder, tmp_path / "out") / "config.json").read_text()


def test_two_shards_may_not_disagree(tmp_path):
    tensors = tensors_of("qwen3")
    write_shards(tiny.variant(tmp_path), tensors)
    last = tmp_path / "model-00003-of-00003.safetensors"
    name = "lm_head.weight"  # in the first
    save_file(load_file(last) | {name: tensors[name]}, last)
    assert_same_weights(open_checkpoint(tmp_path), open_checkpoint(TINY / "qwen3"))
    save_file(load_file(last) | {name: -tensors[name]}, last)
    with pytest.raises(CheckpointError, match=f"{last.name} holds it too, with other values"):
        open_checkpoint(tmp_path)


def test_without_a_declared_dtype_the_stored_one_counts(tmp_path):
    assert open_checkpoint(tiny.variant(tmp_path, torch_dtype=None)).config.dtype == "bfloat16"


def test_every_real_internlm2_tensor_has_its_place(test_data):
    folder = test_data / "models/configs/internlm2_5-20b-chat"
    index = json.loads((folder / "pytorch_model.bin.index.json").read_text())
    shapes = {"wqkv": (8192, 6144), "wo": (6144, 6144), "w1": (16384, 6144), "w3": (16384, 6144), "w2": (6144, 16384)}
    shapes |= {"tok_embeddings": (92544, 6144), "output": (92544, 6144)}
    tensors = {
        name: StoredTensor(Path(file), shapes.get(name.split(".")[-2], (6144,)), "bfloat16", None)
        for name, file in index["weight_map"].items()
    }
    assert 2 * sum(math.prod(tensor.shape) for tensor in tensors.values()) == index["metadata"]["total_size"]
    HuggingFaceWeights(folder, read_config(folder), tensors)  # It refuses a tensor that is missing or left over.


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's mappings")
def test_a_mapping_goes_with_its_array(tmp_path):
    def mapped():
        return any(str(tmp_path) in region.path for region in psutil.Process().memory_maps())

    checkpoint = open_checkpoint(tiny.variant(tmp_path))
    layer = checkpoint.read_layer(0)
    assert mapped()
    del layer
    assert not mapped()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({UP: np.zeros((48, 96), np.float32)}, "has shape [48, 96], but config.json implies [96, 48]"),
        ({UP: np.zeros((96, 48), np.int8)}, f"int8 weights ({UP}"),
        ({"model.layers.0.self_attn.o_proj.bias": np.zeros(48, np.float32)}, "o_proj.bias, which the model"),
    ],
)
def test_a_bad_tensor_is_named_on_opening(tmp_path, changes, message):
    tensors = {name: array for name, array in (tensors_of("qwen3") | changes).items() if array is not None}
    write_tensors(tiny.variant(tmp_path), tensors)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(tmp_path)


def shift_offsets(data, shift):
    """Moves the last tensor, so that it overlaps the one before it or leaves a gap."""
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    last = max(header.values(), key=lambda entry: entry.get("data_offsets", []))
    last["data_offsets"] = [offset + shift for offset in last["data_offsets"]]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + length :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:8] + b"x" + data[9:], "JSON"),
        (lambda data: data.replace(b'"BF16"', b'"F32" '), "damaged"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-5000] + data[-6000:], "damaged"),
        (lambda data: shift_offsets(data, -2), "offset"),
        (lambda data: shift_offsets(data, 2) + b"\0\0", "offset"),
    ],
)
def test_a_damaged_file_is_named_on_opening(tmp_path, damage, message):
    path = tiny.variant(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: .*{message}"):
        open_checkpoint(tmp_path)


def test_missing_files_are_named(tmp_path):
    write_shards(tiny.variant(tmp_path), tensors_of("qwen3"))
    index = tmp_path / "model.safetensors.index.json"
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks 1 of the 3 shards .* model-00002-of-00003"):
        open_checkpoint(tmp_path)
    edit_json(index, weight_map={UP: "../other/model.safetensors"})
    with pytest.raises(CheckpointError, match="outside the model's folder"):
        open_checkpoint(tmp_path)
    index.unlink()
    with pytest.raises(CheckpointError, match="has no weights"):
        open_checkpoint(tmp_path)


@pytest.fixture
def bin_folder(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    tensors = load_file(TINY / "internlm2/model.safetensors")
    tensors["output.weight"] = tensors["output.weight"].T.contiguous().T  # torch.save keeps strides.
    write_shards(tiny.variant(tmp_path, of="internlm2"), tensors, "pytorch_model", "bin", torch.save)
    return tmp_path


def test_bin_shards(bin_folder):
    assert_same_weights(open_checkpoint(bin_folder), open_checkpoint(TINY / "internlm2"))


def test_bad_bin_shards(bin_folder):
    import torch

    shard = bin_folder / "pytorch_model-00002-of-00003.bin"
    shard.write_bytes(shard.read_bytes()[:-200])
    with pytest.raises(CheckpointError, match=f"{shard.name}: it is truncated"):
        open_checkpoint(bin_folder)
    torch.save({"object": json.JSONEncoder()}, shard)
    with pytest.raises(CheckpointError, match="code is never run"):
        open_checkpoint(bin_folder)


def test_bin_without_torch_names_the_extra(tmp_path, monkeypatch):
    (tiny.variant(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match=re.escape(".[torch]")):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3_moe"])
def test_random_weights_have_the_form_of_real_ones(name):
    real, random = open_checkpoint(TINY / name), random_checkpoint(TINY / name)
    forms = [{key: (array.shape, array.dtype) for key, array in all_weights(each).items()} for each in (real, random)]
    assert forms[0] == forms[1]
    assert {key: array.shape for key, array in real.read_shared().items()} == shared_shapes(real.config)
    assert {key: array.shape for key, array in real.read_layer(1).items()} == layer_shapes(real.config)


def test_random_weights_are_seeded_and_keep_scale(tmp_path):
    (tiny.variant(tmp_path, vocab_size=8192, hidden_size=64) / "model.safetensors").unlink()
    first = random_checkpoint(tmp_path, seed=1)
    assert_same_weights(first, random_checkpoint(tmp_path, seed=1))
    assert not np.array_equal(first.read_layer(0)["q"], first.read_layer(1)["q"])
    assert not np.array_equal(first.read_layer(0)["q"], random_checkpoint(tmp_path, seed=2).read_layer(0)["q"])
    head = first.read_shared()["head"].astype(np.float32)
    assert len(np.unique(head, axis=0)) == 8192
    assert head.sum(1).std() == pytest.approx(1, abs=0.1)
