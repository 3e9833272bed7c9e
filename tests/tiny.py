"""Tiny models, and engines on them. Engines with equal options share their compiled programs."""

import json
import shutil
from pathlib import Path
from unittest import mock

import ml_dtypes  # noqa: F401 (lets NumPy read bfloat16)
import numpy as np

TINY = Path(__file__).parent / "data" / "tiny"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# With these budgets a round has at most 32 rows, so there are few programs to compile.
OFFLOADED = {"residency": "offload", "tail_tokens": 16, "chunk_tokens": 16, "device_kv_bytes": 1_000_000}
ALONE = {"chunk_tokens": 32, "host_kv_bytes": 0, "max_num_seqs": 1}
CROWDED = {"tail_tokens": 16, "chunk_tokens": 32, "device_kv_bytes": 900_000}


def expected(name):
    return json.loads((TINY / name / "expected.json").read_text())


def load(model, slots=1, **options):
    """In float32. A CPU moves one chunk at a time, unless `slots` gives it transfer batches like a GPU's."""
    from specstream_jax import LLM

    # Each width has its own programs, so a test drafts only if it asks to.
    drafter = "model" if {"draft_model", "draft_address"} & options.keys() else "none"
    with mock.patch("specstream_jax.engine.memory.CPU_SLOTS", slots):
        return LLM(model, **{"dtype": "float32", "host_kv_bytes": "64MiB", "drafter": drafter} | options)


def engine_of(llm):
    return llm._llm_engine.engine


def random_prompt(length, seed=0, vocab_size=256):
    return np.random.default_rng([seed, length]).integers(3, vocab_size, length).tolist()


def variant(folder, *, of="qwen3", change=None, **config):
    """A copy of a tiny checkpoint, with other config fields, and with `change(name, tensor)` for each tensor."""
    from safetensors.numpy import load_file, save_file

    shutil.copytree(TINY / of, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if change:
        tensors = sorted(load_file(folder / "model.safetensors").items())
        changed = {name: change(name, tensor.astype(np.float32)).astype(tensor.dtype) for name, tensor in tensors}
        save_file(changed, folder / "model.safetensors")
    return folder


def add_byte_tokenizer(folder, reverse=False):
    """Ids 0 to 2 are control tokens, 2 ending a turn, and the next 256 are bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = controls + sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": controls[2], "chat_template": TEMPLATE}))
    return folder


def use_one_bucket(llm):
    """Pads decoding rounds to a prefill slice's 32 rows, which halves what a short test compiles."""
    for runner in (engine_of(llm).runner, *engine_of(llm).drafter.runners):
        runner.rows_for = lambda rows, prefill=False: max(32, 1 << (rows - 1).bit_length())
