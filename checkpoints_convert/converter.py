"""Converts a model to a self-contained Orbax checkpoint, holding one layer at a time."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from checkpoints_convert import converted
from checkpoints_convert.checkpoint import Checkpoint, open_checkpoint
from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.generation import GENERATION_FILE
from checkpoints_convert.hf_config import CONFIG_FILE, read_settings
from checkpoints_convert.hf_weights import HuggingFaceWeights
from checkpoints_convert.hub import SIDE_FILES
from checkpoints_convert.lora import Adapter
from checkpoints_convert.shards import list_tensors
from checkpoints_convert.staging import check_stageable, staged

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    verify: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Path:
    """Writes `model` to the folder `output`, whole or not at all, and returns that folder.

    Args:
        dtype: The type to store. None or "auto" keeps each tensor's.
        adapter: A PEFT LoRA to merge, as a folder or hub name.
        verify: Whether to read every tensor back and compare it with the source, bit for bit.
        overwrite: Whether a converted checkpoint at `output` may be replaced. Nothing else ever is.
        progress: Called with (steps done, steps in all), first with none done.
    """
    if dtype not in (None, "auto", *DTYPES):
        raise CheckpointError(f"dtype is {dtype!r}. It must be one of auto, {', '.join(DTYPES)}.")
    dtype = None if dtype == "auto" else dtype
    output = _checked_output(output, overwrite)
    lora = None if adapter is None else Adapter(adapter)
    source = open_checkpoint(model, revision)
    for folder in (source.folder, *([lora.folder] if lora else [])):
        if folder.resolve().is_relative_to(output):
            raise CheckpointError(f"The output {output} would replace its source, {folder}. Choose another output.")
    tokenizer_folder = source.folder
    if lora:
        source = _adapted(source, lora)
        if any((lora.folder / name).exists() for name in _VOCABULARY_FILES):
            tokenizer_folder = lora.folder  # A fine-tune saves its tokenizer to keep its template and end token.
    with staged(output, replace=overwrite) as folder:
        _check_space(folder, output, source.config, dtype)
        _write_weights(source, folder, dtype, verify, progress or (lambda done, total: None))
        _write_side_files(source, tokenizer_folder, folder, dtype)
    return output


def _checked_output(output: str | os.PathLike[str], overwrite: bool) -> Path:
    if not os.fspath(output) or "://" in os.fspath(output):
        raise CheckpointError(f"output is {output!r}. It must be the path of a local folder to create.")
    path = Path(os.path.realpath(os.path.expanduser(output)))
    check_stageable(path)
    if not os.path.exists(path) or (path.is_dir() and not any(path.iterdir())):
        return path
    if not converted.is_converted(path):
        raise CheckpointError(f"{path} exists and is not a converted checkpoint. Choose another output, or remove it.")
    if not overwrite:
        raise CheckpointError(f"{path} already holds a checkpoint. Pass --overwrite to replace it.")
    return path


def _adapted(source: Checkpoint, adapter: Adapter) -> Checkpoint:
    if converted.is_converted(source.folder):
        raise CheckpointError(f"{source.folder} is already converted. Merge the adapter into the original model.")
    config, tensors = adapter.merge(source.config, list_tensors(source.folder))
    return replace(source, config=config, weights=HuggingFaceWeights(source.folder, config, tensors))


def _check_space(folder: Path, output: Path, config: ModelConfig, dtype: str | None) -> None:
    count = sum(math.prod(shape) for item in converted.item_shapes(config).values() for shape in item.values())
    # The files may be narrower than the config says, and too large an estimate would refuse what fits.
    needed, free = count * DTYPES[dtype or "bfloat16"].itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"{output} needs at least {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free. "
            "Make room, or choose another output."
        )


def _write_weights(
    source: Checkpoint, folder: Path, dtype: str | None, verify: bool, progress: Callable[[int, int], object]
) -> None:
    items = list(converted.item_shapes(source.config))
    total = len(items) * (2 if verify else 1)
    progress(0, total)
    entries = {}
    for done, item in enumerate(items, 1):
        entries[item] = converted.write_item(folder, item, _read_item(source, item, dtype))
        progress(done, total)
    converted.write_manifest(folder, entries)
    if verify:
        written = converted.ConvertedWeights(folder, source.config)
        for done, item in enumerate(items, len(items) + 1):
            _compare(item, written.read_item(item), _read_item(source, item, dtype))
            progress(done, total)


def _read_item(source: Checkpoint, item: str, dtype: str | None) -> dict[str, np.ndarray]:
    layers = {converted.layer_item(index): index for index in range(source.config.layers)}
    arrays = source.read_layer(layers[item]) if item in layers else {item: source.read_shared()[item]}
    return {name: _cast(f"{item}/{name}", array, dtype) for name, array in arrays.items()}


def _cast(name: str, array: np.ndarray, dtype: str | None) -> np.ndarray:
    if dtype is None or array.dtype == DTYPES[dtype]:
        return array
    with np.errstate(over="ignore"):
        cast = array.astype(DTYPES[dtype])
    if np.count_nonzero(np.isinf(cast)) > np.count_nonzero(np.isinf(array)):
        raise CheckpointError(f"{name} holds values too large for {dtype}. Keep the dtype, or choose float32.")
    return cast


def _compare(item: str, written: Mapping[str, np.ndarray], source: Mapping[str, np.ndarray]) -> None:
    for name, array in source.items():
        bits = f"u{array.itemsize}"
        if written[name].dtype != array.dtype or not np.array_equal(written[name].view(bits), array.view(bits)):
            raise CheckpointError(f"{item}/{name} reads back unlike its source. Check the disk, and convert again.")


def _write_side_files(source: Checkpoint, tokenizer_folder: Path, folder: Path, dtype: str | None) -> None:
    for pattern in SIDE_FILES:
        origin = source.folder if pattern == GENERATION_FILE else tokenizer_folder
        for path in origin.glob(pattern) if pattern != CONFIG_FILE else ():
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    # Last, because nothing opens a folder without it.
    settings = {key: value for key, value in read_settings(source.folder).values.items() if key != "torch_dtype"}
    settings |= {"dtype": dtype or source.config.dtype, "tie_word_embeddings": source.config.tied_embeddings}
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
