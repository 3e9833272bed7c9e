"""What the disk tier's key covers, and what it leaves out. Weights are loaded, and nothing is compiled."""

import dataclasses
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints_convert.config import Experts, ModelConfig, Multipliers, Rope, Streams
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from offload import KVLayout
from offload.disk import DiskFolder
from pallas_kernels.quantised import packing
from specstream_jax.core.options import Options
from specstream_jax.engine import fingerprint
from specstream_jax.engine.assembly import plan_for_this_machine
from specstream_jax.engine.loading import USUAL_PARTS, Parts, loader_for
from specstream_jax.engine.opening import open_models
from tests import tiny

QWEN = tiny.TINY / "qwen3"
SMALL = {"chunk_tokens": 64, "device_kv_bytes": "8MiB", "host_kv_bytes": "8MiB", "max_num_seqs": 2, "widths": 2}


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """The fingerprints under which an engine with these options would store: the target's, then any drafter's."""
    monkeypatch.setattr(DiskFolder, "records", lambda _, fingerprint, description: fingerprint)

    def find(model, **given):
        options = Options(model=model, disk_kv_dir=tmp_path / "kv", **SMALL | given)
        target, draft, *_ = open_models(options)
        plan = plan_for_this_machine(options, target.config, draft.config if draft else None)
        loader = loader_for(options, USUAL_PARTS)
        loader.disk.close()
        weights = loader.target(plan.target, target)
        if draft:
            loader.draft(plan.draft, draft)
        elif plan.draft:
            loader.head(plan.draft, target, weights)
        return loader.target_hooks.chunk_store, loader.draft_hooks.chunk_store

    return find


def flip_last_bit(folder, name):
    """Of one tensor. The file keeps its size and times."""
    file = folder / "model.safetensors"
    before = file.stat()
    tensors = load_file(file)
    changed = tensors[name].copy()
    changed.reshape(-1)[-1:].view(np.uint8)[0] ^= 1
    data = file.read_bytes()
    if data.count(tensors[name].tobytes()) == 1:
        file.write_bytes(data.replace(tensors[name].tobytes(), changed.tobytes()))
    else:
        save_file(tensors | {name: changed}, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_bit_of_any_tensor_changes_the_key(keys, tmp_path):
    folder = tiny.variant(tmp_path / "model")
    seen = [keys(folder)]
    assert seen == [keys(QWEN)]  # where the files lie does not count
    for name in load_file(folder / "model.safetensors"):
        if ".layers." not in name or ".layers.1." in name:
            flip_last_bit(folder, name)
            seen.append(keys(folder))
    assert len(set(seen)) == len(seen) > 12


def test_a_head_follows_its_own_weights_and_its_targets(keys, tmp_path):
    folder = tiny.variant(tmp_path / "model", of="qwen3_5")
    names = list(load_file(folder / "model.safetensors"))
    target, head = keys(folder)
    assert keys(folder, drafter="none") == (target, None)
    flip_last_bit(folder, next(name for name in names if "mtp.fc" in name))
    same_target, other_head = keys(folder)
    flip_last_bit(folder, next(name for name in names if "conv1d" in name))
    assert same_target == target
    assert len({target, head, other_head, *keys(folder)}) == 5


def test_all_that_decides_kv_changes_the_key(keys, tmp_path, monkeypatch):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    changes = [
        {},
        {"dtype": "float32"},
        {"dtype": "float16"},
        {"rope_scaling": yarn},
        {"rope_scaling": yarn | {"attention_factor": 1.5}},
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"tensor_parallel": 2},
        {"chunk_tokens": 32},
        {"pack_history": True},
        {"attention_backend": "pallas"},
    ]
    seen = [keys(QWEN, **change)[0] for change in changes]
    seen.append(keys(tiny.variant(tmp_path / "model", rms_norm_eps=1e-3))[0])
    seen.append(keys(QWEN, draft_model=QWEN)[1])
    monkeypatch.setattr(fingerprint, "ARITHMETIC_VERSION", fingerprint.ARITHMETIC_VERSION + 1)
    seen.append(keys(QWEN)[0])
    assert len(set(seen)) == len(seen)


def test_budgets_and_drafters_keep_the_key(keys):
    changes = [
        {},
        {"max_context": 128},
        {"device_kv_bytes": "16MiB", "host_kv_bytes": 0},
        {"residency": "offload", "tail_tokens": 16},
        {"draft_model": QWEN, "max_num_seqs": 1},
    ]
    assert len({keys(QWEN, **change)[0] for change in changes}) == 1


