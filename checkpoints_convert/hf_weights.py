"""Finds each of our weights among a Hugging Face checkpoint's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.shapes import Shape, layer_shapes, shared_shapes
from checkpoints_convert.stored import Loader, StoredTensor, same_values


def untie_own_head(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> ModelConfig:
    """As in transformers, a head that differs from the embedding is used, whatever the config says."""
    names = FAMILIES[config.family].shared_names
    embedding = tensors.get(names["embedding"])
    head = tensors.get(names["head"])
    if config.tied_embeddings and embedding and head and not same_values(embedding, head):
        return replace(config, tied_embeddings=False)
    return config


class HuggingFaceWeights:
    """Checks every name, shape and type when made, and reads only when asked."""

    def __init__(self, folder: Path, config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> None:
        self._folder, self._config, self._family = folder, config, FAMILIES[config.family]
        self._tensors, self._unused = tensors, set(tensors)
        self._shared = self._find_shared()
        self._layers = [self._find_layer(f"model.layers.{index}.") for index in range(config.layers)]
        self._refuse_unused()

    def read_shared(self) -> dict[str, np.ndarray]:
        return {name: load() for name, load in self._shared.items()}

    def read_layer(self, index: int) -> dict[str, np.ndarray]:
        return {name: load() for name, load in self._layers[index].items()}

    def _find_shared(self) -> dict[str, Loader]:
        names = dict(self._family.shared_names)
        if self._config.tied_embeddings:
            # A tied checkpoint may hold the table under either name, or under both.
            self._unused.discard(names["head"])
            if names["embedding"] not in self._tensors and names["head"] in self._tensors:
                names["embedding"] = names["head"]
        return {name: self._take(names[name], shape) for name, shape in shared_shapes(self._config).items()}

    def _find_layer(self, prefix: str) -> dict[str, Loader]:
        names, shapes = self._family.layer_names, layer_shapes(self._config)
        found: dict[str, Loader] = {}
        if "qkv" in names:
            found |= self._split_qkv(prefix + names["qkv"])
        if self._config.experts:
            found |= self._find_experts(prefix + "mlp.experts.", shapes)
        return {name: found.get(name) or self._take(prefix + names[name], shape) for name, shape in shapes.items()}

    def _split_qkv(self, name: str) -> dict[str, Loader]:
        """InternLM2 stores, for each KV head in turn, its group's queries, then its K, then its V."""
        config = self._config
        fused = self._take(name, ((config.query_heads + 2 * config.kv_heads) * config.head_dim, config.hidden_size))

        def heads(within_group: slice) -> np.ndarray:
            grouped = fused().reshape(config.kv_heads, -1, config.head_dim, config.hidden_size)
            return grouped[:, within_group].reshape(-1, config.hidden_size)

        parts = {"q": slice(-2), "k": slice(-2, -1), "v": slice(-1, None)}
        return {part: partial(heads, within_group) for part, within_group in parts.items()}

    def _find_experts(self, prefix: str, shapes: Mapping[str, Shape]) -> dict[str, Loader]:
        count, inner, hidden = shapes["gate"]
        if prefix + "gate_up_proj" in self._tensors:  # transformers 5 can save them as it holds them, stacked.
            both = self._take(prefix + "gate_up_proj", (count, 2 * inner, hidden))
            down = self._take(prefix + "down_proj", shapes["down"])
            return {"gate": lambda: both()[:, :inner], "up": lambda: both()[:, inner:], "down": down}
        return {
            part: partial(
                _stack, [self._take(f"{prefix}{i}.{part}_proj.weight", shapes[part][1:]) for i in range(count)]
            )
            for part in ("gate", "up", "down")
        }

    def _take(self, name: str, shape: Shape) -> Loader:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(
                f"{self._folder} lacks the tensor {name}. Check that config.json belongs to these weights, "
                "or download the model again."
            )
        if tensor.dtype not in DTYPES:
            raise CheckpointError(
                f"Not supported: {tensor.dtype} weights ({name} in {tensor.path}). "
                f"Use a release of the model that is not quantised: {', '.join(DTYPES)}."
            )
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {tensor.path} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        self._unused.discard(name)
        return tensor.load

    def _refuse_unused(self) -> None:
        """Leaving out a part of the decoder would change its result. Parts beside it, such as a value head, may go."""
        inside = ("model.", self._family.shared_names["head"].removesuffix("weight"))
        unused = sorted(name for name in self._unused if name.startswith(inside) and "rotary_emb" not in name)
        if unused:
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise CheckpointError(
                f"{self._folder} holds the tensor {unused[0]}{more}, which the model in config.json has no place for. "
                "Check that config.json belongs to these weights."
            )


def _stack(experts: list[Loader]) -> np.ndarray:
    # One at a time, because each mapping holds a file descriptor.
    first = experts[0]()
    stacked = np.zeros((len(experts), *first.shape), first.dtype)
    for index, load in enumerate(experts):
        expert = load()
        if expert.dtype != stacked.dtype:  # An adapter may have changed only some of them.
            stacked = stacked.astype(np.float32, copy=False)
        stacked[index] = expert
    return stacked
