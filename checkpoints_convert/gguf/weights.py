"""Finds each of our weights among a GGUF file's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert.config import DTYPES
from checkpoints_convert.errors import CheckpointError, damaged, first_of
from checkpoints_convert.gguf.blocks import BLOCK_TYPES
from checkpoints_convert.gguf.config import EMBEDDING, HEAD, config_settings
from checkpoints_convert.gguf.file import open_file
from checkpoints_convert.gguf.header import TensorInfo
from checkpoints_convert.gguf.rope import DIVISORS
from checkpoints_convert.hf_config import parse_config
from checkpoints_convert.quantised.matrix import Tensor, check_finite, dequantised
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.shapes import MATRICES, TABLES, Shape, layer_shapes, shared_shapes

_PLAIN_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SHARED_NAMES = {"embedding": EMBEDDING, "final_norm": "output_norm.weight", "head": HEAD}
_LAYER_NAMES = {
    "attention_norm": "attn_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    "o": "attn_output.weight",
    **{name: f"attn_{name}.weight" for name in "qkv"},
    **{f"{name}_bias": f"attn_{name}.bias" for name in "qkv"},
    **{f"{name}_norm": f"attn_{name}_norm.weight" for name in "qk"},
    **{name: f"ffn_{name}.weight" for name in ("gate", "up", "down")},
}
_EXPERT_NAMES = {
    "router": "ffn_gate_inp.weight",
    **{name: f"ffn_{name}_exps.weight" for name in ("gate", "up", "down")},
}
_MATRICES = {*TABLES, *MATRICES}  # the rest are always plain arrays
# For these, llama.cpp rotates neighbouring pairs of a head, and so stores its two halves interleaved.
_INTERLEAVED = ("llama", "internlm2")


class GGUFWeights:
    """Checks every name, shape and type when made, and reads only when asked. Its `config` has the schemes."""

    def __init__(self, path: Path, rope_scaling: Mapping[str, Any] | None = None) -> None:
        self._file = file = open_file(path)
        config = parse_config(config_settings(file), rope_scaling)
        self._unused = file.tensors.keys() - {DIVISORS}
        names = _LAYER_NAMES | _EXPERT_NAMES if config.experts else _LAYER_NAMES
        self._shared = self._find("", _SHARED_NAMES, shared_shapes(config))
        self._layers = [self._find(f"blk.{index}.", names, layer_shapes(config)) for index in range(config.layers)]
        if self._unused:
            raise CheckpointError(
                f"{file.path} holds the tensor {first_of(sorted(self._unused))}, "
                f"which a {config.family} model has no place for. Choose a model without it."
            )
        self.config = replace(config, schemes=Schemes.of(_schemes(self._shared), map(_schemes, self._layers)))

    def read_shared(self) -> dict[str, Tensor]:
        return {name: self._read(name, tensor) for name, tensor in self._shared.items()}

    def read_layer(self, index: int) -> dict[str, Tensor]:
        return {name: self._read(name, tensor) for name, tensor in self._layers[index].items()}

    def read_mtp(self) -> dict[str, Tensor]:
        return {}  # No architecture that loads from GGUF has the head.

    def _find(self, prefix: str, names: Mapping[str, str], shapes: Mapping[str, Shape]) -> dict[str, TensorInfo]:
        return {name: self._take(prefix + names[name], shape) for name, shape in shapes.items()}

    def _take(self, name: str, shape: Shape) -> TensorInfo:
        tensor = self._file.tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self._file.path} lacks the tensor {name}. Download the model again.")
        if tensor.type not in _PLAIN_TYPES and tensor.type not in BLOCK_TYPES:
            raise CheckpointError(
                f"Not supported: {tensor.type} weights ({name} in {tensor.path}). "
                f"Choose a file that holds only {', '.join([*_PLAIN_TYPES, *BLOCK_TYPES])}, such as Q4_K_M."
            )
        if tensor.shape != shape:
            raise damaged(tensor.path, f"{name} has shape {list(tensor.shape)}, but the metadata imply {list(shape)}")
        self._unused.discard(name)
        return tensor

    def _read(self, name: str, tensor: TensorInfo) -> Tensor:
        data = tensor.read()
        if name in ("q", "k") and self.config.family in _INTERLEAVED:
            pairs = data.reshape(-1, self.config.head_dim // 2, 2, tensor.row_bytes)
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        if tensor.type in _PLAIN_TYPES:
            return data.view(DTYPES[_PLAIN_TYPES[tensor.type]])
        matrix = BLOCK_TYPES[tensor.type].unpack(np.atleast_2d(data), tensor.shape[-1])
        for array in matrix.arrays.values():
            if array.dtype == np.float16:
                check_finite(array, tensor.name, tensor.path)
        return matrix if name in _MATRICES else dequantised(matrix).reshape(tensor.shape)


def _schemes(tensors: Mapping[str, TensorInfo]) -> dict[str, Scheme]:
    types = {name: tensor.type for name, tensor in tensors.items() if name in _MATRICES}
    return {name: BLOCK_TYPES[kind].scheme for name, kind in types.items() if kind in BLOCK_TYPES}
