"""The layers alone, with no cache and no kernel, against their reference code's float32 output."""

import dataclasses

import jax
import numpy as np
import pytest

from checkpoints_convert import DeltaNet, Experts, Schemes, open_checkpoint
from checkpoints_convert.random_weights import RandomWeights
from checkpoints_convert.shapes import MATRICES, layer_shapes
from pallas_kernels.runtime import Devices
from specstream_jax.models import (
    ShardedConfig,
    host_weight_bytes,
    load_mtp_weights,
    load_weights,
    mtp_model,
    weight_bytes,
)
from tests import tiny
from tests.specstream_jax.models.random_models import AWQ, DESC_ACT, FP8, Q8_0, widened
from tests.specstream_jax.models.whole_sequence import hidden_states, log_probabilities, mtp_hidden_states

SLOW = pytest.mark.slow


def loaded(checkpoint, devices, **fields):
    model = ShardedConfig(checkpoint.config, Devices.first(devices), "float32", 1024, **fields)
    return model, load_weights(model, checkpoint, "the model")


def assert_best(found, tokens, logprobs):
    assert found.argmax(-1).tolist() == tokens
    np.testing.assert_allclose(found.max(-1), logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "devices"),
    [("qwen3_5", 1), pytest.param("qwen3_5_moe", 2, marks=SLOW)],
)
def test_a_hybrid_and_its_mtp_head(name, devices):
    checkpoint, expected = open_checkpoint(tiny.TINY / name), tiny.expected(name)
    tokens = expected["prompt_ids"] + expected["greedy_ids"]
    prompt = len(expected["prompt_ids"])
    model, weights = loaded(checkpoint, devices)
    hidden = hidden_states(model, weights, tokens[:-1])
    found = log_probabilities(model, weights, hidden)
    assert_best(found[prompt - 1 :], expected["greedy_ids"], expected["greedy_logprobs"])

    head = mtp_model(model)
    own = load_mtp_weights(head, checkpoint, weights)
    found = log_probabilities(head, own, mtp_hidden_states(head, own, tokens[1:], hidden))
    recorded = slice(prompt - len(expected["mtp_greedy_ids"]), prompt)
    assert_best(found[recorded], expected["mtp_greedy_ids"], expected["mtp_logprobs"])


def test_a_deeper_draft_starts_from_the_heads_own_final_norm():
    checkpoint, tokens = open_checkpoint(tiny.TINY / "qwen3_5"), tiny.random_prompt(173)
    model, weights = loaded(checkpoint, 1)
    head = mtp_model(model)
    own = load_mtp_weights(head, checkpoint, weights)
    hidden = hidden_states(model, weights, tokens)
    deeper = mtp_hidden_states(head, own, tokens, hidden, from_target=False)
    assert not np.allclose(deeper, mtp_hidden_states(head, own, tokens, hidden), atol=1e-2)
    alike = own._replace(shared=own.shared | {"target_norm": own.shared["final_norm"]})
    np.testing.assert_array_equal(deeper, mtp_hidden_states(head, alike, tokens, hidden))


def test_the_mtp_head_borrows_its_targets_tables_and_counts_only_the_rest():
    checkpoint = open_checkpoint(tiny.TINY / "qwen3_5_moe")
    model, weights = loaded(checkpoint, 2, host_embedding=True)
    head = mtp_model(model)
    own = load_mtp_weights(head, checkpoint, weights)
    for name in ("embedding", "head"):
        assert own.shared.pop(name) is weights.shared[name]
    assert weight_bytes(head) == sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(own))
    assert host_weight_bytes(head) == 0 < host_weight_bytes(model)


def random_hybrid(scheme, others, **sizes):
    """Two unlike blocks, the second with no recurrent layer. A matrix that `others` gives as None is plain."""
    base = open_checkpoint(tiny.TINY / "qwen3_5_moe")
    shape = {
        "layers": 3,
        "layer_pattern": ("delta_net", "attention", "attention"),
        "hidden_size": 128,
        "intermediate_size": 128,
        "experts": Experts(4, 2, True, shared_size=256),
        "delta_net": DeltaNet(key_heads=2, value_heads=6, key_dim=16, value_dim=64, conv_size=4),
        "has_mtp": False,
    }
    config = dataclasses.replace(base.config, **shape | sizes)
    chosen = {name: each for name, each in (dict.fromkeys(MATRICES, scheme) | others).items() if each}
    layers = [{name: chosen[name] for name in layer_shapes(config, index) if name in chosen} for index in range(3)]
    config = dataclasses.replace(config, schemes=Schemes.of({}, layers))
    return dataclasses.replace(base, config=config, weights=RandomWeights(config, seed=0))


@SLOW
@pytest.mark.parametrize(
    ("devices", "scheme", "others", "sizes"),
    [
        pytest.param(4, DESC_ACT, {}, {"experts": None}, id="desc_act, and a key head's three values on two devices"),
        pytest.param(3, AWQ, {"z": Q8_0, "q_gate": FP8, "shared_up": None}, {}, id="mixed, and a device of padding"),
    ],
)
def test_a_quantised_hybrid_on_several_devices_equals_its_plain_twin_on_one(devices, scheme, others, sizes):
    checkpoint, tokens = random_hybrid(scheme, others, **sizes), tiny.random_prompt(8)
    model, weights = loaded(checkpoint, devices)
    assert model.blocks == (range(1), range(1, 1)) and model.forms == (0, 1)
    assert weight_bytes(model) == sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(weights))
    wanted = hidden_states(*loaded(widened(checkpoint), 1), tokens)
    np.testing.assert_allclose(hidden_states(model, weights, tokens), wanted, atol=1e-4)


def test_layers_without_rope_share_the_others_programs():
    config = dataclasses.replace(open_checkpoint(tiny.TINY / "qwen3").config, layers_without_rope=frozenset({1}))
    assert ShardedConfig(config, Devices.first(1), "float32", 64).is_uniform
