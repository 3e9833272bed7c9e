"""A model's weights on its devices: their specs, their size, and loading them."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding

from checkpoints_convert import Checkpoint, QuantisedMatrix, Tensor, dequantised
from checkpoints_convert.quantised.matrix import row_blocks
from pallas_kernels.quantised.packing import packed_shapes
from pallas_kernels.runtime import Spec
from pallas_kernels.runtime.aligned import aligned_empty
from specstream_jax.core.progress import report_progress
from specstream_jax.models import inventory
from specstream_jax.models.cuts import Inventory, Tensors, Weight
from specstream_jax.models.packing import layout_of, packed
from specstream_jax.models.sharded_config import ShardedConfig

if TYPE_CHECKING:
    from specstream_jax.models.digest import WeightDigest

# By name: an array, a `Packed` matrix, or a tuple of the matrices that could not be fused. Specs have the same tree.
Named = dict[str, Any]


class Weights(NamedTuple):
    shared: Named
    layers: list[Named]  # by block: its attention layer's, and under "recurrent" a list of any layers before that


def shared_specs(model: ShardedConfig) -> Named:
    own = _specs(model, inventory.shared(model))
    return own | _specs(model, inventory.tables(model)) if model.is_mtp_head else own


def layer_specs(model: ShardedConfig, block: int = 0) -> Named:
    return _block([_specs(model, inventory.layer(model, index)) for index in model.config.blocks[block]])


def stream_specs(model: ShardedConfig) -> tuple[Named, Named]:
    """Of the streams' weights outside the layers, and of their adapters in each layer."""
    return _specs(model, inventory.stream_ends(model)), _specs(model, inventory.stream_adapters(model))


def spec_bytes(specs: Any, memory_kind: str = "device") -> int:
    """Of each device's pieces of a tree of specs."""
    held = [spec for spec in jax.tree.leaves(specs) if spec.sharding.memory_kind == memory_kind]
    return sum(math.prod(spec.sharding.shard_shape(spec.shape)) * spec.dtype.itemsize for spec in held)


def weight_bytes(model: ShardedConfig) -> int:
    """On each device. What an MTP head borrows from its target does not count."""
    size = spec_bytes(_specs(model, inventory.shared(model)))
    for form in set(model.forms):
        size += model.forms.count(form) * spec_bytes(layer_specs(model, model.forms.index(form)))
    if streams := model.config.streams:
        ends, adapters = stream_specs(model)
        size += spec_bytes(ends) + streams.layers * spec_bytes(adapters)
    return size


def host_weight_bytes(model: ShardedConfig) -> int:
    """In pinned host memory, for all devices together."""
    return model.devices.count * spec_bytes(_specs(model, inventory.shared(model)), "pinned_host")


def load_weights(
    model: ShardedConfig, checkpoint: Checkpoint, label: str, digest: "WeightDigest | None" = None
) -> Weights:
    """The host holds one layer at a time, besides the arrays that the `digest` has yet to hash."""
    weights = Weights(load_shared(model, checkpoint, digest), [])
    for block, layers in enumerate(model.config.blocks):
        weights.layers.append(load_layer(model, checkpoint, block, digest))
        report_progress(f"Loading {label}", layers.stop, model.config.layers, "layer")
    return weights


def load_mtp_weights(
    head: ShardedConfig, checkpoint: Checkpoint, target: Weights, digest: "WeightDigest | None" = None
) -> Weights:
    """Its embedding and its output matrix are the target's own arrays."""
    tensors = checkpoint.read_mtp() | {"target_norm": np.asarray(target.shared["final_norm"])}
    borrowed = {name: target.shared[name] for name in inventory.tables(head)}
    shared = _place(head, inventory.shared(head), tensors, digest) | borrowed
    return Weights(shared, [_place(head, inventory.layer(head, 0), tensors, digest)])


def load_shared(model: ShardedConfig, checkpoint: Checkpoint, digest: "WeightDigest | None" = None) -> Named:
    return _place(model, inventory.shared(model), checkpoint.read_shared(), digest)


