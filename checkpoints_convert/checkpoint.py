"""An opened model: its config, its generation settings, and its weights a layer at a time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from checkpoints_convert import generation, hf_config
from checkpoints_convert.config import ModelConfig
from checkpoints_convert.converted import ConvertedWeights, is_converted
from checkpoints_convert.errors import warn_once
from checkpoints_convert.gguf import GGUFWeights, generation_settings, is_gguf
from checkpoints_convert.hf_config import ADAPTER_FILE, parse_config, read_settings
from checkpoints_convert.hf_weights import HuggingFaceWeights, untie_own_head
from checkpoints_convert.hub import find_folder
from checkpoints_convert.quantised.matrix import Tensor
from checkpoints_convert.random_weights import RandomWeights
from checkpoints_convert.shards import list_tensors, tensor_names


class Weights(Protocol):
    def read_shared(self) -> dict[str, Tensor]: ...

    def read_layer(self, index: int) -> dict[str, Tensor]: ...

    def read_mtp(self) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Checkpoint:
    """Arrays keep their stored dtype and may be read-only views of a file, which is released when they are dropped."""

    folder: Path  # where the tokenizer's files are, or the GGUF file that holds it
    config: ModelConfig
    stop_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float | int]  # in vLLM's names
    weights: Weights = field(repr=False)
    stream_tensors: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)  # of `stream_shapes`
    stop_strings: tuple[str, ...] = ()  # for a request that gives none
    suppressed_token_ids: frozenset[int] = frozenset()  # never generated
    bad_words_ids: tuple[tuple[int, ...], ...] = ()  # of several tokens, whose last never follows the others

    def read_shared(self) -> dict[str, Tensor]:
        """The tensors of `shared_shapes`."""
        return self.weights.read_shared()

    def read_layer(self, index: int) -> dict[str, Tensor]:
        """The tensors of `layer_shapes`."""
        if not 0 <= index < self.config.layers:
            raise IndexError(f"There is no layer {index} in a model of {self.config.layers} layers.")
        return self.weights.read_layer(index)

    def read_mtp(self) -> dict[str, Tensor]:
        """The tensors of the MTP head: those of its one layer, and those of `mtp_shapes`."""
        if not self.config.has_mtp:
            raise ValueError(f"{self.folder} has no MTP head.")
        return self.weights.read_mtp()


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, rope_scaling: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Opens a hub name, a Hugging Face folder, a GGUF model or a converted checkpoint, and checks that it is whole."""
    if rope_scaling is not None:  # A mistake in it should not have to wait for the weights to download.
        read_config(find_folder(model, revision, weights=False), rope_scaling)
    folder = find_folder(model, revision)
    if is_gguf(folder):
        in_file = GGUFWeights(folder, rope_scaling)
        return _assemble(folder, in_file.config, in_file)
    config = parse_config(read_settings(folder), rope_scaling)
    if is_converted(folder):
        stored = ConvertedWeights(folder, config)
        return _assemble(folder, stored.config, stored)
    if (folder / ADAPTER_FILE).exists():
        warn_once(f"{folder} holds an adapter beside its weights. Only `specstream convert --adapter` applies one.")
    tensors = list_tensors(folder)
    weights = HuggingFaceWeights(folder, untie_own_head(config, tensors), tensors)
    return _assemble(folder, weights.config, weights)


def random_checkpoint(
    folder: str | os.PathLike[str], seed: int = 0, rope_scaling: Mapping[str, Any] | None = None
) -> Checkpoint:
    """The model that `folder`'s config.json describes, with seeded random weights."""
    folder = find_folder(folder, weights=False)
    config = read_config(folder, rope_scaling)
    return _assemble(folder, config, RandomWeights(config, seed))


def read_config(folder: str | os.PathLike[str], rope_scaling: Mapping[str, Any] | None = None) -> ModelConfig:
    """The model that `find_folder` found, with no weights read. `rope_scaling` replaces the model's own."""
    if is_gguf(Path(folder)):
        return GGUFWeights(Path(folder), rope_scaling).config
    config = hf_config.read_config(folder, rope_scaling)
    # Only the tensors tell whether a hybrid still has its MTP head.
    return hf_config.read_config(folder, rope_scaling, tensor_names(Path(folder))) if config.delta_net else config


def _assemble(folder: Path, config: ModelConfig, weights: Weights) -> Checkpoint:
    settings = generation_settings(folder) if is_gguf(folder) else read_settings(folder)
    generating = generation.read_generation_settings(folder, settings)
    if ignored := generation.ignored_settings(generating):
        warn_once(
            f"Not supported, and so ignored in {generating.source}: {', '.join(ignored)}. "
            "The output may differ from that of transformers."
        )
    return Checkpoint(
        folder,
        config,
        generation.stop_token_ids(settings) | generation.stop_token_ids(generating),
        generation.sampling_defaults(generating),
        weights,
        stop_strings=generation.stop_strings(generating),
        suppressed_token_ids=generation.suppressed_token_ids(generating, config.vocab_size),
        bad_words_ids=generation.longer_bad_words(generating, config.vocab_size),
    )
