"""A whole model as one Flax module, made of the layers that the engine runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from checkpoints_convert import ModelConfig
from specstream_jax.core import checks
from specstream_jax.models.decoder import DecoderLayer, Vocabulary
from specstream_jax.models.delta_net import DeltaNetLayer, recurrent_layers
from specstream_jax.models.sequences import Sequences, grouped_matmul, through_layer
from specstream_jax.models.sharded_config import ShardedConfig
from specstream_jax.models.weights import Weights

Ids = Int[Array, "batch length"]
Logits = Float[Array, "batch length vocab"]

# Layers of one form share a trace and a program. A gradient keeps only each layer's input.
_through_layer = jax.jit(jax.checkpoint(through_layer))


class LanguageModel(nnx.Module):
    """From token ids to logits, with no KV cache.

    The weights are `nnx.Param`s under `vocabulary` and `layers`, and `nnx.state(model, nnx.Param)` lists them.
    Matrices are [outputs, inputs]. Quantised ones stay packed and are no Params, but gradients pass through them.
    """

    def __init__(self, model: ShardedConfig, weights: Weights) -> None:
        layers: list[DecoderLayer | DeltaNetLayer] = []
        for block in weights.layers:
            layers += [*recurrent_layers(model, block, grouped_matmul), DecoderLayer(model, block, grouped_matmul)]
        self.model = model
        self.vocabulary = Vocabulary(model, weights.shared)
        self.layers = nnx.List(layers)

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    def __call__(self, ids: Any, *, mask: Any = None, hidden_states: bool = False) -> Any:
        """Float32 logits of [batch, length, vocab], for `ids` of [batch, length].

        Padding on the right needs no mask, and may be any token. Elsewhere it needs a `mask`, with 1 for each token
        and 0 for padding. What is returned for padding means nothing.

        With `hidden_states`, it returns the logits and an array of [layers + 1, batch, length, hidden]: the
        embeddings, then each layer's output, all before the final norm.

        An id outside the vocabulary raises ValueError. Under `jax.jit`, where nothing can, it gives NaN.
        """
        ids, mask = self._checked(ids, mask)
        hidden, places = _start(self.vocabulary, ids, mask)
        states = [hidden]
        for layer in self.layers:
            hidden = _through_layer(layer, hidden)
            if hidden_states:
                states.append(hidden)
        logits = _logits(self.vocabulary, _moved(hidden, places))
        return (logits, jnp.stack([_moved(state, places) for state in states])) if hidden_states else logits

    def _checked(self, ids: Any, mask: Any) -> tuple[Ids, Bool[Array, "batch length"] | None]:
        wanted = "whole numbers of shape [batch, length], such as [[1, 2, 3]], with shorter rows padded"
        array = _as_array("ids", ids, wanted)
        if array.ndim != 2 or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
            raise checks.invalid("ids", ids, wanted)
        if array.shape[1] > self.model.max_context:
            raise ValueError(
                f"The rows have {array.shape[1]} tokens, and max_context is {self.model.max_context}. "
                "Shorten them, or give load_model a larger max_context."
            )
        if mask is not None:
            wanted = f"ones and zeros in the shape of ids, {list(array.shape)}"
            given = _as_array("mask", mask, wanted)
            if given.shape != array.shape or (_is_known(given) and not np.isin(given, (0, 1)).all()):
                raise checks.invalid("mask", mask, wanted)
            mask = given != 0
        if _is_known(array) and _is_known(mask):
            tokens = np.asarray(array) if mask is None else np.asarray(array)[np.asarray(mask)]
            for token in (tokens.min(initial=0), tokens.max(initial=0)):
                checks.integer("Each of ids", int(token), 0, self.config.vocab_size - 1)
        return array.astype(np.int32), mask


def _as_array(name: str, value: Any, wanted: str) -> Any:
    """A list stays on the host, where its values can be checked even under `jax.jit`."""
    try:
        return np.asarray(value) if all(map(_is_known, jax.tree.leaves(value))) else jnp.asarray(value)
    except (ValueError, TypeError):
        raise checks.invalid(name, value, wanted) from None


def _is_known(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer)


@jax.jit
def _start(vocabulary: Vocabulary, ids: Ids, mask: Bool[Array, "batch length"] | None) -> tuple[Sequences, Ids | None]:
    """With the place that each token moved to. Padding moves to the end, where no kind of layer lets a token see it."""
    places = None
    if mask is not None:
        order = jnp.argsort(~mask, axis=1, stable=True)
        ids, places = jnp.take_along_axis(jnp.where(mask, ids, 0), order, 1), jnp.argsort(order, axis=1)
    embedded = vocabulary.embed(ids.ravel()).reshape(*ids.shape, -1)
    exists = (ids >= 0) & (ids < vocabulary.model.config.vocab_size)
    return jnp.where(exists[..., None], embedded, jnp.nan), places


def _moved(hidden: Sequences, places: Ids | None) -> Sequences:
    return hidden if places is None else jnp.take_along_axis(hidden, places[..., None], 1)


@jax.jit
def _logits(vocabulary: Vocabulary, hidden: Sequences) -> Logits:
    return vocabulary.logits(lax.collapse(hidden, 0, 2)).reshape(*hidden.shape[:2], -1)
