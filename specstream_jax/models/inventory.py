"""The weights of each part of a model, and how devices share them."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np

from checkpoints_convert import Scheme, Tensor
from checkpoints_convert.shapes import projections, stream_shapes
from checkpoints_convert.streams import split_projection
from specstream_jax.models.cuts import Inventory, Runs, Tensors, Weight, by_inputs, by_outputs, cut_outputs, whole
from specstream_jax.models.heads import HeadShare
from specstream_jax.models.sharded_config import ShardedConfig


def shared(model: ShardedConfig) -> Inventory:
    """What the model itself holds outside its layers."""
    if model.is_mtp_head:
        return _mtp_ends(model)
    return tables(model) | whole("final_norm", model.config.hidden_size)


def tables(model: ShardedConfig) -> Inventory:
    config, schemes = model.config, model.config.shared_schemes()
    runs = Runs.even(model.devices.count, model.vocab_size)
    weights: Inventory = {}
    for name in ["embedding"] if config.tied_embeddings else ["embedding", "head"]:
        weights[name] = by_outputs({name: runs}, (), config.hidden_size, schemes)
    if model.host_embedding:  # Its rows are read as they are, and host memory has room to widen them.
        weights["embedding"] = dataclasses.replace(weights["embedding"], scheme=None, host=True)
    return weights


def layer(model: ShardedConfig, index: int) -> Inventory:
    """Of the checkpoint's layer of that index."""
    config = model.config
    schemes = config.layer_schemes(index)
    if config.layer_kinds[index] == "delta_net":
        return delta_net_layer(model, schemes)
    weights = attention_layer(model, schemes)
    if config.layers_without_rope:  # As data, so that layers with RoPE and without share their programs.
        rotates = np.array([index not in config.layers_without_rope])
        weights["rotates"] = Weight((1,), None, lambda *_: rotates)
    return weights


def attention_layer(model: ShardedConfig, schemes: Mapping[str, Scheme]) -> Inventory:
    config = model.config
    hidden = config.hidden_size
    keys = _leading_heads(model.attention_heads, config.head_dim)
    queries = _grouped_heads(model.attention_heads, config.head_dim)
    weights = {
        "qkv": by_outputs({"q": queries, "k": keys, "v": keys}, (), hidden, schemes),
        "output": by_inputs("o", queries, (hidden, config.query_heads * config.head_dim), schemes),
    }
    if config.gated_attention:
        weights["output_gate"] = by_outputs({"q_gate": queries}, (), hidden, schemes)
    if config.qkv_bias:
        biases = {"q_bias": queries, "k_bias": keys, "v_bias": keys}
        weights["qkv_bias"] = Weight((queries.length + 2 * keys.length,), 0, partial(cut_outputs, biases))
    if config.qk_norm:
        weights |= whole("q_norm", config.head_dim) | whole("k_norm", config.head_dim)
    return weights | whole("attention_norm", hidden) | _feed_forward(model, schemes)


def delta_net_layer(model: ShardedConfig, schemes: Mapping[str, Scheme]) -> Inventory:
    sizes = model.config.delta_net
    assert sizes
    hidden = model.config.hidden_size
    keys = _leading_heads(model.delta_net_heads, sizes.key_dim)
    values = _grouped_heads(model.delta_net_heads, sizes.value_dim)
    heads = _grouped_heads(model.delta_net_heads, 1)
    mixed = {"q": keys, "k": keys, "v": values}
    channels = 2 * keys.length + values.length

    def cut_conv(tensors: Tensors, device: int) -> Tensor:
        key_channels = sizes.key_heads * sizes.key_dim
        parts = np.split(np.asarray(tensors["conv"]), [key_channels, 2 * key_channels])
        piece = cut_outputs(mixed, dict(zip(mixed, parts, strict=True)), device)
        return np.asarray(piece).T

    weights = {
        "qkvz": by_outputs(mixed | {"z": values}, (), hidden, schemes),
        # Apart, since their few rows would spoil the alignment of the large matrix.
        "ab": by_outputs({"a": heads, "b": heads}, (), hidden, schemes),
        "conv": Weight((sizes.conv_size, channels), 1, cut_conv, float32=True),
        "output": by_inputs("o", values, (hidden, sizes.value_heads * sizes.value_dim), schemes),
    }
    weights |= whole("delta_norm", sizes.value_dim, float32=True)
    for name in ("a_log", "dt_bias"):
        weights[name] = Weight((heads.length,), 0, partial(cut_outputs, {name: heads}), float32=True)
    return weights | whole("attention_norm", hidden) | _feed_forward(model, schemes)


def stream_ends(model: ShardedConfig) -> Inventory:
    assert model.config.streams
    shapes = stream_shapes(model.config, model.config.streams)
    names = ("embeddings", "exit_a", "exit_b", "exit_gate")
    return {name: whole(name, *shapes[name])[name] for name in names}


def stream_adapters(model: ShardedConfig) -> Inventory:
    """Of an adapter's two factors, one is cut like its matrix would be if it were plain, and the other is whole."""
    config = model.config
    assert config.streams
    rank = config.streams.rank
    matrices = attention_layer(model, {})

    def cut(projection: str, side: str, tensors: Tensors, device: int) -> Tensor:
        factor = np.asarray(tensors[f"stream_{projection}_{side}"])
        return matrices[projection].cut(split_projection(config, projection, factor), device)

    adapters: Inventory = {}
    for projection in projections(config):
        outputs, inputs = matrices[projection].shape
        split = matrices[projection].split
        name = f"stream_{projection}"
        adapters |= whole(f"{name}_a", rank, inputs) | whole(f"{name}_b", outputs, rank)
        side = "a" if split else "b"
        adapters[f"{name}_{side}"] = Weight(adapters[f"{name}_{side}"].shape, split, partial(cut, projection, side))
    return adapters


def _mtp_ends(model: ShardedConfig) -> Inventory:
    hidden = model.config.hidden_size
    outputs = Runs.even(model.devices.count, model.share(hidden))
    weights = {"fc": by_outputs({"fc": outputs}, (), 2 * hidden, {})}
    for name in ("target_norm", "embedding_norm", "hidden_norm", "final_norm"):
        weights |= whole(name, hidden, float32=True)
    return weights


def _feed_forward(model: ShardedConfig, schemes: Mapping[str, Scheme]) -> Inventory:
    config = model.config
    hidden = config.hidden_size

    def mlp(prefix: str, experts: tuple[int, ...], size: int, share: int) -> Inventory:
        inner = Runs.even(model.devices.count, share)
        return {
            f"{prefix}gate_up": by_outputs({f"{prefix}gate": inner, f"{prefix}up": inner}, experts, hidden, schemes),
            f"{prefix}down": by_inputs(f"{prefix}down", inner, (*experts, hidden, size), schemes),
        }

    experts = (config.experts.count,) if config.experts else ()
    weights = whole("mlp_norm", hidden) | mlp("", experts, config.intermediate_size, model.intermediate_size)
    if config.experts:
        weights |= whole("router", config.experts.count, hidden)
    if config.experts and config.experts.shared_size:
        weights |= mlp("shared_", (), config.experts.shared_size, model.shared_expert_size)
        weights |= whole("shared_router", 1, hidden)
    return weights


def _leading_heads(share: HeadShare, size: int) -> Runs:
    return Runs([share.leaders_on(device) for device in range(share.devices)], size).merged()


def _grouped_heads(share: HeadShare, size: int) -> Runs:
    return Runs([share.members_on(device) for device in range(share.devices)], size).merged()
