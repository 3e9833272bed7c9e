"""Seeded random weights, for measuring a model whose weights are not at hand."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from checkpoints_convert.config import DTYPES, ModelConfig
from checkpoints_convert.quantised.matrix import Tensor
from checkpoints_convert.quantised.random_matrix import random_matrix
from checkpoints_convert.quantised.scheme import Scheme
from checkpoints_convert.shapes import Shape, layer_shapes, shared_shapes, whole_mtp_shapes

# A large tensor repeats this many draws, so it costs only a copy. A prime above any vocabulary keeps its rows distinct.
_DRAWS = 262_147


@dataclass(frozen=True)
class RandomWeights:
    config: ModelConfig
    seed: int

    def read_shared(self) -> dict[str, Tensor]:
        return self._generate(shared_shapes(self.config), self.config.shared_schemes(), stream=0)

    def read_layer(self, index: int) -> dict[str, Tensor]:
        return self._generate(layer_shapes(self.config, index), self.config.layer_schemes(index), stream=1 + index)

    def read_mtp(self) -> dict[str, Tensor]:
        return self._generate(whole_mtp_shapes(self.config), self.config.mtp_schemes(), stream=1 + self.config.layers)

    def _generate(self, shapes: Mapping[str, Shape], schemes: Mapping[str, Scheme], stream: int) -> dict[str, Tensor]:
        random = np.random.default_rng([self.seed % 2**64, stream])
        arrays: dict[str, Tensor] = {}
        for name, shape in shapes.items():
            if name in schemes:
                arrays[name] = random_matrix(schemes[name], shape, random, _DRAWS)
                continue
            draws = random.standard_normal(min(math.prod(shape), _DRAWS), np.float32)
            values = self._scaled(name, shape, draws)
            arrays[name] = np.resize(values.astype(DTYPES[self.config.dtype]), shape)
        return arrays

    def _scaled(self, name: str, shape: Shape, draws: np.ndarray) -> np.ndarray:
        if name == "a_log":
            return draws - 3  # The state then lasts for tens of tokens.
        if name.endswith("norm"):
            is_zero_centred = self.config.zero_centred_norms and name != "delta_norm"
            return 0.1 * draws if is_zero_centred else 1 + 0.1 * draws
        # Each matrix keeps the scale of its input, so activations and logits stay near one.
        return draws / math.sqrt(shape[-1])
