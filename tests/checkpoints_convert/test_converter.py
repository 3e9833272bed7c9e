import errno
import json
import math
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, convert, converted, open_checkpoint
from tests import tiny
from tests.checkpoints_convert.folders import (
    DATA,
    NAMES,
    TINY,
    all_weights,
    assert_same_weights,
    tensors_of,
    write_tensors,
)
from tests.tiny import edit_json


@pytest.fixture
def kept(tmp_path):
    """A copy of the checkpoint that the first format version wrote from tiny/qwen3_moe."""
    return shutil.copytree(DATA / "converted_v1", tmp_path / "out")


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_is_the_same_model(tmp_path, name):
    source, result = open_checkpoint(TINY / name), open_checkpoint(convert(TINY / name, tmp_path / "out"))
    assert result.config == source.config
    assert_same_weights(result, source)


def test_format_version_1_stays_readable(kept):
    assert_same_weights(open_checkpoint(kept), open_checkpoint(TINY / "qwen3_moe"))


def test_the_output_is_self_contained(tmp_path):
    source = tiny.variant(tmp_path / "source", of="llama")
    edit_json(source / "generation_config.json", eos_token_id=5, top_k=3)
    (source / "modeling_llama.py").write_text("")
    (source / "blob").write_text("vocabulary")
    (source / "tokenizer.json").symlink_to("blob")  # as in the hub's cache
    steps = []
    output = convert(source, tmp_path / "new/out", verify=True, progress=lambda *step: steps.append(step))
    shutil.rmtree(source)
    checkpoint = open_checkpoint(output.rename(tmp_path / "moved"))
    assert_same_weights(checkpoint, open_checkpoint(TINY / "llama"))
    assert (checkpoint.stop_token_ids, checkpoint.sampling_defaults) == ({2, 5}, {"top_k": 3})
    assert (checkpoint.folder / "tokenizer.json").read_text() == "vocabulary"
    assert not list(checkpoint.folder.glob("*.py"))
    assert not any(bytes(tmp_path) in path.read_bytes() for path in checkpoint.folder.rglob("*") if path.is_file())
    assert steps == [(done, 8) for done in range(9)]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_another_dtype(tmp_path, dtype):
    result = open_checkpoint(convert(TINY / "qwen3", tmp_path / "out", dtype=dtype, verify=True))
    assert result.config.dtype == dtype
    source = all_weights(open_checkpoint(TINY / "qwen3"))
    for name, array in all_weights(result).items():
        np.testing.assert_array_equal(array, source[name].astype(np.float32).astype(dtype), strict=True)


def test_a_dtype_that_cannot_hold_the_weights(tmp_path):
    source = tiny.variant(tmp_path / "source")
    write_tensors(source, tensors_of("qwen3") | {"model.norm.weight": np.full(48, 1e5, np.float32)})
    with pytest.raises(CheckpointError, match="final_norm holds values too large for float16"):
        convert(source, tmp_path / "out", dtype="float16")
    with pytest.raises(CheckpointError, match="dtype is 'int8'"):
        convert(source, tmp_path / "out", dtype="int8")
    assert list(tmp_path.iterdir()) == [source]


def test_verify_catches_one_wrong_value(tmp_path, monkeypatch):
    write_item = converted.write_item

    def write_wrongly(folder, item, arrays):
        if item == "layer_001":
            arrays["v"] = arrays["v"].copy()
            arrays["v"].view(np.uint16)[-1, -1] ^= 1
        return write_item(folder, item, arrays)

    monkeypatch.setattr(converted, "write_item", write_wrongly)
    with pytest.raises(CheckpointError, match="layer_001/v reads back unlike"):
        convert(TINY / "qwen3", tmp_path / "out", verify=True)
    assert not list(tmp_path.iterdir())


def test_an_output_is_replaced_only_when_asked(tmp_path, kept):
    with pytest.raises(CheckpointError, match="--overwrite"):
        convert(TINY / "llama", kept)
    with pytest.raises(CheckpointError, match="would replace its source"):
        convert(kept, kept, overwrite=True)
    assert open_checkpoint(convert(TINY / "llama", kept, overwrite=True)).config.family == "llama"
    assert list(tmp_path.iterdir()) == [kept]


