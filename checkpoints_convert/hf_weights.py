"""Finds each of our weights among a Hugging Face checkpoint's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.errors import CheckpointError, warn_once
from checkpoints_convert.hf_config import declared_dtype, read_settings
from checkpoints_convert.hf_layout import (
    EXPERT_MATRICES,
    MTP_LAYER_PREFIX,
    Layout,
    Place,
    expert_module,
    holds_mtp,
    is_vision,
)
from checkpoints_convert.quantised.formats import config_key, declared_schemes, read_format
from checkpoints_convert.quantised.matrix import QuantisedMatrix, Tensor, dequantised
from checkpoints_convert.quantised.reading import Module, Source
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.shapes import MATRICES, TABLES, Shape
from checkpoints_convert.stored import StoredTensor, same_values
from checkpoints_convert.tensor_pool import TensorPool

_PACKED = ("qweight", "weight_packed")  # what a module has in place of its `weight`
# These say how to round activations and KV, which stay in the model's dtype here.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point")
_KV_SCALES = ("kv_scale", "k_scale", "v_scale", "q_scale", "k_zero_point", "v_zero_point", "q_zero_point")


class _Part(NamedTuple):
    """Parts of one stored matrix have the same source."""

    source: Source
    rows: slice | np.ndarray | None = None


def untie_own_head(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> ModelConfig:
    """As in transformers, a head that differs from the embedding is used, whatever the config says."""
    names = map(Layout.of(config, tensors).shared_name, TABLES)
    embedding, head = (tensors.get(name) or _packed(name, tensors) for name in names)
    if config.tied_embeddings and embedding and head and not (head.dtype in DTYPES and same_values(embedding, head)):
        return replace(config, tied_embeddings=False)
    return config


class HuggingFaceWeights:
    """Checks every name, shape and type when made, and reads only when asked. Its `config` is as they are."""

    def __init__(self, folder: Path, config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> None:
        settings = read_settings(folder)
        self.config = config
        self._layout = layout = Layout.of(replace(config, has_mtp=holds_mtp(config, tensors)), tensors)
        self._format = read_format(folder, settings, config.dtype)
        self._pool = TensorPool(folder, tensors)
        self._shared = self._find_shared()
        self._layers = [self._find_layer(layout.layer(i), layout.layer_prefix(i)) for i in range(config.layers)]
        self._mtp = self._find_mtp()
        self._refuse_unused()
        schemes = Schemes.of(_schemes(self._shared), map(_schemes, self._layers), _schemes(self._mtp))
        self.config = replace(config, schemes=schemes, has_mtp=bool(self._mtp))
        if declared_dtype(settings) is None:
            self.config = replace(self.config, dtype=self._stored_dtype())
        key = config_key(settings)
        if key and self._format and not self.config.schemes and declared_schemes(self._format, layout):
            raise CheckpointError(
                f"The config.json of {folder} has a {key}, but none of its weights is quantised. "
                "Remove that section, or check that config.json belongs to these weights."
            )

    def read_shared(self) -> dict[str, Tensor]:
        return _read(self._shared)

    def read_layer(self, index: int) -> dict[str, Tensor]:
        return _read(self._layers[index])

    def read_mtp(self) -> dict[str, Tensor]:
        return _read(self._mtp)

    def _stored_dtype(self) -> str:
        scheme, load = self._shared["embedding"].source
        return scheme.scale_dtype if scheme else dequantised(load()).dtype.name

    def _find_shared(self) -> dict[str, _Part]:
        modules = {name: place.module for name, place in self._layout.shared().items()}
        if self.config.tied_embeddings:
            # A tied checkpoint may hold the table under either name, or under both.
            head = self._layout.shared_name("head")
            self._pool.pass_over(head)
            if modules["embedding"].weight not in self._pool and head in self._pool:
                modules["embedding"] = replace(modules["embedding"], weight=head)
        return {name: _Part(self._find(name, module)) for name, module in modules.items()}

    def _find_mtp(self) -> dict[str, _Part]:
        """The head only drafts, so a model whose head is lost or broken still runs."""
        if not self._layout.config.has_mtp:
            if self.config.has_mtp:
                warn_once(f"{self._pool.folder} lacks its family's MTP head, and so cannot draft with it.")
            return {}
        try:
            return self._find_layer(self._layout.mtp(), MTP_LAYER_PREFIX)
        except CheckpointError as error:
            warn_once(f"The MTP head is left out, and so cannot draft: {error}")
            return {}

    def _find_layer(self, places: Mapping[str, Place], prefix: str) -> dict[str, _Part]:
        experts = self._find_experts(prefix, places["gate"].module.shape) if self.config.experts else {}
        others = {place.module: name for name, place in places.items() if name not in experts}
        sources = {module: self._find(name, module) for module, name in others.items()}
        return {name: experts.get(name) or _Part(sources[place.module], place.rows) for name, place in places.items()}

    def _find(self, name: str, module: Module) -> Source:
        if name == "conv":
            channels, size = module.shape
            tensor = self._pool.take(module.weight, (channels, 1, size))
            return Source(None, lambda: tensor.load()[:, 0])
        if len(module.shape) == 1:
            return self._find_plain(module.weight, module.shape)
        matrix = self._find_matrix(module)
        if name in (*TABLES, *MATRICES):
            return matrix
        return Source(None, lambda: dequantised(matrix.load()))  # too small to be worth a kernel

    def _find_experts(self, prefix: str, gate_shape: Shape) -> dict[str, _Part]:
        """Stacked or one by one: a release may store its layers one way and its MTP head the other."""
        assert self.config.experts is not None
        count = self.config.experts.count
        inner, hidden = gate_shape
        if (stacked := f"{prefix}mlp.experts.gate_up_proj") in self._pool:
            both = self._find_matrix(Module(stacked, (count, 2 * inner, hidden)))
            down = self._find_matrix(Module(f"{prefix}mlp.experts.down_proj", (count, hidden, inner)))
            return {"gate": _Part(both, slice(inner)), "up": _Part(both, slice(inner, None)), "down": _Part(down)}
        shapes = {"gate": gate_shape, "up": gate_shape, "down": (hidden, inner)}
        return {
            name: _Part(self._stack([expert_module(prefix, expert, name, shapes[name]) for expert in range(count)]))
            for name in EXPERT_MATRICES
        }

    def _stack(self, modules: list[Module]) -> Source:
        experts = [self._find_matrix(module) for module in modules]
        kinds = [expert.scheme and replace(expert.scheme, reordered=False) for expert in experts]
        for module, kind in zip(modules, kinds, strict=True):
            if kind != kinds[0]:
                raise CheckpointError(
                    f"Not supported: experts of one layer that are stored in different ways ({modules[0].name} and "
                    f"{module.name} in {self._pool.folder}). Choose another release."
                )
        loaders = [expert.load for expert in experts]
        if kinds[0] is None:
            return Source(None, partial(_stack_plain, loaders))
        # An expert that no calibration token reached keeps its inputs in order.
        scheme = replace(kinds[0], reordered=any(expert.scheme and expert.scheme.reordered for expert in experts))
        return Source(scheme, partial(_stack_quantised, scheme, loaders))

    def _find_matrix(self, module: Module) -> Source:
        if self._format and (source := self._format.find(module, self._pool)):
            return source
        if module.weight not in self._pool and (packed := _packed(module.weight, self._pool.tensors)):
            raise CheckpointError(
                f"{module.name} in {packed.path} is quantised in a way that config.json does not describe. "
                "Restore its quantization_config, or download the model again."
            )
        return self._find_plain(module.weight, module.shape)

    def _find_plain(self, name: str, shape: Shape) -> Source:
        return Source(None, self._pool.take(name, shape).load)

    def _refuse_unused(self) -> None:
        """Leaving out a part of the decoder would change its result. Parts beside it, such as a value head, may go."""
        for name in list(self._pool.unused) if self._format else ():
            is_zero_bias = name.endswith(".bias") and self._pool.tensors[name].is_all_zero()  # as old GPTQ wrote
            if is_zero_bias or name.endswith(_ACTIVATION_SCALES) or name.rpartition(".")[2] in _KV_SCALES:
                self._pool.pass_over(name)
        self._pool.pass_over(*filter(is_vision, self._pool.tensors))
        self._pool.refuse_unused(("model.", self._layout.shared_name("head").removesuffix("weight")))


def _packed(weight: str, tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    names = (weight.removesuffix("weight") + packed for packed in _PACKED)
    return next((tensors[name] for name in names if name in tensors), None)


def _schemes(parts: Mapping[str, _Part]) -> dict[str, Scheme]:
    return {name: part.source.scheme for name, part in parts.items() if part.source.scheme}


def _read(parts: Mapping[str, _Part]) -> dict[str, Tensor]:
    """A fused matrix is unpacked once, for all its parts."""
    wholes = {source: source.load() for source in dict.fromkeys(part.source for part in parts.values())}
    return {name: _rows(wholes[part.source], part.rows) for name, part in parts.items()}


def _rows(whole: Tensor, rows: slice | np.ndarray | None) -> Tensor:
    if rows is None:
        return whole
    return whole.rows(rows) if isinstance(whole, QuantisedMatrix) else whole[..., rows, :]


def _stack_plain(experts: list[Callable[[], Tensor]]) -> np.ndarray:
    # One at a time, because each mapping holds a file descriptor.
    first = dequantised(experts[0]())
    stacked = np.zeros((len(experts), *first.shape), first.dtype)
    for index, load in enumerate(experts):
        expert = dequantised(load())
        if expert.dtype != stacked.dtype:  # An adapter may have changed only some of them.
            stacked = stacked.astype(np.float32, copy=False)
        stacked[index] = expert
    return stacked


def _stack_quantised(scheme: Scheme, experts: list[Callable[[], Tensor]]) -> QuantisedMatrix:
    def load(index: int) -> QuantisedMatrix:
        expert = experts[index]()
        assert isinstance(expert, QuantisedMatrix)
        if expert.scheme == scheme:
            return expert
        return replace(expert, scheme=scheme, order=np.arange(expert.shape[-1], dtype=np.int32))

    return QuantisedMatrix.stack(len(experts), load)
