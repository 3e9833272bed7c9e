"""Making and comparing model folders. Files are written by the safetensors library, not by our code."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from checkpoints_convert import QuantisedMatrix
from tests.tiny import TINY, edit_json

DATA = Path(__file__).parent.parent / "data"
NAMES = ["dynamic_ntk", "internlm2", "linear_rope", "llama", "llama3_rope", "qwen2", "qwen3", "qwen3_moe", "qwen3_yarn"]
LLAMA_SHAPED = ["granite", "granitemoehybrid", "internlm3", "mistral", "smollm3"]
HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
QUANTISED = [
    "internlm2_awq",
    "llama_compressed_mixed",
    "llama_gptq_desc_act",
    "qwen2_gptq_v2",
    "qwen3_awq",
    "qwen3_fp8",
    "qwen3_gptq",
    "qwen3_moe_awq",
    "qwen3_moe_fp8",
    "qwen3_moe_w4a16_actorder",
    "qwen3_w4a16",
]


def tensors_of(name):
    return load_file(TINY / name / "model.safetensors")


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def write_shards(folder, tensors, stem="model", suffix="safetensors", save=save_file):
    """Replaces the weights by three shards, which split every layer between them."""
    (folder / "model.safetensors").unlink()
    files = {name: f"{stem}-0000{i % 3 + 1}-of-00003.{suffix}" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    edit_json(folder / f"{stem}.{suffix}.index.json", weight_map=files)


def all_weights(checkpoint):
    layers = range(checkpoint.config.layers)
    tensors = checkpoint.read_shared() | {f"{i}/{k}": v for i in layers for k, v in checkpoint.read_layer(i).items()}
    if checkpoint.config.has_mtp:
        tensors |= {f"mtp/{name}": tensor for name, tensor in checkpoint.read_mtp().items()}
    arrays = {}
    for name, tensor in tensors.items():
        is_quantised = isinstance(tensor, QuantisedMatrix)
        arrays |= {f"{name}.{k}": v for k, v in tensor.arrays.items()} if is_quantised else {name: tensor}
    return arrays


def assert_same_weights(checkpoint, expected):
    found, wanted = all_weights(checkpoint), all_weights(expected)
    assert found.keys() == wanted.keys()
    for name, array in found.items():
        assert type(array) is np.ndarray
        assert (array.dtype, array.shape) == (wanted[name].dtype, wanted[name].shape), name
        assert array.tobytes() == wanted[name].tobytes(), name
