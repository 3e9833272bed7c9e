"""Merges a PEFT LoRA adapter into a checkpoint's tensors, each as it is read."""

import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from checkpoints_convert import provenance
from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.hf_config import ADAPTER_FILE
from checkpoints_convert.hf_layout import Layout
from checkpoints_convert.hub import SIDE_FILES, download, local_folder
from checkpoints_convert.settings import Settings
from checkpoints_convert.shapes import TABLES
from checkpoints_convert.shards import list_file
from checkpoints_convert.stored import StoredTensor, add_product, cast

_log = logging.getLogger("specstream")

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<embedding_side>[AB]))")

# Settings under which the adapted weight is something other than W + scale x B A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "fan_in_fan_out": "transposed weights",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias in the adapter",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_REMEDY = "Merge it with PEFT's merge_and_unload, and convert the result"


class Adapter:
    def __init__(self, adapter: str | os.PathLike[str]) -> None:
        patterns = (ADAPTER_FILE, *_WEIGHT_FILES, *SIDE_FILES)
        self.folder = local_folder(adapter) or download(os.fspath(adapter), None, patterns)
        weights = next((self.folder / name for name in _WEIGHT_FILES if (self.folder / name).exists()), None)
        if weights is None or not (self.folder / ADAPTER_FILE).exists():
            raise CheckpointError(f"{adapter} is not a PEFT adapter, which has {ADAPTER_FILE} and {_WEIGHT_FILES[0]}.")
        self._settings = _read_settings(self.folder / ADAPTER_FILE)
        self.trained_on = provenance.public_name(self._settings.text("base_model_name_or_path", "")) or None
        self._factors: dict[str, dict[str, StoredTensor]] = {}
        self._whole: dict[str, StoredTensor] = {}  # PEFT's modules_to_save, and tables saved beside their factors
        for key, tensor in list_file(weights).items():
            if tensor.dtype not in DTYPES:
                raise CheckpointError(f"Not supported: {tensor.dtype} weights ({key} in {weights}). {_REMEDY}.")
            name = key.removeprefix("base_model.model.")
            if factor := _FACTOR.fullmatch(name):
                sides = self._factors.setdefault(f"{factor['module']}.weight", {})
                sides[factor["side"] or factor["embedding_side"]] = tensor
            else:
                self._whole[name.replace(".base_layer.", ".")] = tensor
        if not self._factors and not self._whole:
            raise CheckpointError(f"{weights} holds no tensors. Save the adapter again.")

    def check_base(self, model: str) -> None:
        """Only warns, since a copy of the right model may have any name."""
        if self.trained_on and not provenance.same_model(self.trained_on, model):
            _log.warning(
                "The adapter was trained on %s, and is merged into %s. Check that both names mean the same weights.",
                self.trained_on,
                model,
            )

    def merge(
        self, config: ModelConfig, base: Mapping[str, StoredTensor], dtype: str | None
    ) -> tuple[ModelConfig, dict[str, StoredTensor]]:
        """The adapted model's config and tensors. What changes is rounded once, to `dtype` or else to the base's."""
        tensors = dict(base)
        # An adapter has the names of the class that it was trained with, which may lack the vision tower.
        layout = Layout.of(config, base)
        factors = {layout.renamed(name): name for name in self._factors}
        whole = {layout.renamed(name): tensor for name, tensor in self._whole.items()}
        tables = [layout.shared_name(name) for name in TABLES]
        changed_tables = [name for name in tables if name in factors or name in whole]
        if config.tied_embeddings and changed_tables:
            if len(changed_tables) == 1 and self._settings.flag("ensure_weight_tying"):
                raise self._settings.unsupported("ensure_weight_tying", "one update for both tables", _REMEDY)
            # PEFT adapts the embedding and the head apart, so they are no longer one table.
            config = replace(config, tied_embeddings=False)
            tensors |= dict.fromkeys(tables, base.get(tables[0]) or base[tables[1]])
        dtypes = {name: dtype or tensor.dtype for name, tensor in tensors.items()}
        for name, tensor in whole.items():
            self._target(tensors, name, tensor.shape)
            tensors[name] = tensor if name in factors else _rounded(name, tensor, dtypes[name])
        for name, own_name in factors.items():
            tensors[name] = self._merged(tensors, name, own_name, dtypes, is_embedding=name == tables[0])
        return config, tensors

    def _merged(
        self,
        tensors: Mapping[str, StoredTensor],
        name: str,
        own_name: str,
        dtypes: Mapping[str, str],
        is_embedding: bool,
    ) -> StoredTensor:
        a = self._factors[own_name].get("A")
        b = self._factors[own_name].get("B")
        if not a or not b or len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
            raise CheckpointError(f"{self.folder} lacks a matching lora_A and lora_B for {name}. Save it again.")
        # An embedding is [in, out], so its factors are those of the transpose.
        target = self._target(tensors, name, (a.shape[1], b.shape[0]) if is_embedding else (b.shape[0], a.shape[1]))
        scale = self._scale(own_name.removesuffix(".weight"), rank=a.shape[0])

        def load() -> np.ndarray:
            left, right = (a.load().T, b.load().T) if is_embedding else (b.load(), a.load())
            return add_product(
                name, target.load(), left.astype(np.float32) * scale, right.astype(np.float32), dtypes[name]
            )

        return replace(target, dtype=dtypes[name], load=load)

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._settings.section("alpha_pattern")
        try:
            key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self._settings.invalid("alpha_pattern", "keyed by regular expressions") from error
        alpha = self._settings.positive("lora_alpha", 8) if key is None else patterns.positive(key)
        return alpha / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)

    def _target(self, tensors: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
        target = tensors.get(name)
        if target is None or target.shape != shape:
            found = f"has shape {list(target.shape)}" if target else "does not exist"
            trained_on = self.trained_on or "the model that it was trained on"
            raise CheckpointError(
                f"The adapter {self.folder} changes {name} with shape {list(shape)}, which {found} in the model. "
                f"Use it with {trained_on}."
            )
        return target


def _read_settings(path: Path) -> Settings:
    settings = Settings.read(path)
    if settings.text("peft_type") != "LORA":
        raise settings.unsupported("peft_type", "an adapter other than LoRA", _REMEDY)
    for key, feature in _VARIANTS.items():
        if settings.get(key):
            raise settings.unsupported(key, feature, _REMEDY)
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise settings.unsupported("init_lora_weights", "an initialisation that may change the base weights", _REMEDY)
    return settings


def _rounded(name: str, tensor: StoredTensor, dtype: str) -> StoredTensor:
    return replace(tensor, dtype=dtype, load=lambda: cast(name, tensor.load(), dtype))
