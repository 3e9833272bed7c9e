"""Trained speculative streams: one Orbax item under a manifest that knows the base model. See docs/drafting.md."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from checkpoints_convert import orbax_items
from checkpoints_convert.checkpoint import Checkpoint, Weights
from checkpoints_convert.config import DTYPES, ModelConfig, Streams
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.quantised.matrix import Tensor, arrays_of, dequantised
from checkpoints_convert.settings import Settings, read_manifest
from checkpoints_convert.shapes import layer_shapes, projections, stream_shapes
from checkpoints_convert.staging import staged
from checkpoints_convert.stored import add_product

FORMAT_VERSION = 1
MANIFEST_FILE = "streams.json"
TRAINING_FILE = "training.json"
_ITEM = "weights"
_REMEDY = "Copy the folder again, or train the streams again."
_SAMPLES = 1024  # of each tensor, for a fingerprint

Tensors = Mapping[str, np.ndarray]


def write_streams(
    output: Path,
    streams: Streams,
    tensors: Tensors,
    base_fingerprints: Mapping[str, str],
    base_name: str,
    training: Mapping[str, object] | None = None,
) -> None:
    """The record of their `training` is for people. Streams open without one."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "streams": {name: size for name, size in asdict(streams).items() if size},
        "base_model": base_name,
        "base_fingerprints": dict(base_fingerprints),
    }
    with staged(output) as folder:
        manifest["files"] = orbax_items.write(folder / _ITEM, tensors)
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")
        if training:
            (folder / TRAINING_FILE).write_text(json.dumps(training, indent=1) + "\n")


def read_streams_config(folder: str | os.PathLike[str]) -> Streams:
    return _streams(_manifest(Path(folder).expanduser()))


def _streams(manifest: Settings) -> Streams:
    sizes = manifest.section("streams")
    required = {name: sizes.count(name) for name in ("count", "layers", "rank", "exit_rank")}
    return Streams(**required, main_rank=sizes.count("main_rank") if sizes.get("main_rank") else 0)


def add_streams(base: Checkpoint, folder: str | os.PathLike[str], drafts: bool = True) -> Checkpoint:
    """The model as the streams were trained with it: any adapters of the main stream are merged as it is read.

    Unless it `drafts`, that is all that changes.
    """
    if base.config.delta_net:
        raise CheckpointError(
            f"Not supported: speculative streams on a {base.config.family} model, which has Gated DeltaNet layers. "
            "Leave speculative_streams unset: drafter=mtp drafts with the model's own head."
        )
    path = Path(folder).expanduser()
    manifest = _manifest(path)
    streams = _streams(manifest)
    if streams.main_rank and base.config.schemes:
        raise CheckpointError(
            f"The streams in {path} change the model's own weights, which {base.folder} holds quantised. "
            "Use the plain model that they were trained on, with --quantization if it must be small."
        )
    origin = _Origin(path, manifest.text("base_model"), manifest.section("base_fingerprints").values)
    # The other layers are checked as they are loaded, which costs nothing.
    origin.check("layers", str(base.config.layers))
    origin.check("0", _fingerprint(base.read_layer(0)))
    for name, size in manifest.section("files").values.items():
        orbax_items.check_file(path / _ITEM / name, size, _REMEDY)
    shapes = stream_shapes(base.config, streams)
    tensors = orbax_items.read(path / _ITEM, shapes, _REMEDY)
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name] or not np.isfinite(tensor).all():
            raise CheckpointError(f"In {path}, {name} is not {list(shapes[name])} finite numbers. {_REMEDY}")
    tuned = replace(base, weights=_TunedWeights(base.weights, base.config, origin, tensors))
    return replace(tuned, config=replace(base.config, streams=streams), stream_tensors=tensors) if drafts else tuned


def fingerprints(base: Checkpoint) -> dict[str, str]:
    layers = {str(index): _fingerprint(base.read_layer(index)) for index in range(base.config.layers)}
    return {"layers": str(len(layers)), "shared": _fingerprint(base.read_shared())} | layers


def split_projection(config: ModelConfig, projection: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of a fused projection, by the checkpoint's matrices that they belong to."""
    names, shapes = projections(config)[projection], layer_shapes(config)
    return dict(zip(names, np.split(rows, np.cumsum([shapes[name][0] for name in names])[:-1]), strict=True))


@dataclass(frozen=True)
class _Origin:
    folder: Path
    model: str
    fingerprints: Mapping[str, str]

    def check(self, part: str, fingerprint: str) -> None:
        if self.fingerprints.get(part) != fingerprint:
            raise CheckpointError(
                f"The streams in {self.folder} were trained on {self.model}, and this model has other weights. "
                "Use that model, or run `specstream train_streams` on this one."
            )


@dataclass(frozen=True)
class _TunedWeights:
    base: Weights
    config: ModelConfig
    origin: _Origin
    tensors: Tensors

    def read_shared(self) -> dict[str, Tensor]:
        shared = self.base.read_shared()
        self.origin.check("shared", _fingerprint(shared))
        return shared

    def read_layer(self, index: int) -> dict[str, Tensor]:
        layer = dict(self.base.read_layer(index))
        self.origin.check(str(index), _fingerprint(layer))
        for projection in projections(self.config) if "main_qkv_a" in self.tensors else ():
            a, b = (self.tensors[f"main_{projection}_{side}"][index] for side in "ab")
            for name, rows in split_projection(self.config, projection, b).items():
                # The one rounding is the loader's, to the dtype that the model runs in.
                layer[name] = add_product(name, dequantised(layer[name]), rows, a, "float32")
        return layer

    def read_mtp(self) -> dict[str, Tensor]:
        return self.base.read_mtp()


def _manifest(folder: Path) -> Settings:
    if not (folder / MANIFEST_FILE).is_file():
        raise CheckpointError(
            f"{folder} holds no {MANIFEST_FILE}. Set speculative_streams to the --output of a `specstream "
            "train_streams` that has finished."
        )
    return read_manifest(folder / MANIFEST_FILE, FORMAT_VERSION, "train the streams again")


def _fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of evenly spaced values, in a form that survives conversion from bfloat16 to the other dtypes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        for array in arrays_of(tensor):
            sample = array.flat[:: array.size // _SAMPLES | 1].astype(DTYPES["bfloat16"]).astype(np.float32)
            digest.update(f"{name}{array.shape}".encode() + np.where(abs(sample) < 2**-12, 0, sample).tobytes())
    return digest.hexdigest()[:16]
