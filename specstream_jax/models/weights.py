"""One description of each weight gives its shape, its sharding and how a device's piece is cut from a checkpoint."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from checkpoints_convert import Checkpoint
from checkpoints_convert.shapes import projections, stream_shapes
from checkpoints_convert.streams import split_projection
from pallas_kernels.runtime import Spec
from specstream_jax.core.progress import report_progress
from specstream_jax.models.sharded_config import ShardedConfig

Tensors = Mapping[str, np.ndarray]

_ALIGNMENT = 64  # bytes, as XLA wants


class Weights(NamedTuple):
    shared: dict[str, Array]
    layers: list[dict[str, Array]]


class _Weight(NamedTuple):
    shape: tuple[int, ...]  # on one device
    split: int | None
    cut: Callable[[Tensors, int], np.ndarray]  # from a checkpoint's tensors and the device's index


def shared_specs(model: ShardedConfig) -> dict[str, Spec]:
    return _specs(model, _shared(model))


def layer_specs(model: ShardedConfig) -> dict[str, Spec]:
    return _specs(model, _layer(model))


def stream_specs(model: ShardedConfig) -> tuple[dict[str, Spec], dict[str, Spec]]:
    """Of the streams' weights outside the layers, and of their adapters in each layer."""
    return _specs(model, _stream_ends(model)), _specs(model, _stream_adapters(model))


def weight_bytes(model: ShardedConfig) -> int:
    """On each device."""
    groups = [(_shared(model), 1), (_layer(model), model.config.layers)]
    if streams := model.config.streams:
        groups += [(_stream_ends(model), 1), (_stream_adapters(model), streams.layers)]
    size = sum(math.prod(weight.shape) * copies for group, copies in groups for weight in group.values())
    return size * jnp.dtype(model.dtype).itemsize


def load_weights(model: ShardedConfig, checkpoint: Checkpoint, label: str) -> Weights:
    weights = Weights(_place(model, _shared(model), checkpoint.read_shared()), [])
    for index in range(model.config.layers):
        weights.layers.append(_place(model, _layer(model), checkpoint.read_layer(index)))
        report_progress(f"Loading {label}", index + 1, model.config.layers, "layer")
    return weights


def load_stream_weights(model: ShardedConfig, tensors: Tensors) -> Weights:
    """Its layers are the top ones, in which the streams run."""
    adapters = _stream_adapters(model)
    layers = zip(*(tensors[name] for name in adapters), strict=True)
    placed = [_place(model, adapters, dict(zip(adapters, layer, strict=True))) for layer in layers]
    return Weights(_place(model, _stream_ends(model), tensors), placed)


def _place(model: ShardedConfig, weights: dict[str, _Weight], tensors: Tensors) -> dict[str, Array]:
    """Each piece goes straight to its device: no device ever holds a whole matrix."""
    placed = {}
    for name, spec in _specs(model, weights).items():
        pieces = [
            jax.device_put(_aligned_copy(weights[name].cut(tensors, index), spec.dtype), device)
            for index, device in enumerate(model.devices.mesh.devices)
        ]
        placed[name] = jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, pieces)
    return jax.block_until_ready(placed)


