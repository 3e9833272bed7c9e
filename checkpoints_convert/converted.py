"""The converted format: Orbax items under one manifest. docs/models.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert import orbax_items
from checkpoints_convert.config import ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.quantised import storage
from checkpoints_convert.quantised.matrix import QuantisedMatrix, Tensor, check_finite
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.settings import Settings, read_manifest
from checkpoints_convert.shapes import MATRICES, Shape, layer_shapes, shared_shapes, whole_mtp_shapes

FORMAT_VERSION = 2
MANIFEST_FILE = "specstream.json"
WEIGHTS_FOLDER = "weights"
MTP_ITEM = "mtp"
_REMEDY = "Copy the checkpoint again, or convert the model again."


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists()


def layer_item(index: int) -> str:
    return f"layer_{index:03d}"


def item_shapes(config: ModelConfig) -> dict[str, dict[str, Shape]]:
    """What each item holds. The shared weights are an item each, since one table can outweigh a layer."""
    items = {name: {name: shape} for name, shape in shared_shapes(config).items()}
    items |= {layer_item(index): layer_shapes(config, index) for index in range(config.layers)}
    return items | ({MTP_ITEM: whole_mtp_shapes(config)} if config.has_mtp else {})


def item_schemes(config: ModelConfig) -> dict[str, dict[str, Scheme]]:
    items: dict[str, dict[str, Scheme]] = {name: {} for name in shared_shapes(config)}
    items |= {name: {name: scheme} for name, scheme in config.shared_schemes().items()}
    items |= {layer_item(index): config.layer_schemes(index) for index in range(config.layers)}
    return items | ({MTP_ITEM: config.mtp_schemes()} if config.has_mtp else {})


def stored_specs(config: ModelConfig) -> dict[str, dict[str, tuple[Shape, str | None]]]:
    """The shape of each array of each item, and its dtype where a scheme fixes that."""
    schemes = item_schemes(config)
    items: dict[str, dict[str, tuple[Shape, str | None]]] = {item: {} for item in schemes}
    for item, shapes in item_shapes(config).items():
        for name, shape in shapes.items():
            if scheme := schemes[item].get(name):
                items[item] |= {f"{name}.{part}": spec for part, spec in storage.stored_specs(scheme, shape).items()}
            else:
                items[item][name] = (shape, None)
    return items


def write_item(folder: Path, item: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Writes one item, and returns its entry for the manifest."""
    arrays: dict[str, np.ndarray] = {}
    schemes = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantisedMatrix):
            arrays |= {f"{name}.{part}": array for part, array in storage.pack(tensor).items()}
            schemes[name] = asdict(tensor.scheme)
        else:
            arrays[name] = tensor
    return {
        "tensors": {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in arrays.items()},
        "schemes": schemes,
        "files": orbax_items.write(folder / WEIGHTS_FOLDER / item, arrays),
    }


def write_manifest(folder: Path, items: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **about, "items": items}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")


def _read_manifest(folder: Path) -> Settings:
    return read_manifest(folder / MANIFEST_FILE, FORMAT_VERSION, "convert the model again")


def read_items(folder: Path) -> Settings:
    return _read_manifest(folder).section("items")


def as_stored(folder: Path, config: ModelConfig) -> ModelConfig:
    """With the schemes, of which version 1 has none, and with an MTP head only if the source had one."""
    items = read_items(folder)

    def schemes(item: str, names: tuple[str, ...]) -> dict[str, Scheme]:
        listed = items.section(item).section("schemes")
        return {name: storage.read_scheme(listed.section(name)) for name in names if listed.get(name)}

    shared = schemes("embedding", ("embedding",)) | ({} if config.tied_embeddings else schemes("head", ("head",)))
    layers = (schemes(layer_item(index), MATRICES) for index in range(config.layers))
    has_mtp = bool(config.delta_net and items.get(MTP_ITEM))
    return replace(config, schemes=Schemes.of(shared, layers, schemes(MTP_ITEM, MATRICES)), has_mtp=has_mtp)


def source(folder: Path) -> Mapping[str, Any]:
    """The model and the adapter that it was made from, if the manifest says."""
    return _read_manifest(folder).section("source").values


def side_files(folder: Path) -> list[str]:
    """Those that the conversion wrote, if the manifest says."""
    manifest = _read_manifest(folder)
    names = manifest.get("side_files", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise manifest.invalid("side_files", "a list of file names")
    return names


def item_files(folder: Path) -> dict[str, int]:
    """The size of every file of weights, by its path in `folder`."""
    items = read_items(folder)
    return {
        f"{WEIGHTS_FOLDER}/{item}/{name}": size
        for item in items.values
        for name, size in items.section(item).section("files").values.items()
    }


class ConvertedWeights:
    """Checks every shape and file when made, without starting JAX. Arrays come back on the host, for any mesh."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.config = as_stored(folder, config)
        self._root = (folder / WEIGHTS_FOLDER).absolute()
        self._shapes = item_shapes(self.config)
        self._schemes = item_schemes(self.config)
        self._specs = stored_specs(self.config)
        self._check_shapes(folder, read_items(folder))
        for name, size in item_files(folder).items():
            orbax_items.check_file(folder / name, size, _REMEDY)

    def read_shared(self) -> dict[str, Tensor]:
        return {name: self.read_item(name)[name] for name in shared_shapes(self.config)}

    def read_layer(self, index: int) -> dict[str, Tensor]:
        return self.read_item(layer_item(index))

    def read_mtp(self) -> dict[str, Tensor]:
        return self.read_item(MTP_ITEM)

    def read_item(self, item: str) -> dict[str, Tensor]:
        arrays = orbax_items.read(self._root / item, self._specs[item], _REMEDY)
        return {
            name: self._unpack(item, name, arrays) if name in self._schemes[item] else arrays[name]
            for name in self._shapes[item]
        }

    def _unpack(self, item: str, name: str, arrays: dict[str, np.ndarray]) -> QuantisedMatrix:
        """Takes the packed arrays out of `arrays`."""
        scheme, shape = self._schemes[item][name], self._shapes[item][name]
        stored = {}
        for part, spec in storage.stored_specs(scheme, shape).items():
            stored[part] = array = arrays.pop(f"{name}.{part}")
            if (array.shape, array.dtype.name) != spec:
                raise CheckpointError(f"{name}.{part} in {self._root / item} does not fit its scheme. {_REMEDY}")
            if array.dtype.name == scheme.scale_dtype:
                check_finite(array, f"{name}.{part}", self._root / item)
        return storage.unpack(scheme, shape, stored)

    def _check_shapes(self, folder: Path, items: Settings) -> None:
        wanted = {(item, name): list(spec[0]) for item, specs in self._specs.items() for name, spec in specs.items()}
        listed = {item: items.section(item).section("tensors") for item in items.values}
        found = {(item, name): of.section(name).get("shape") for item, of in listed.items() for name in of.values}
        for item, name in wanted | found:
            if (has := found.get((item, name), "no such tensor")) != (needs := wanted.get((item, name), "none")):
                raise CheckpointError(
                    f"For {item}/{name}, {folder} holds {has}, but its config.json implies {needs}. "
                    "Restore config.json, or convert the model again."
                )
