"""The forward pass of training, on one pack: the engine's own layers, with attention that can be differentiated."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from checkpoints_convert import Checkpoint, dequantised
from specstream_jax.core.progress import report_progress
from specstream_jax.models import DecoderLayer, ShardedConfig, StreamEnds, Vocabulary, read_plain_layer
from specstream_jax.models.sequences import attend, grouped_matmul, masked_scores
from specstream_jax.training.batches import Pack

Tensors = Mapping[str, Any]  # arrays, on the host or the devices

_MOST_KEPT_VALUES = 1 << 28  # of a pack's matrix products; with more, they are computed again for the gradient


class Frozen(NamedTuple):
    """The base model. The layers below the streams and those with them are each stacked."""

    shared: Tensors
    lower: Tensors
    upper: Tensors


class Outputs(NamedTuple):
    """At each site, ready for the head."""

    main: Float[Array, "sites hidden"]
    streams: Float[Array, "sites streams hidden"]
    early: Float[Array, "sites hidden"]


def read_frozen(model: ShardedConfig, checkpoint: Checkpoint) -> Frozen:
    """Quantised matrices are widened, so that all layers are alike and can be stacked."""
    config, dtype, stacks = model.config, jnp.dtype(model.dtype), dict[str, np.ndarray]()
    assert config.streams
    for index in range(config.layers):
        for name, tensor in read_plain_layer(model, checkpoint, index).items():
            if name not in stacks:
                stacks[name] = np.empty((config.layers, *tensor.shape), dtype)
            stacks[name][index] = tensor
        report_progress("Loading the model", index + 1, config.layers, "layer")
    shared = {name: dequantised(tensor).astype(dtype) for name, tensor in checkpoint.read_shared().items()}
    return Frozen(shared, *_split(stacks, config.streams.layers))


def forward(model: ShardedConfig, frozen: Frozen, learned: Tensors, pack: Pack) -> Outputs:
    """With no adapters of the main stream in `learned`, nothing of it is differentiated."""
    assert model.config.streams
    count, vocabulary = model.config.streams.count, Vocabulary(model, frozen.shared)
    ends, visible = StreamEnds(vocabulary, learned), _ancestors(pack)
    lower, upper = _split(_of_kind(learned, "main_"), model.config.streams.layers)
    numbers, sites = jnp.tile(jnp.arange(1, count + 1), len(pack.sites)), jnp.repeat(pack.sites, count)

    main_layer = partial(_main_layer, model, pack)

    def stream_layer(hidden: Array, inputs: tuple[Tensors, Array]) -> tuple[Array, None]:
        layer = DecoderLayer(model, inputs[0], grouped_matmul)
        queries, kv = layer.before_attention(hidden, pack.positions[sites] + numbers)
        return layer.after_attention(hidden, _attend_streams(queries, inputs[1], visible[pack.sites], kv)), None

    rows, config = len(pack.tokens), model.config
    row_values = 3 * config.intermediate_size + 10 * config.hidden_size + 2 * config.query_heads * rows
    kept = jax.checkpoint_policies.dots_saveable if config.layers * rows * row_values < _MOST_KEPT_VALUES else None
    keeping = partial(jax.checkpoint, policy=kept, prevent_cse=False)
    below, _ = lax.scan(keeping(main_layer), vocabulary.embed(pack.tokens), {**frozen.lower, **lower})
    main, kv = lax.scan(keeping(main_layer), below, {**frozen.upper, **upper})
    adapted = {**frozen.upper, **upper, **_of_kind(learned, "stream_")}
    streams, _ = lax.scan(keeping(stream_layer), ends.start(below[sites], numbers), (adapted, kv))
    return Outputs(
        vocabulary.norm(main[pack.sites]),
        vocabulary.norm(streams).reshape(len(pack.sites), count, -1),
        ends.exit_early(lax.stop_gradient(below[pack.sites])),  # the model owes its pruner nothing
    )


def insertion_size(model: ShardedConfig, frozen: Frozen, pack: Pack) -> Float[Array, ""]:
    """The typical root mean square of the hidden state from which streams start."""
    below, _ = lax.scan(
        partial(_main_layer, model, pack), Vocabulary(model, frozen.shared).embed(pack.tokens), frozen.lower
    )
    sizes = jnp.sqrt(jnp.mean(below[pack.sites] ** 2, -1))
    return jnp.nanmedian(jnp.where(pack.targets[:, 0] >= 0, sizes, jnp.nan))


def _main_layer(model: ShardedConfig, pack: Pack, hidden: Array, weights: Tensors) -> tuple[Array, Array]:
    layer = DecoderLayer(model, weights, grouped_matmul)
    queries, kv = layer.before_attention(hidden, pack.positions)
    return layer.after_attention(hidden, attend(queries, kv, _ancestors(pack))), kv


def _of_kind(learned: Tensors, prefix: str) -> Tensors:
    return {name: tensor for name, tensor in learned.items() if name.startswith(prefix)}


def _split(stacks: Mapping, top: int) -> tuple[Tensors, Tensors]:
    lower, upper = ({name: stack[part] for name, stack in stacks.items()} for part in (np.s_[:-top], np.s_[-top:]))
    return lower, upper


def _ancestors(pack: Pack) -> Bool[Array, "rows rows"]:
    return (pack.enter <= pack.enter[:, None]) & (pack.enter[:, None] < pack.leave)


def _attend_streams(
    queries: Float[Array, "kv_heads sites*streams group head_dim"],
    main: Float[Array, "rows 2 kv_heads head_dim"],
    visible: Bool[Array, "sites rows"],
    own: Float[Array, "sites*streams 2 kv_heads head_dim"],
) -> Float[Array, "kv_heads sites*streams group head_dim"]:
    """A stream sees the main stream as far as its site, and its site's streams as far as itself."""
    own, shape = own.reshape(len(visible), -1, *own.shape[1:]), queries.shape
    queries = queries.reshape(shape[0], *own.shape[:2], *shape[2:])
    to_main = masked_scores("hsjgd,khd->hsjgk", queries, main[:, 0], visible[:, None, None])
    to_own = masked_scores("hsjgd,skhd->hsjgk", queries, own[:, :, 0], jnp.tri(own.shape[1], dtype=bool)[:, None])
    weights = jax.nn.softmax(jnp.concatenate([to_main, to_own], -1)).astype(main.dtype)
    attended = jnp.einsum("hsjgk,khd->hsjgd", weights[..., : len(main)], main[:, 1])
    attended += jnp.einsum("hsjgk,skhd->hsjgd", weights[..., len(main) :], own[:, :, 1])
    return attended.reshape(shape).astype(jnp.float32)
