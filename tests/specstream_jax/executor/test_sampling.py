"""The sampler's arithmetic, against float64 code that sorts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.runtime import Devices
from specstream_jax.core.logits_processors import logits_processors_for
from specstream_jax.core.proposal import Node, Proposal, accept, deferred
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.executor import sampling
from specstream_jax.executor.commit import Drafts, rejected_orders
from specstream_jax.executor.forest import Forest
from specstream_jax.executor.logits_edits import LogitsEditor
from specstream_jax.executor.program_set import CPU
from specstream_jax.executor.sampler_programs import sampler_programs

draw = jax.jit(sampling.draw, static_argnums=2)


def settings(rows, temperature=1.0, top_k=np.inf, top_p=np.inf, min_p=0.0, seed=0):
    floats = (jnp.full((rows, 1), value, jnp.float32) for value in (temperature, top_k, top_p, min_p))
    seeds = (jnp.full((rows, 1), np.uint32(half)) for half in (seed % 2**32, seed >> 32))
    return sampling.Settings(*floats, *seeds, jnp.arange(rows, dtype=jnp.uint32)[:, None])


def distribution(logits, temperature=1.0, top_k=np.inf, top_p=np.inf, min_p=0.0):
    order = np.argsort(-logits)
    mass = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    mass *= (mass >= min_p) & (np.arange(len(mass)) < top_k)
    mass *= (mass.cumsum() - mass) / mass.sum() < top_p
    return (mass / mass.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "search", [sampling.Search(1, True), sampling.Search(4, False)], ids=["as on a CPU", "as on a GPU"]
)
@pytest.mark.parametrize(
    "cuts",
    [
        {},
        {"top_k": 1},
        {"top_k": 3},
        {"top_k": 99},
        {"top_p": 0.6},
        {"top_p": 1e-06},
        {"min_p": 0.3, "temperature": 0.7},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_frequencies_follow_the_cut_distribution(cuts, search):
    logits, draws = np.random.default_rng(0).standard_normal(16).astype(np.float32), 20_000
    tokens = draw(jnp.tile(logits, (draws, 1)), settings(draws, **cuts), search)
    found, wanted = np.bincount(tokens, minlength=16) / draws, distribution(logits, **cuts)
    np.testing.assert_array_equal(found > 0, wanted > 0)
    assert (abs(found - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / draws)).all()


@pytest.mark.slow
def test_the_tail_of_a_large_vocabulary_gets_its_mass():
    """One token holds 99%. Given the tail's noise, the chance that the tail wins is known exactly."""
    size, rows = 152_000, 400
    noise = np.asarray(jax.jit(sampling.gumbel_noise, static_argnums=1)(settings(rows), size))
    # That chance rests on noise near 16, which is too rare to average over; so the law is checked where it bends.
    for level in (10, 13, 15, 16.1):
        expected = noise.size * -np.expm1(-np.exp(-level))
        assert abs((noise > level).sum() - expected) < 4 * np.sqrt(expected)
    assert noise.max() > 16.1
    tail_logit, head_logit = np.log(0.1 / size), np.log(0.9)
    chance = np.exp(-np.exp(head_logit - tail_logit - noise.max(1).astype(np.float64))).mean()
    assert chance == pytest.approx(0.1, abs=0.04)


def test_noise_depends_on_all_of_the_seed_and_not_on_padding():
    noise = sampling.gumbel_noise(settings(2, seed=7), 256)
    np.testing.assert_array_equal(noise, sampling.gumbel_noise(settings(2, seed=7), 272)[:, :256])
    assert not np.isin(noise, sampling.gumbel_noise(settings(2, seed=2**32 + 7), 256)).any()
    assert not np.isin(noise[0], noise[1]).any()


