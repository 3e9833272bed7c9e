"""`load_model` against the reference code's float32 output, and its gradients against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specstream_jax import load_model
from specstream_jax.models import matmul, sequences
from tests import tiny

SLOW = pytest.mark.slow
QUICK = {"qwen3", "qwen3_5"}


def loaded(name, **options):
    return load_model(tiny.TINY / name, "float32", **options)


def assert_matches(logits, expected):
    found = np.asarray(logits, np.float64)[len(expected["prompt_ids"]) - 1 :]
    assert found.argmax(-1).tolist() == expected["greedy_ids"]
    np.testing.assert_allclose(found.max(-1) - np.logaddexp.reduce(found, -1), expected["greedy_logprobs"], atol=1e-3)


def recorded_ids(expected):
    return expected["prompt_ids"] + expected["greedy_ids"][:-1]


@pytest.mark.parametrize(
    "name", [pytest.param(each.name, marks=[SLOW] * (each.name not in QUICK)) for each in sorted(tiny.TINY.iterdir())]
)
def test_every_checkpoint(name):
    expected = tiny.expected(name)
    [logits] = loaded(name, max_context=expected.get("max_context"))([recorded_ids(expected)])
    assert_matches(logits, expected)


@SLOW
def test_a_converted_checkpoint():
    expected = tiny.expected("qwen3_moe")
    assert_matches(load_model(tiny.TINY.parent / "converted_v1", jnp.float32)([recorded_ids(expected)])[0], expected)


@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen3_5", marks=SLOW)])
def test_padding_on_either_side_of_a_batch_longer_than_a_block(name):
    model, expected = loaded(name), tiny.expected(name)
    ids = recorded_ids(expected)
    padding = [-100] * (301 - len(ids))
    batch = np.array([ids + padding, padding + ids])
    logits, hidden = model(batch, mask=batch >= 0, hidden_states=True)
    logits, hidden = np.asarray(logits), np.asarray(hidden)
    assert_matches(logits[0, : len(ids)], expected)
    assert_matches(logits[1, len(padding) :], expected)
    assert hidden.shape == (model.config.layers + 1, 2, 301, model.config.hidden_size)
    np.testing.assert_array_equal(hidden[0, 1, len(padding) :], np.asarray(model.vocabulary.embedding[...])[ids])
    np.testing.assert_allclose(
        jax.jit(type(model.vocabulary).logits)(model.vocabulary, hidden[-1, 1]), logits[1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("llama", 8),
        pytest.param("qwen3_5", 67, marks=SLOW),  # longer than a block, so the gradient passes through the state
        pytest.param("qwen3_moe", 6, marks=SLOW),  # short, since the loss jumps where a token changes its experts
        pytest.param("qwen3_moe_w4a16_actorder", 6, marks=SLOW),
    ],
)
def test_the_gradient_of_every_weight(name, length):
    graph, params, rest = nnx.split(loaded(name), nnx.Param, ...)
    ids = np.array([tiny.random_prompt(length)])
    leaves, tree = jax.tree.flatten(jax.device_get(params))

    @jax.jit
    @jax.value_and_grad
    def loss(leaves):
        logits = nnx.merge(graph, tree.unflatten(leaves), rest)(ids[:, :-1])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], 2).mean()

    for index, gradient in enumerate(jax.device_get(loss(leaves)[1])):
        size = np.linalg.norm(gradient)
        assert size > 0
        step = min(5e-4 / size, 0.01)

        def moved(by, index=index, direction=gradient / size):
            return float(loss([*leaves[:index], leaves[index] + np.float32(by) * direction, *leaves[index + 1 :]])[0])

        assert moved(step) - moved(-step) == pytest.approx(2 * step * size, rel=0.02, abs=3e-6)


def test_every_plain_weight_is_a_param_and_a_change_takes_effect():
    model = loaded("qwen3")
    ids = [recorded_ids(tiny.expected("qwen3"))]
    assert not jax.tree.leaves(nnx.split(model, nnx.Param, ...)[2])
    assert not jax.tree.leaves(nnx.split(loaded("qwen3_5_moe"), nnx.Param, ...)[2])
    for linear in (model.layers[1].output, model.layers[1].feed_forward.mlp.down):
        linear.weight[...] *= 0
    _, hidden = model(ids, hidden_states=True)
    assert np.array_equal(hidden[1], hidden[2]) and not np.array_equal(hidden[0], hidden[1])


def test_sixteen_bit_weights_have_a_gradient_in_a_cpus_own_forms(monkeypatch):
    monkeypatch.setattr(matmul, "multiplies_bfloat16", lambda: False)
    x, weight = np.full((3, 512), 2, np.float32), np.ones((512, 512), jnp.bfloat16)
    of_x, of_weight = jax.jit(jax.grad(lambda *inputs: matmul.matmul(*inputs).sum(), (0, 1)))(x, weight)
    assert np.all(np.asarray(of_x) == 512) and np.all(np.asarray(of_weight) == 6)


@SLOW
def test_a_gradients_memory_grows_with_the_length_and_not_its_square():
    layer = loaded("qwen3").layers[0]
    gradient = jax.jit(jax.grad(lambda layer, hidden: sequences.through_layer(layer, hidden).sum()))
    specs = [jax.ShapeDtypeStruct((1, length, layer.model.config.hidden_size), "float32") for length in (2048, 16384)]
    short, long = (gradient.lower(layer, spec).compile().memory_analysis().temp_size_in_bytes for spec in specs)
    assert long < 9 * short


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([1, 2], None, r"shape \[batch, length\]"),
        ([[1, 2], [3]], None, "shorter rows padded"),
        ([["a"]], None, "whole numbers"),
        ([[]], None, "whole numbers"),
        ([[1, 2**32 + 1]], None, "Each of ids must be a whole number from 0 to"),
        ([[1, -100]], [[1, 1]], "not -100"),
        ([[1, 2]], [[1]], r"in the shape of ids, \[1, 2\]"),
        ([[1, 2]], [[0, -np.inf]], "ones and zeros"),
        ([[1] * 9], None, "9 tokens, and max_context is 8"),
    ],
)
def test_bad_input(ids, mask, message):
    with pytest.raises(ValueError, match=message):
        loaded("qwen3", max_context=8)(ids, mask=mask)


@SLOW
def test_under_jit_an_unknown_id_gives_nan_from_there_on():
    logits = jax.jit(lambda model, ids: model(ids))(loaded("qwen3"), np.array([[5, 9999, 5], [5, 6, 7]]))
    assert np.isnan(logits).any(-1).tolist() == [[False, True, True], [False] * 3]
