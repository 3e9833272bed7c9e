"""Where each of our weights lies among a Hugging Face checkpoint's tensors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from checkpoints_convert.config import ModelConfig
from checkpoints_convert.families import FAMILIES, Fused
from checkpoints_convert.quantised.reading import Module
from checkpoints_convert.shapes import Shape, layer_shapes, mtp_shapes, shared_shapes

MTP_PREFIX = "mtp."
MTP_LAYER_PREFIX = "mtp.layers.0."
EXPERT_MATRICES = ("gate", "up", "down")

_FLAT = "model."
_NESTED = "model.language_model."
# Some releases of transformers 5 repeat "language_model." as they save, and put it before the vision tower's names too.
_ANY_PREFIX = re.compile(r"model\.(language_model\.)*")
_DECODER_PREFIX = re.compile(rf"{_ANY_PREFIX.pattern}(?=layers\.)")
_VISION_PREFIX = re.compile(rf"{_ANY_PREFIX.pattern}visual\.")
_MTP_NAMES = {
    "fc": "mtp.fc.weight",
    "embedding_norm": "mtp.pre_fc_norm_embedding.weight",
    "hidden_norm": "mtp.pre_fc_norm_hidden.weight",
    "final_norm": "mtp.norm.weight",
}


@dataclass(frozen=True)
class Place:
    module: Module
    rows: slice | np.ndarray | None = None  # where the module holds other weights too


@dataclass(frozen=True)
class Layout:
    config: ModelConfig
    prefix: str  # of the decoder's tensors

    @classmethod
    def of(cls, config: ModelConfig, names: Iterable[str] | None) -> "Layout":
        """Releases with and without a vision tower use either prefix, so the `names` decide if they are known."""
        if names is None:
            return cls(config, _NESTED if FAMILIES[config.family].nested else _FLAT)
        prefixes = {found[0] for found in map(_DECODER_PREFIX.match, names) if found}
        return cls(config, max(prefixes, key=len, default=_FLAT))

    def renamed(self, name: str) -> str:
        """A tensor's name under any prefix, as this checkpoint has it."""
        prefix = _ANY_PREFIX.match(name)
        return self.prefix + name[prefix.end() :] if prefix and not is_vision(name) else name

    def shared_name(self, name: str) -> str:
        return self.renamed(FAMILIES[self.config.family].shared_names[name])

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}layers.{index}."

    def shared(self) -> dict[str, Place]:
        shapes = shared_shapes(self.config)
        places = {
            "embedding": Place(Module(self.shared_name("embedding"), shapes["embedding"], "embedding")),
            "final_norm": Place(Module(self.shared_name("final_norm"), shapes["final_norm"])),
        }
        if "head" in shapes:
            places["head"] = Place(Module(self.shared_name("head"), shapes["head"], "head"))
        return places

    def layer(self, index: int) -> dict[str, Place]:
        """Of a mixture of experts, this gives the first expert's matrices as they are stored one by one."""
        return _layer_places(self.config, index, self.layer_prefix(index))

    def mtp(self) -> dict[str, Place]:
        ends = {name: Place(Module(_MTP_NAMES[name], shape)) for name, shape in mtp_shapes(self.config).items()}
        return _layer_places(self.config.mtp_config(), 0, MTP_LAYER_PREFIX) | ends


def is_vision(name: str) -> bool:
    return bool(_VISION_PREFIX.match(name))


def holds_mtp(config: ModelConfig, names: Iterable[str]) -> bool:
    """transformers drops the head as it loads, so a copy that it saved still promises one in its config."""
    return config.delta_net is not None and any(name.startswith(MTP_PREFIX) for name in names)


def expert_module(layer_prefix: str, expert: int, name: str, shape: Shape) -> Module:
    return Module(f"{layer_prefix}mlp.experts.{expert}.{name}_proj.weight", shape[-2:])


def _layer_places(config: ModelConfig, index: int, prefix: str) -> dict[str, Place]:
    family = FAMILIES[config.family]
    names = dict(family.layer_names)
    if config.layer_kinds[index] == "delta_net":
        names |= family.delta_net_names
    shapes = layer_shapes(config, index)

    def place(name: str) -> Place:
        stored = names[name]
        if config.experts and name in EXPERT_MATRICES:
            return Place(expert_module(prefix, 0, name, shapes[name]))
        if isinstance(stored, Fused):
            sizes = [shapes[part][0] for part in stored.parts]
            module = Module(prefix + stored.name, (sum(sizes), shapes[name][1]))
            return Place(module, _rows_of_part(sizes, stored.parts.index(name), stored.runs(config)))
        return Place(Module(prefix + stored, shapes[name]))

    return {name: place(name) for name in shapes}


def _rows_of_part(sizes: list[int], part: int, runs: int) -> slice | np.ndarray:
    start = sum(sizes[:part]) // runs
    in_run = slice(start, start + sizes[part] // runs)
    return in_run if runs == 1 else np.arange(sum(sizes)).reshape(runs, -1)[:, in_run].reshape(-1)