@pytest.mark.parametrize("temperature", [0.0, 1e-30])
def test_a_row_of_nan_gets_no_token_and_spares_the_others(temperature):
    logits = jnp.array([[0, 1, jnp.nan], [0, 2, 1], [-jnp.inf] * 3])
    assert draw(logits, settings(3, temperature), sampling.Search(1, True)).tolist() == [
        sampling.NO_TOKEN,
        1,
        sampling.NO_TOKEN,
    ]
    assert sampling.greedy(logits).tolist() == [sampling.NO_TOKEN, 1, sampling.NO_TOKEN]


@pytest.mark.parametrize("biased", [0, 1500], ids=["one call", "several calls"])
@pytest.mark.parametrize(("repetition", "frequency", "presence"), [(2, 0.5, 0.25), (2, 0, 0), (1, 0.5, 0)])
def test_penalties_and_bias_against_dense_arithmetic(biased, repetition, frequency, presence):
    rng, size = np.random.default_rng(0), 3001
    prompt, logits = rng.integers(0, 2000, 900).tolist(), rng.normal(0, 3, (2, size)).astype(np.float32)
    output, paths = [prompt[0], 7, 7, 9, 2500], [[], [7, 11, 11, prompt[1], 12, 3000]]
    bias = dict.fromkeys(range(1000, 1000 + biased), 0.5) | {7: 1.5, 12: -3, prompt[2]: 4}
    penalties = {"repetition_penalty": repetition, "frequency_penalty": frequency, "presence_penalty": presence}
    params = SamplingParams(**penalties, logit_bias=bias)
    request = Request(prompt, params, 10**6, logits_processors=logits_processors_for(params, prompt))
    request.tokens += output
    devices = Devices.first(1)
    editor = LogitsEditor(devices, size, 2, sampler_programs(devices, size, CPU).process)
    editor.edited(devices.upload(logits), [Node(request, (5, 6))])  # a path leaves no trace
    found = editor.edited(devices.upload(logits), [Node(request, path) for path in paths])
    for row, path in enumerate(paths):
        wanted, counts = logits[row].astype(np.float64), np.bincount(output + path, minlength=size)
        wanted[list(bias)] += list(bias.values())
        seen = np.isin(np.arange(size), prompt + output + path)
        wanted[seen] *= np.where(wanted[seen] > 0, 1 / repetition, repetition)
        np.testing.assert_allclose(found[row], wanted - frequency * counts - presence * (counts > 0), atol=1e-5)


def test_acceptance_follows_the_sampled_tokens_down_a_tree():
    tree = Proposal([9, 1, 2, 3, 3, 4], [-1, 0, 0, 1, 2, 4])
    assert accept(tree, [2, 3, 3, 0, 5, 0]) == [0, 2, 4]
    assert accept(tree, [7] * 6) == [0]
    assert tree.paths()[5] == (2, 3, 4)


@st.composite
def verified_trees(draw):
    """With so few tokens that siblings are often equal, and at times none."""
    size = draw(st.integers(1, 10))
    tokens = st.lists(st.integers(-1, 1), min_size=size, max_size=size)
    return Proposal(draw(tokens), [-1, *(draw(st.integers(0, node)) for node in range(size - 1))]), draw(tokens)


@given(st.lists(verified_trees(), min_size=1, max_size=3), st.booleans())
def test_the_device_accepts_the_nodes_that_the_host_does(trees, defers):
    def padded(values):
        return np.pad(np.array(values, np.int32), (0, 32 - len(values)))

    sampled, expected = [], []
    for tree, own in trees:
        expected += [len(sampled) + node for node in accept(tree, own)]
        sampled += own
    forest = Forest.of([tree for tree, _ in trees])
    if defers:
        forest = forest._replace(tokens=deferred(forest.tokens + 1))
    drafts = Drafts.of(forest, forest.nodes > 0, np.arange(len(sampled)))
    rejected = np.asarray(jax.jit(rejected_orders)(Drafts(*map(padded, drafts)), padded(sampled), padded([-1, 0, 1])))
    assert np.flatnonzero(~rejected[forest.firsts[forest.owners] + forest.enter]).tolist() == expected