def test_a_new_field_of_the_config_keeps_the_key_while_it_is_at_its_default():
    options = Options(model=QWEN, **SMALL)
    config = open_models(options).target.config
    shape = plan_for_this_machine(options, config, None).target
    later = dataclasses.make_dataclass("Later", [("window", int, 0)], bases=(type(config),), frozen=True)
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}

    def key(config):
        model = dataclasses.replace(shape.model, config=config)
        return fingerprint.fingerprint(dataclasses.replace(shape, model=model), "target", b"weights")

    assert key(config) == key(later(**fields)) != key(later(**fields, window=64))


def test_the_defaults_that_stored_keys_leave_out_keep_their_meaning():
    """Another default would give another model the key of this one. New fields follow these, and may be added."""
    assert fingerprint.ARITHMETIC_VERSION == 1
    defaults = {
        ModelConfig: [False] * 3 + [None] * 3 + [("attention",), None, 1, set(), False, False, Multipliers(), False],
        Rope: ["default", 1, 0, 1, 32, 1, True, 1, 4],
        Multipliers: [1, 1, None, 1],
        Experts: [0],
        Streams: [0],
        Scheme: ["constant", 0, False, 0, False],
        Schemes: [()],
        KVLayout: [False],
    }
    for kind, expected in defaults.items():
        found = [field.default for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING]
        assert found[: len(expected)] == expected


def test_max_context_counts_where_it_changes_rope(keys):
    model = tiny.TINY / "dynamic_ntk"
    trained = open_models(Options(model=model)).target.config.rope.original_length
    short, whole, stretched = (keys(model, max_context=length) for length in (trained // 2, trained, trained + 1))
    assert short == whole != stretched


def test_adapters_of_the_main_stream_change_the_key(keys, tmp_path):
    from checkpoints_convert import open_checkpoint
    from checkpoints_convert.shapes import stream_shapes
    from checkpoints_convert.streams import fingerprints, write_streams

    base = open_checkpoint(QWEN)
    streams = Streams(count=1, layers=1, rank=2, exit_rank=2, main_rank=2)
    seen = [keys(QWEN, drafter="none")]
    for value in (0.1, 0.2):
        tensors = {
            name: np.full(shape, value, np.float32) for name, shape in stream_shapes(base.config, streams).items()
        }
        write_streams(tmp_path / str(value), streams, tensors, fingerprints(base), "qwen3")
        seen.append(keys(QWEN, drafter="none", speculative_streams=tmp_path / str(value)))
    assert len(set(seen)) == 3


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_packed_matrices_have_no_unwritten_byte(keys, monkeypatch, backend):
    """One would give each start a key of its own."""
    models = [tiny.TINY / name for name in ("qwen3_gguf", "llama_gptq_desc_act", "qwen3_moe_fp8")]
    empty = packing.aligned_empty

    def with_memory_full_of(byte):
        def dirty(shape, dtype):
            array = empty(shape, dtype)
            array.reshape(-1).view(np.uint8).fill(byte)
            return array

        monkeypatch.setattr(packing, "aligned_empty", dirty)
        return [keys(model, attention_backend=backend) for model in models]

    assert with_memory_full_of(0) == with_memory_full_of(255)


def test_weights_that_were_not_hashed_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Leave out disk_kv_dir"):
        loader_for(Options(model=QWEN, disk_kv_dir=tmp_path), Parts(weights=lambda *_: None))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"disk_kv_dir": "kv", "prefix_cache": False}, "prefix_cache is off"),
        ({"disk_kv_bytes": "1GB"}, "Set disk_kv_dir"),
        ({"disk_kv_dir": "kv", "disk_kv_bytes": 0}, "such as 100GB"),
        ({"disk_kv_dir": "kv", "disk_kv_bytes": 100}, "such as 100GB"),
        ({"disk_kv_dir": "s3://bucket/kv"}, "a folder on this machine"),
        ({"disk_kv_dir": ""}, "a name or a path"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        Options(model=QWEN, **given)


def test_the_folder_stays_the_same_after_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = Options(model=QWEN, disk_kv_dir="kv")
    monkeypatch.chdir(QWEN)
    assert dataclasses.replace(options).disk_kv_dir == str(tmp_path / "kv")


_TERMINATED = """
import signal, sys, threading, time, types
from specstream_jax.engine import engine
from specstream_jax.engine.termination import finish_on_sigterm

class Engine:
    lock = threading.Lock()
    disk = types.SimpleNamespace(close=lambda: print("closed", flush=True))
    close_disk = engine.Engine.close_disk

    def finish_writes(self):
        with self.lock:
            print("handed over", flush=True)

stub = Engine()
finish_on_sigterm(stub)
with stub.lock:
    signal.raise_signal(signal.SIGTERM)
time.sleep(50)
"""


@pytest.mark.slow
def test_sigterm_finishes_the_writes_and_then_kills_though_it_came_under_a_lock():
    ended = subprocess.run([sys.executable, "-c", _TERMINATED], capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stdout) == (-signal.SIGTERM, "handed over\nclosed\n")
