"""The config and the weights, as read, hold all it takes to reproduce each family's reference code."""

import json

import numpy as np
import pytest

from checkpoints_convert import dequantised, open_checkpoint
from tests.checkpoints_convert.folders import HYBRIDS, LLAMA_SHAPED, NAMES, QUANTISED, TINY


def frequencies(config, max_context):
    rope, d = config.rope, config.rotary_dim
    theta, pairs = rope.theta, np.arange(d // 2)
    if rope.kind == "dynamic":
        theta *= (rope.factor * max_context / rope.original_length - rope.factor + 1) ** (d / (d - 2))
    plain = theta ** (-2 * pairs / d)
    slowed = float(rope.kind == "linear")
    if rope.kind == "llama3":
        turns = rope.original_length * plain / (2 * np.pi)
        slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    if rope.kind == "yarn":
        turns = np.array([rope.beta_fast, rope.beta_slow])
        low, high = d / 2 * np.log(rope.original_length / (2 * np.pi * turns)) / np.log(theta)
        slowed = np.interp(pairs, [max(np.floor(low), 0), np.ceil(high)], [0, 1])
    return plain * (1 - slowed + slowed / rope.factor)


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def unit_rms(config, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps)


def norm(config, x, scale):
    return unit_rms(config, x) * (scale + config.zero_centred_norms)


def rotated(x, turn):
    half = turn.shape[-1]
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], -1)


def attention(config, w, x, turn):
    q, k, v = ((x @ w[n].T + w.get(f"{n}_bias", 0)).reshape(len(x), -1, config.head_dim).swapaxes(0, 1) for n in "qkv")
    if config.qk_norm:
        q, k = norm(config, q, w["q_norm"]), norm(config, k, w["k_norm"])
    if turn is not None:
        q, k = rotated(q, turn), rotated(k, turn)
    k, v = (y.repeat(config.query_heads // config.kv_heads, 0) for y in (k, v))
    scores = q @ k.mT * config.attention_scale
    mixed = (softmax(np.where(np.tri(len(x)), scores, -np.inf)) @ v).swapaxes(0, 1).reshape(len(x), -1)
    if config.gated_attention:
        mixed *= sigmoid(x @ w["q_gate"].T)
    return mixed @ w["o"].T


def delta_net(config, w, x):
    sizes = config.delta_net
    padded = np.pad(x @ np.concatenate([w[name] for name in "qkv"]).T, [(sizes.conv_size - 1, 0), (0, 0)])
    mixed = silu(sum(w["conv"][:, tap] * padded[tap : tap + len(x)] for tap in range(sizes.conv_size)))
    q, k, v = np.split(mixed, [len(w["q"]), 2 * len(w["q"])], -1)
    q, k = (y.reshape(len(x), -1, sizes.key_dim).repeat(sizes.value_heads // sizes.key_heads, 1) for y in (q, k))
    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    v = v.reshape(len(x), -1, sizes.value_dim)
    beta = sigmoid(x @ w["b"].T)
    decay = np.exp(-np.exp(w["a_log"]) * np.logaddexp(0, x @ w["a"].T + w["dt_bias"]))
    state = np.zeros((sizes.value_heads, sizes.key_dim, sizes.value_dim))
    outputs = np.empty_like(v)
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        update = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * update[:, None]
        outputs[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(sizes.key_dim)
    normed = unit_rms(config, outputs) * w["delta_norm"]
    return (normed.reshape(len(x), -1) * silu(x @ w["z"].T)) @ w["o"].T


def swiglu(w, x, prefix=""):
    return (silu(x @ w[prefix + "gate"].mT) * (x @ w[prefix + "up"].mT)) @ w[prefix + "down"].mT


def mlp(config, w, x):
    if not config.experts:
        return swiglu(w, x)
    shares = softmax(x @ w["router"].T)
    shares *= shares >= np.sort(shares)[:, [-config.experts.per_token]]
    if config.experts.normalize:
        shares /= shares.sum(-1, keepdims=True)
    y = np.einsum("te,eth->th", shares, swiglu(w, x))
    if config.experts.shared_size:
        y += sigmoid(x @ w["shared_router"].T) * swiglu(w, x, "shared_")
    return y


def widened(tensors):
    return {name: dequantised(array).astype(float) for name, array in tensors.items()}


def layer(config, index, w, x, max_context):
    turn = config.rope.attention_factor * np.exp(1j * np.outer(range(len(x)), frequencies(config, max_context)))
    normed = norm(config, x, w["attention_norm"])
    if config.layer_kinds[index] == "delta_net":
        mixed = delta_net(config, w, normed)
    else:
        mixed = attention(config, w, normed, None if index in config.layers_without_rope else turn)
    x = x + config.multipliers.residual * mixed
    return x + config.multipliers.residual * mlp(config, w, norm(config, x, w["mlp_norm"]))


def hidden_states(checkpoint, ids, max_context):
    config = checkpoint.config
    shared = widened(checkpoint.read_shared())
    x = shared["embedding"][ids] * config.multipliers.embedding
    for index in range(config.layers):
        x = layer(config, index, widened(checkpoint.read_layer(index)), x, max_context)
    return norm(config, x, shared["final_norm"])


def logprobs_of(checkpoint, hidden):
    shared = widened(checkpoint.read_shared())
    return np.log(softmax(hidden @ shared.get("head", shared["embedding"]).T * checkpoint.config.multipliers.logits))


def logprobs(checkpoint, ids, max_context):
    return logprobs_of(checkpoint, hidden_states(checkpoint, ids, max_context))


@pytest.mark.parametrize("name", NAMES + LLAMA_SHAPED + HYBRIDS + QUANTISED)
def test_a_plain_decoder_gives_the_reference_outputs(name):
    checkpoint = open_checkpoint(TINY / name)
    expected = json.loads((TINY / name / "expected.json").read_text())
    ids = expected["prompt_ids"] + expected["greedy_ids"][:-1]
    found = logprobs(checkpoint, ids, expected.get("max_context", checkpoint.config.context_length))[-24:]
    assert found.argmax(-1).tolist() == expected["greedy_ids"]
    np.testing.assert_allclose(found.max(-1), expected["greedy_logprobs"], atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_head_gives_the_reference_outputs(name):
    checkpoint = open_checkpoint(TINY / name)
    config = checkpoint.config.mtp_config()
    expected = json.loads((TINY / name / "expected.json").read_text())
    ids = expected["prompt_ids"] + expected["greedy_ids"][:1]
    w = widened(checkpoint.read_mtp())
    embedded = norm(config, widened(checkpoint.read_shared())["embedding"][ids[1:]], w["embedding_norm"])
    hidden = norm(config, hidden_states(checkpoint, ids[:-1], config.context_length), w["hidden_norm"])
    x = layer(config, 0, w, np.concatenate([embedded, hidden], -1) @ w["fc"].T, config.context_length)
    found = logprobs_of(checkpoint, norm(config, x, w["final_norm"]))[-16:]
    assert found.argmax(-1).tolist() == expected["mtp_greedy_ids"]
    np.testing.assert_allclose(found.max(-1), expected["mtp_logprobs"], atol=2e-4)
