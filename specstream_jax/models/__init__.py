"""One decoder for every family."""

from specstream_jax.models.decoder import DecoderLayer, Vocabulary
from specstream_jax.models.delta_net import DeltaNetLayer, recurrent_layers
from specstream_jax.models.mtp import MtpInput, mtp_model
from specstream_jax.models.sharded_config import ShardedConfig
from specstream_jax.models.streams import StreamEnds
from specstream_jax.models.weights import (
    Weights,
    host_weight_bytes,
    layer_specs,
    load_layer,
    load_mtp_weights,
    load_shared,
    load_stream_weights,
    load_weights,
    read_plain_layer,
    shared_specs,
    spec_bytes,
    stream_specs,
    weight_bytes,
)

__all__ = [
    "DecoderLayer",
    "DeltaNetLayer",
    "MtpInput",
    "ShardedConfig",
    "StreamEnds",
    "Vocabulary",
    "Weights",
    "host_weight_bytes",
    "layer_specs",
    "load_layer",
    "load_mtp_weights",
    "load_shared",
    "load_stream_weights",
    "load_weights",
    "mtp_model",
    "read_plain_layer",
    "recurrent_layers",
    "shared_specs",
    "spec_bytes",
    "stream_specs",
    "weight_bytes",
]