def load_layer(model: ShardedConfig, checkpoint: Checkpoint, block: int, digest: "WeightDigest | None" = None) -> Named:
    """An attention layer, with any recurrent layers before it."""
    layers = model.config.blocks[block]
    return _block(
        [_place(model, inventory.layer(model, index), checkpoint.read_layer(index), digest) for index in layers]
    )


def read_plain_layer(model: ShardedConfig, checkpoint: Checkpoint, index: int) -> dict[str, np.ndarray]:
    """On the host, as a lone device's layer takes them. Quantised matrices are widened, so all layers are alike."""
    assert model.devices.count == 1
    plain = dataclasses.replace(model, config=dataclasses.replace(model.config, schemes=None))
    tensors = {name: dequantised(tensor) for name, tensor in checkpoint.read_layer(index).items()}
    return {name: weight.cut(tensors, 0) for name, weight in inventory.layer(plain, index).items()}


def load_stream_weights(model: ShardedConfig, tensors: Mapping[str, np.ndarray]) -> Weights:
    """Its layers are the top ones, in which the streams run."""
    adapters = inventory.stream_adapters(model)
    layers = zip(*(tensors[name] for name in adapters), strict=True)
    placed = [_place(model, adapters, dict(zip(adapters, layer, strict=True))) for layer in layers]
    return Weights(_place(model, inventory.stream_ends(model), tensors), placed)


def _block(layers: list[Named]) -> Named:
    *recurrent, attention = layers
    return attention | {"recurrent": recurrent} if recurrent else attention


def _specs(model: ShardedConfig, weights: Inventory) -> Named:
    return jax.tree.map(partial(_spec, model), weights)


def _spec(model: ShardedConfig, weight: Weight) -> Any:
    if weight.scheme is None:
        return model.devices.spec(weight.shape, _dtype(model, weight), weight.split, weight.host)
    parts = packed_shapes(layout_of(model, weight.scheme, weight.shape))
    return jax.tree.map(lambda part: model.devices.spec(part.shape, part.dtype, split=0), parts)


def _dtype(model: ShardedConfig, weight: Weight) -> np.dtype:
    """AWQ folds scales into norms and biases, in float16. Those act on float32, so they need not be rounded."""
    holds_scales = model.config.schemes and len(weight.shape) == 1
    return jnp.dtype("float32" if weight.float32 or holds_scales else model.dtype)


def _place(model: ShardedConfig, weights: Inventory, tensors: Tensors, digest: "WeightDigest | None" = None) -> Named:
    """Each piece goes straight to its device: no device ever holds a whole matrix."""

    def piece(weight: Weight, index: int, device: jax.Device) -> Any:
        where = SingleDeviceSharding(device, memory_kind="pinned_host" if weight.host else "device")
        prepared = _prepared(model, weight, weight.cut(tensors, index))
        if digest:  # of this copy, since the file may change between two reads
            digest.add(prepared)
        return jax.device_put(prepared, where)

    def joined(spec: Spec, *pieces: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, list(pieces))

    def place(weight: Weight) -> Any:
        pieces = [piece(weight, index, device) for index, device in enumerate(model.devices.mesh.devices)]
        return jax.tree.map(joined, _spec(model, weight), *pieces)

    return jax.block_until_ready(jax.tree.map(place, weights))


def _prepared(model: ShardedConfig, weight: Weight, piece: Tensor) -> Any:
    """A copy, since the piece may lie in a mapped file. A CPU device adopts it as it is, with NumPy's huge pages."""
    if weight.scheme:
        assert isinstance(piece, QuantisedMatrix)
        return packed(model, piece)
    copy = aligned_empty(piece.shape, _dtype(model, weight))
    if isinstance(piece, QuantisedMatrix):
        for rows in row_blocks(piece.shape):
            copy[rows] = piece.rows(rows).dequantise()
    else:
        np.copyto(copy, piece, casting="unsafe")
    return copy
