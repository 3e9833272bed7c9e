"""Quantises a plain checkpoint as it is read, one matrix at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from checkpoints_convert.checkpoint import Checkpoint, Weights
from checkpoints_convert.config import ModelConfig
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.quantised.matrix import Tensor, dequantised
from checkpoints_convert.quantised.rounding import round_matrix
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.shapes import MATRICES, Shape, layer_shapes, shared_shapes, whole_mtp_shapes

QUANTISATIONS = ("int4", "int8", "fp8")

_SCALE_DTYPE = "bfloat16"  # float16 would run out of range for small weights
_INT4_GROUP = 32
_BYTE_GROUPS = (128, 64, 32)  # The first that divides the inputs is used, or else the last.


def check_quantisation(method: str | None) -> None:
    if method not in (None, *QUANTISATIONS):
        raise CheckpointError(f"quantization is {method!r}. It must be one of {', '.join(QUANTISATIONS)}, or unset.")


def quantised_config(config: ModelConfig, method: str | None) -> ModelConfig:
    """That of `quantise`'s result. A model that is quantised in another way already is refused."""
    check_quantisation(method)
    if method is None or (method == "fp8" and _is_fp8(config.schemes)):  # vLLM's scripts name a release's own format
        return config
    # The tables decide every logit, and lose far more at 4 bits than they save.
    shared = {name: _scheme("int8", shape[-1]) for name, shape in shared_shapes(config).items() if len(shape) == 2}
    layers = (_layer_schemes(method, layer_shapes(config, index)) for index in range(config.layers))
    mtp = _layer_schemes(method, whole_mtp_shapes(config)) if config.has_mtp else None
    schemes = Schemes.of(shared, layers, mtp)
    if config.schemes not in (None, schemes):
        raise CheckpointError(
            f"quantization is {method}, but the model is quantised already, and rounding it again would lose more. "
            "Leave quantization unset to run it as it is stored, or use the model's plain release."
        )
    return replace(config, schemes=schemes)


def quantise(checkpoint: Checkpoint, method: str | None) -> Checkpoint:
    """No `method`, or the one that the checkpoint was converted with, changes nothing."""
    config = quantised_config(checkpoint.config, method)
    if config == checkpoint.config:
        return checkpoint
    return replace(checkpoint, config=config, weights=_RoundedWeights(checkpoint.weights, config))


def _is_fp8(schemes: Schemes | None) -> bool:
    return schemes is not None and {scheme.fp8 for layer in schemes.layers for _, scheme in layer} == {True}


def _layer_schemes(method: str, shapes: Mapping[str, Shape]) -> dict[str, Scheme]:
    return {name: _scheme(method, shape[-1]) for name, shape in shapes.items() if name in MATRICES}


def _scheme(method: str, inputs: int) -> Scheme:
    if method == "int4":
        return Scheme(4, min(_INT4_GROUP, inputs), _SCALE_DTYPE, "minima")
    group = min(next((group for group in _BYTE_GROUPS if inputs % group == 0), _BYTE_GROUPS[-1]), inputs)
    return Scheme.float8(group, _SCALE_DTYPE) if method == "fp8" else Scheme.symmetric(8, group, _SCALE_DTYPE)


@dataclass(frozen=True)
class _RoundedWeights:
    plain: Weights
    config: ModelConfig

    def read_shared(self) -> dict[str, Tensor]:
        return _rounded(dict(self.plain.read_shared()), self.config.shared_schemes(), "")

    def read_layer(self, index: int) -> dict[str, Tensor]:
        return _rounded(dict(self.plain.read_layer(index)), self.config.layer_schemes(index), f" of layer {index}")

    def read_mtp(self) -> dict[str, Tensor]:
        return _rounded(dict(self.plain.read_mtp()), self.config.mtp_schemes(), " of the MTP head")


def _rounded(tensors: dict[str, Tensor], schemes: Mapping[str, Scheme], where: str) -> dict[str, Tensor]:
    """In place, so that each plain matrix, and the pages of its file, go before the next is touched."""
    for name, scheme in schemes.items():
        tensors[name] = round_matrix(name + where, dequantised(tensors[name]), scheme)
    return tensors
