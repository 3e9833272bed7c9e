"""The engine's layers over one whole sequence, on any number of devices."""

import functools

import numpy as np

from pallas_kernels.runtime import Program
from specstream_jax.models import DecoderLayer, MtpInput, Vocabulary, layer_specs, recurrent_layers, shared_specs
from specstream_jax.models.sequences import grouped_matmul, through_layer


def hidden_states(model, weights, tokens):
    """Before the final norm."""
    tokens = np.array(tokens, np.int32)
    return through_blocks(model, weights, _embedding(model, len(tokens))(weights.shared, tokens))


def mtp_hidden_states(head, weights, following, hidden, from_target=True):
    rows = len(following)
    started = _mtp_input(head, rows)(weights.shared, np.array(following, np.int32), hidden, np.full(rows, from_target))
    return through_blocks(head, weights, started)


def through_blocks(model, weights, hidden):
    for form, block in zip(model.forms, weights.layers, strict=True):
        hidden = _block(model, form, len(hidden))(block, hidden)
    return hidden


def log_probabilities(model, weights, hidden):
    logits = np.asarray(_head(model, len(hidden))(weights.shared, hidden), np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _hidden_spec(model, rows):
    return model.devices.spec((rows, model.config.hidden_size), "float32")


@functools.cache
def _embedding(model, rows):
    def embed(shared, tokens):
        return Vocabulary(model, shared).embed(tokens)

    arguments = (shared_specs(model), model.devices.spec((rows,), "int32"))
    return Program("embedding", model.devices, embed, arguments, _hidden_spec(model, rows))


@functools.cache
def _mtp_input(head, rows):
    def start(shared, *inputs):
        return MtpInput(head, shared)(*inputs)

    spec, hidden = head.devices.spec, _hidden_spec(head, rows)
    arguments = (shared_specs(head), spec((rows,), "int32"), hidden, spec((rows,), "bool"))
    return Program("MTP input", head.devices, start, arguments, hidden)


@functools.cache
def _head(model, rows):
    def head(shared, hidden):
        return Vocabulary(model, shared).logits(hidden)

    logits = model.devices.spec((rows, model.config.vocab_size), "float32")
    return Program("head", model.devices, head, (shared_specs(model), _hidden_spec(model, rows)), logits)


@functools.cache
def _block(model, form, rows):
    def block(weights, hidden):
        for layer in (*recurrent_layers(model, weights, grouped_matmul), DecoderLayer(model, weights, grouped_matmul)):
            [hidden] = through_layer(layer, hidden[None])
        return hidden

    hidden = _hidden_spec(model, rows)
    return Program("block", model.devices, block, (layer_specs(model, model.forms.index(form)), hidden), hidden)
