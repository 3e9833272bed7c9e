"""The engine's layers over one whole sequence, with attention and the recurrence written as their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import choose_backend
from pallas_kernels.runtime import Program
from specstream_jax.models import DecoderLayer, MtpInput, Vocabulary, layer_specs, recurrent_layers, shared_specs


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
    matmuls = choose_backend("xla", "cpu").grouped_matmul

    def block(weights, hidden):
        for recurrent in recurrent_layers(model, weights, matmuls):
            inputs = recurrent.before_recurrence(hidden)
            outputs = _delta_rule(model.delta_net, recurrent.convolution, inputs)
            hidden = recurrent.after_recurrence(hidden, outputs, inputs.gate)
        layer = DecoderLayer(model, weights, matmuls)
        return layer.after_attention(hidden, _attend(*layer.before_attention(hidden, jnp.arange(rows))))

    hidden = _hidden_spec(model, rows)
    return Program("block", model.devices, block, (layer_specs(model, model.forms.index(form)), hidden), hidden)


def _attend(queries, kv):
    scores = jnp.einsum("hqgd,khd->hgqk", queries, kv[:, 0]) * queries.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(len(kv), dtype=bool), scores, -jnp.inf))
    return jnp.einsum("hgqk,khd->hqgd", shares, kv[:, 1])


def _delta_rule(sizes, convolution, inputs):
    rows = len(inputs.mixed)
    padded = jnp.pad(inputs.mixed, ((len(convolution) - 1, 0), (0, 0)))
    mixed = jax.nn.silu(sum(padded[tap : tap + rows] * convolution[tap] for tap in range(len(convolution))))
    queries, keys, values = jnp.split(mixed, np.array([1, 2]) * sizes.key_heads * sizes.key_dim, 1)

    def unit(x):
        heads = x.reshape(rows, sizes.key_heads, -1).repeat(sizes.value_heads // sizes.key_heads, 1)
        return heads * lax.rsqrt(jnp.sum(heads**2, -1, keepdims=True) + 1e-6)

    def step(state, token):
        query, key, value, log_decay, beta = token
        state *= jnp.exp(log_decay)[:, None, None]
        update = beta[:, None] * (value - jnp.einsum("hkv,hk->hv", state, key))
        state += key[:, :, None] * update[:, None]
        return state, jnp.einsum("hkv,hk->hv", state, query)

    values = values.reshape(rows, sizes.value_heads, -1)
    tokens = (unit(queries) * sizes.key_dim**-0.5, unit(keys), values, inputs.log_decay, inputs.beta)
    return lax.scan(step, jnp.zeros((sizes.value_heads, sizes.key_dim, sizes.value_dim)), tokens)[1]
