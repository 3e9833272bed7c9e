"""Converts a model to a self-contained Orbax checkpoint, holding one layer at a time."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert import converted, gguf, provenance
from checkpoints_convert.checkpoint import Checkpoint, open_checkpoint
from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.hf_weights import HuggingFaceWeights
from checkpoints_convert.lora import Adapter
from checkpoints_convert.quantised.matrix import Tensor, arrays_of
from checkpoints_convert.quantised.on_load import check_quantisation, quantise
from checkpoints_convert.shards import list_tensors
from checkpoints_convert.side_files import choose_side_files, keep_earlier_side_files, list_side_files, write_side_files
from checkpoints_convert.staging import check_stageable, staged
from checkpoints_convert.stored import cast

_NEVER_CAST = ("a_log", "dt_bias", "delta_norm")  # Gated DeltaNet uses them in float32, whatever the model's dtype.


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    quantization: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    verify: bool = False,
    overwrite: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Path:
    """Writes `model` to the folder `output`, whole or not at all, and returns that folder.

    Args:
        dtype: The type to store. None or "auto" keeps each tensor's. Quantised matrices keep theirs in any case.
        quantization: "int4", "int8" or "fp8" quantises a plain model, after any adapter is merged.
        adapter: A PEFT LoRA to merge, as a folder or hub name.
        verify: Whether to read every tensor back and compare it with the source, bit for bit.
        overwrite: Whether a converted checkpoint at `output` may be replaced. Other files there are kept.
        progress: Called with (steps done, steps in all), first with none done.
    """
    if dtype not in (None, "auto", *DTYPES):
        raise CheckpointError(f"dtype is {dtype!r}. It must be one of auto, {', '.join(DTYPES)}.")
    dtype = None if dtype == "auto" else dtype
    check_quantisation(quantization)
    output = _checked_output(output, overwrite)
    lora = None if adapter is None else Adapter(adapter)
    source = open_checkpoint(model, revision)
    for folder in (source.folder, *([lora.folder] if lora else [])):
        if folder.resolve().is_relative_to(output):
            raise CheckpointError(f"The output {output} would replace its source, {folder}. Choose another output.")
    if lora:
        source = _adapted(source, lora, dtype)
    source = quantise(source, quantization)
    side_files = choose_side_files(source.folder, lora.folder if lora else None)
    about = {"source": _describe_source(source, lora), "side_files": sorted(side_files)}
    replaced = _replaced_files(output) if overwrite else set()
    with staged(output, replaced) as folder:
        _check_space(folder, source.config, dtype)
        _write_weights(source, folder, about, dtype, verify, progress or (lambda done, total: None))
        write_side_files(source.config, side_files, folder, dtype)
        if replaced and not converted.side_files(output):
            keep_earlier_side_files(output, folder)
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


def _replaced_files(output: Path) -> set[str]:
    """Those that an earlier conversion wrote to `output`."""
    if not converted.is_converted(output):
        return set()
    try:
        weights = converted.item_files(output)
        # The first manifests do not list them, so `keep_earlier_side_files` copies any that may be the user's.
        side_files = converted.side_files(output) or list(list_side_files(output))
    except CheckpointError as error:
        raise CheckpointError(
            f"The {converted.MANIFEST_FILE} of {output} is damaged or too new to tell which files are the "
            "checkpoint's. Choose another output, or remove it."
        ) from error
    # Kept, such a file would change the new model. Replaced, it would be lost.
    if added := sorted(list_side_files(output).keys() - set(side_files)):
        raise CheckpointError(
            f"{output} holds {', '.join(added)}, which may be your own and would change the new model. "
            "Move that out of the folder, or choose another output."
        )
    return {converted.MANIFEST_FILE, *weights, *side_files}


def _adapted(source: Checkpoint, adapter: Adapter, dtype: str | None) -> Checkpoint:
    if converted.is_converted(source.folder):
        raise CheckpointError(f"{source.folder} is already converted. Merge the adapter into the original model.")
    if gguf.is_gguf(source.folder):
        raise CheckpointError(f"{source.folder} is a GGUF file. Merge the adapter into the original model.")
    if source.config.schemes:
        raise CheckpointError(
            f"{source.folder} is quantised, and rounding it again would lose much of the adapter. "
            "Merge the adapter into the model's plain release, with --quantization for a small result."
        )
    config, tensors = adapter.merge(source.config, list_tensors(source.folder), dtype)
    adapter.check_base(provenance.describe(source.folder)["name"])
    return replace(source, config=config, weights=HuggingFaceWeights(source.folder, config, tensors))


def _describe_source(source: Checkpoint, adapter: Adapter | None) -> Mapping[str, Any]:
    if converted.is_converted(source.folder) and (earlier := converted.source(source.folder)):
        return earlier
    description: dict[str, Any] = {"model": provenance.describe(source.folder)}
    if adapter:
        description["adapter"] = provenance.describe(adapter.folder) | {"trained_on": adapter.trained_on}
    return description


def _check_space(folder: Path, config: ModelConfig, dtype: str | None) -> None:
    specs = [spec for item in converted.stored_specs(config).values() for spec in item.values()]
    # The files may be narrower than the config says, and too large an estimate would refuse what fits.
    plain = dtype or "bfloat16"
    needed = sum(math.prod(shape) * np.dtype(stored or plain).itemsize for shape, stored in specs)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"it needs at least {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _write_weights(
    source: Checkpoint,
    folder: Path,
    about: Mapping[str, Any],
    dtype: str | None,
    verify: bool,
    progress: Callable[[int, int], object],
) -> None:
    count = len(converted.item_shapes(source.config))
    total = count * (2 if verify else 1)
    progress(0, total)
    entries = {}
    for done, (item, read) in enumerate(_items(source, dtype), 1):
        entries[item] = converted.write_item(folder, item, read())
        progress(done, total)
    converted.write_manifest(folder, entries, about)
    if verify:
        written = converted.ConvertedWeights(folder, source.config)
        for done, (item, read) in enumerate(_items(source, dtype), count + 1):
            _compare(item, written.read_item(item), read())
            progress(done, total)


def _items(source: Checkpoint, dtype: str | None) -> Iterator[tuple[str, Callable[[], dict[str, Tensor]]]]:
    """Each with what reads it, once, so that nothing holds an item while the next is read."""
    shared = dict(source.read_shared())

    layers = {converted.layer_item(index): index for index in range(source.config.layers)}

    def read(item: str) -> dict[str, Tensor]:
        if item in layers:
            tensors = source.read_layer(layers[item])
        elif item == converted.MTP_ITEM:
            tensors = source.read_mtp()
        else:
            tensors = {item: shared.pop(item)}
        return {
            name: cast(f"{item}/{name}", tensor, dtype)
            if isinstance(tensor, np.ndarray) and name not in _NEVER_CAST
            else tensor
            for name, tensor in tensors.items()
        }

    return ((item, partial(read, item)) for item in converted.item_shapes(source.config))


def _compare(item: str, written: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    for name, tensor in source.items():
        for copy, array in zip(arrays_of(written[name]), arrays_of(tensor), strict=True):
            bits = f"u{array.itemsize}"
            if copy.dtype != array.dtype or not np.array_equal(copy.view(bits), array.view(bits)):
                raise CheckpointError(f"{item}/{name} reads back unlike its source. Check the disk, and convert again.")
