"""Tiny models, and engines on them. Engines with equal options share their compiled programs."""

import dataclasses
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets NumPy read bfloat16)
import numpy as np

TINY = Path(__file__).parent / "data" / "tiny"
QUANTISED = sorted(
    folder.name
    for folder in TINY.iterdir()
    if any(folder.glob("*.gguf"))
    or (folder / "quantize_config.json").exists()
    or "quantization_config" in (folder / "config.json").read_text()
)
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


def few_buckets():
    """A CPU's programs, with every round padded to 32 or 256 tokens. That halves what a short test compiles."""
    from specstream_jax.executor.program_set import CPU

    sizes = dict.fromkeys(("buckets", "streamed_buckets", "quantised_buckets", "carrying_buckets"), (32, 256))
    return dataclasses.replace(CPU, **sizes, timed_buckets=(32,), head_buckets=(8,), commit_buckets=(32,))


def small_gpu(transfer_chunks=2, buckets=(8, 32), transfer_bytes=0):
    """A GPU's programs, at sizes that fit the budgets above."""
    from specstream_jax.executor.program_set import GPU

    sizes = dict.fromkeys(("buckets", "streamed_buckets", "head_buckets", "commit_buckets"), buckets)
    others = {"quantised_buckets": (32, 64), "timed_buckets": buckets[:1], "sampler_rows": buckets[0]}
    return dataclasses.replace(GPU, **sizes, **others, transfer_chunks=transfer_chunks, transfer_bytes=transfer_bytes)


def load(model, program_set=None, **options):
    """In float32, and compiling each program only when it is called."""
    from specstream_jax import LLM
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.core.options import Options

    # Each width has its own programs, so a test drafts only if it asks to.
    drafter = "model" if {"draft_model", "draft_address"} & options.keys() else "none"
    defaults = {"model": model, "dtype": "float32", "host_kv_bytes": "64MiB", "drafter": drafter}
    llm = LLM.__new__(LLM)
    llm._wrap(LLMEngine(Options.from_keywords(**defaults | options), program_set=program_set))
    return llm


def engine_of(llm):
    return llm._llm_engine.engine


def random_prompt(length, seed=0, vocab_size=256):
    return np.random.default_rng([seed, length]).integers(3, vocab_size, length).tolist()


def edit_json(path, **changes):
    """Makes the file if there is none."""
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


def variant(folder, *, of="qwen3", change=None, **config):
    """A copy of a tiny checkpoint, with other config fields, and with `change(name, tensor)` for each tensor."""
    from safetensors.numpy import load_file, save_file

    shutil.copytree(TINY / of, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **config)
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
