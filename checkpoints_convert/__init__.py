"""All knowledge of checkpoint files. Importing this loads none of jax, orbax and torch."""

from checkpoints_convert.checkpoint import Checkpoint, open_checkpoint, random_checkpoint, read_config
from checkpoints_convert.config import DeltaNet, Experts, LayerKind, ModelConfig, Multipliers, Rope, Streams
from checkpoints_convert.converter import convert
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.hf_rope import context_remedy
from checkpoints_convert.hub import find_folder
from checkpoints_convert.quantised.matrix import QuantisedMatrix, Tensor, arrays_of, dequantised
from checkpoints_convert.quantised.on_load import QUANTISATIONS, quantise, quantised_config
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.shapes import layer_shapes, mtp_shapes, shared_shapes
from checkpoints_convert.streams import add_streams

__all__ = [
    "QUANTISATIONS",
    "Checkpoint",
    "CheckpointError",
    "DeltaNet",
    "Experts",
    "LayerKind",
    "ModelConfig",
    "Multipliers",
    "QuantisedMatrix",
    "Rope",
    "Scheme",
    "Schemes",
    "Streams",
    "Tensor",
    "add_streams",
    "arrays_of",
    "context_remedy",
    "convert",
    "dequantised",
    "find_folder",
    "layer_shapes",
    "mtp_shapes",
    "open_checkpoint",
    "quantise",
    "quantised_config",
    "random_checkpoint",
    "read_config",
    "shared_shapes",
]