def test_other_folders_are_never_replaced(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for output in (tmp_path, notes):
        with pytest.raises(CheckpointError, match="is not a converted checkpoint"):
            convert(TINY / "llama", output, overwrite=True)
    with pytest.raises(CheckpointError, match="Cannot write"):
        convert(TINY / "llama", notes / "out")
    assert notes.read_text() == "mine"


def test_a_full_disk_leaves_the_old_output(tmp_path, kept, monkeypatch):
    def fill_up(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(converted, "write_manifest", fill_up)
    with pytest.raises(OSError, match="No space left"):
        convert(TINY / "llama", kept, overwrite=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="needs at least"):
        convert(TINY / "llama", kept, overwrite=True)
    assert list(tmp_path.iterdir()) == [kept]
    assert open_checkpoint(kept).config.family == "qwen3_moe"


def test_a_kill_leaves_no_checkpoint_and_the_next_run_clears_up(tmp_path):
    code = (
        "import signal, sys, checkpoints_convert as c;"
        "c.convert(*sys.argv[1:], progress=lambda done, total: done == total and signal.raise_signal(signal.SIGKILL))"
    )
    output = tmp_path / "out"
    run = subprocess.run([sys.executable, "-c", code, TINY / "llama", output], cwd=DATA.parent.parent)
    assert run.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("layer_001")) and not list(tmp_path.rglob("*.json")) and not output.exists()
    convert(TINY / "llama", output)
    assert list(tmp_path.iterdir()) == [output]


def test_two_conversions_do_not_share_an_output(tmp_path):
    (output := tmp_path / "out").mkdir()

    def start_another(done, total):
        with pytest.raises(CheckpointError, match="Another process"):
            convert(TINY / "qwen3", output)

    assert open_checkpoint(convert(TINY / "llama", output, progress=start_another)).config.family == "llama"


def largest_file(folder):
    return max((folder / "weights/layer_001").rglob("*"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: largest_file(folder).write_bytes(b"short"), "is truncated or changed: it has 5 bytes"),
        (lambda folder: largest_file(folder).unlink(), "is missing"),
        (lambda folder: edit_json(folder / "specstream.json", format_version=3), "format version 3"),
        (lambda folder: edit_json(folder / "config.json", vocab_size=9), "holds [272, 48], but its config.json"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), "For layer_002/"),
    ],
)
def test_damage_is_named_on_opening(kept, damage, message):
    damage(kept)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(kept)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_model_which_stays_bfloat16(tmp_path):
    """With the layers of SmolLM2-1.7B, of 128 MiB each, from a sparse file of zeros."""
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
    shapes = {f"self_attn.{name}_proj": [2048, 2048] for name in "qkvo"} | {"mlp.down_proj": [2048, 8192]}
    shapes |= {f"mlp.{name}_proj": [8192, 2048] for name in ("gate", "up")}
    shapes |= {f"{name}_layernorm": [2048] for name in ("input", "post_attention")}
    for layers in (2, 7):
        config = widths | {"head_dim": 64, "num_hidden_layers": layers, "vocab_size": 256, "tie_word_embeddings": True}
        folder, header, end = tiny.variant(tmp_path / str(layers), of="llama", **config, dtype="bfloat16"), {}, 0
        named = {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in shapes.items()}
        for name, shape in (named | {"embed_tokens": [256, 2048], "norm": [2048]}).items():
            start, end = end, end + 2 * math.prod(shape)
            header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        with open(folder / "model.safetensors", "wb") as file:
            file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    # Linux lets a child's ru_maxrss start from its parent's, so the child reads its own peak.
    script = """
import re, sys
from checkpoints_convert import convert
for folder in sys.argv[1:]:
    convert(folder, folder + "-out")
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    if sys.platform != "linux":
        pytest.skip("The peak of memory is read from /proc")
    command = [sys.executable, "-c", script, tmp_path / "2", tmp_path / "7"]
    small, large = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert (large - small) / 1024 < 2 * 128  # of the five more layers
    assert open_checkpoint(tmp_path / "7-out").read_layer(6)["down"].dtype.name == "bfloat16"
    shutil.rmtree(tmp_path)
