"""Random weights of a large model, made on the device. The host would take longer over them than a check does."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert import Checkpoint
from specstream_jax.models import ShardedConfig, Weights, layer_specs, load_layer, load_shared, shared_specs
from specstream_jax.models.weights import Named


def draw_weights(model: ShardedConfig, checkpoint: Checkpoint, label: str) -> Weights:
    """Every block has arrays of its own. Quantised ones are copies of the checkpoint's first block of their form."""
    config = model.config
    # First, while the device has room for a table on its way to host memory.
    shared = load_shared(model, checkpoint) if config.shared_schemes() else _draw(shared_specs(model), 0)
    packed: dict[int, Named] = {}
    layers = []
    for index, form in enumerate(model.forms):
        if not any(map(config.layer_schemes, config.blocks[index])):
            layers.append(_draw(layer_specs(model, index), 1 + index))
        elif form in packed:
            layers.append(jax.device_put(packed[form], may_alias=False))
        else:
            packed[form] = load_layer(model, checkpoint, index)
            layers.append(packed[form])
    return jax.block_until_ready(Weights(shared, layers))


def _draw(specs: Named, seed: int) -> Named:
    leaves, tree = jax.tree.flatten(specs)
    return tree.unflatten(
        jax.device_put(_random(len(leaves) * seed + index, spec.shape, spec.dtype), spec.sharding)
        for index, spec in enumerate(leaves)
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """A matrix keeps the scale of its input, and a norm's weights are ones."""
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    bound = math.sqrt(3 / shape[-1])
    return jax.random.uniform(jax.random.key(seed), shape, dtype, -bound, bound)