def _aligned_copy(piece: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A CPU device adopts it as it is, with NumPy's huge pages. The piece itself may lie in a mapped file."""
    size = piece.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(piece.shape)
    np.copyto(copy, piece, casting="unsafe")
    return copy


def _specs(model: ShardedConfig, weights: dict[str, _Weight]) -> dict[str, Spec]:
    return {name: model.devices.spec(weight.shape, model.dtype, weight.split) for name, weight in weights.items()}


def _whole(name: str, *shape: int) -> dict[str, _Weight]:
    return {name: _Weight(shape, None, lambda tensors, _: tensors[name])}


def _shared(model: ShardedConfig) -> dict[str, _Weight]:
    rows, hidden = model.vocab_size, model.config.hidden_size

    def table(name: str) -> dict[str, _Weight]:
        return {name: _Weight((rows, hidden), 0, lambda tensors, device: _piece(tensors[name], 0, device, rows))}

    return table("embedding") | _whole("final_norm", hidden) | ({} if model.config.tied_embeddings else table("head"))


def _layer(model: ShardedConfig) -> dict[str, _Weight]:
    config, inner = model.config, model.intermediate_size
    hidden, head_dim, experts = config.hidden_size, config.head_dim, (config.experts.count,) if config.experts else ()
    query_size, qkv_size = (model.kv_heads * heads * head_dim for heads in (model.group, model.group + 2))

    def qkv(suffix: str) -> Callable[[Tensors, int], np.ndarray]:
        def cut(tensors: Tensors, device: int) -> np.ndarray:
            query_heads, kv_heads = _heads(model, device)
            parts = (("q", query_heads), ("k", kv_heads), ("v", kv_heads))
            return np.concatenate([_pick(tensors[name + suffix], 0, heads, head_dim) for name, heads in parts])

        return cut

    def output(tensors: Tensors, device: int) -> np.ndarray:
        return _pick(tensors["o"], 1, _heads(model, device)[0], head_dim)

    def gate_up(tensors: Tensors, device: int) -> np.ndarray:
        return np.concatenate([_piece(tensors[name], -2, device, inner) for name in ("gate", "up")], -2)

    def down(tensors: Tensors, device: int) -> np.ndarray:
        return _piece(tensors["down"], -1, device, inner)

    weights = {
        "qkv": _Weight((qkv_size, hidden), 0, qkv("")),
        "output": _Weight((hidden, query_size), 1, output),
        "gate_up": _Weight((*experts, 2 * inner, hidden), len(experts), gate_up),
        "down": _Weight((*experts, hidden, inner), len(experts) + 1, down),
    }
    weights |= _whole("attention_norm", hidden) | _whole("mlp_norm", hidden)
    if config.qkv_bias:
        weights["qkv_bias"] = _Weight((qkv_size,), 0, qkv("_bias"))
    if config.qk_norm:
        weights |= _whole("q_norm", head_dim) | _whole("k_norm", head_dim)
    if config.experts:
        weights |= _whole("router", config.experts.count, hidden)
    return weights


def _stream_ends(model: ShardedConfig) -> dict[str, _Weight]:
    assert model.config.streams
    shapes = stream_shapes(model.config, model.config.streams)
    names = ("embeddings", "exit_a", "exit_b", "exit_gate")
    return {name: _whole(name, *shapes[name])[name] for name in names}


def _stream_adapters(model: ShardedConfig) -> dict[str, _Weight]:
    """Of an adapter's two factors, one is cut like its matrix and the other is whole."""
    config, matrices, adapters = model.config, _layer(model), dict[str, _Weight]()
    assert config.streams
    rank = config.streams.rank

    def cut(projection: str, side: str, tensors: Tensors, device: int) -> np.ndarray:
        factor = tensors[f"stream_{projection}_{side}"]
        return matrices[projection].cut(split_projection(config, projection, factor), device)

    for projection in projections(config):
        (outputs, inputs), split, name = matrices[projection].shape, matrices[projection].split, f"stream_{projection}"
        adapters |= _whole(f"{name}_a", rank, inputs) | _whole(f"{name}_b", outputs, rank)
        side = "a" if split else "b"
        adapters[f"{name}_{side}"] = _Weight(adapters[f"{name}_{side}"].shape, split, partial(cut, projection, side))
    return adapters


def _heads(model: ShardedConfig, device: int) -> tuple[list[int], list[int]]:
    """The checkpoint's query heads and KV heads that a device holds. A head past the last is padding."""
    config, full_group = model.config, model.config.query_heads // model.config.kv_heads
    query_heads, kv_heads = [], []
    for slot in range(device * model.kv_heads, (device + 1) * model.kv_heads):
        head, copy = divmod(slot, model.kv_copies)
        kv_heads.append(head)
        for member in range(copy * model.group, (copy + 1) * model.group):
            query_heads.append(head * full_group + member if member < full_group else config.query_heads)
    return query_heads, kv_heads


def _pick(tensor: np.ndarray, axis: int, pieces: list[int], size: int) -> np.ndarray:
    return np.concatenate([_piece(tensor, axis, index, size) for index in pieces], axis)


def _piece(tensor: np.ndarray, axis: int, index: int, size: int) -> np.ndarray:
    """The `index`-th run of `size` along an axis, with zeros past the tensor's end."""
    piece = np.moveaxis(tensor, axis, 0)[index * size : (index + 1) * size]
    if len(piece) < size:
        piece = np.concatenate([piece, np.zeros((size - len(piece), *piece.shape[1:]), piece.dtype)])
    return np.moveaxis(piece, 0, axis)
