"""Same seed, same tokens: whatever the drafter, width, batch or placement. Plain resident decoding is the judge."""

import threading

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specstream_jax.api.grammar import constraint
from specstream_jax.api.grammar.masks import Masks
from specstream_jax.core.proposal import Proposal
from specstream_jax.drafting import Drafter
from specstream_jax.executor.metadata import lay_out
from specstream_jax.executor.program_set import GPU
from tests.specstream_jax.engine.helpers import GREEDY, WORDS, but, outputs, sampling
from tests.tiny import engine_of, random_prompt

LETTERS = dict.fromkeys(range(67, 93), 100)


cases = {
    "requests": st.lists(
        st.tuples(st.builds(random_prompt, st.integers(1, 150), st.integers(0, 2)), sampling), min_size=1, max_size=5
    ),
    "drafter": st.sampled_from(["model", "tree", "right", "none"]),
    "widths": st.sets(st.integers(1, 8), min_size=1, max_size=3),
}


@pytest.mark.slow
@settings(max_examples=12)
@given(**cases)
def test_same_seed_same_tokens_under_the_configuration_that_a_gpu_gets(configure, plain, requests, drafter, widths):
    prompts, params = map(list, zip(*requests, strict=True))
    llm = configure("gpu", drafter, widths)
    assert engine_of(llm).executor.shape.program_set == GPU
    assert outputs(llm.generate(prompts, params)) == outputs(plain.generate(prompts, params))


@settings(max_examples=40)
@given(placement=st.sampled_from(["offloaded", "crowded"]), **cases)
def test_same_seed_same_tokens(configure, plain, requests, placement, drafter, widths):
    prompts, params = map(list, zip(*requests, strict=True))
    llm = configure(placement, drafter, widths)
    assert outputs(llm.generate(prompts, params)) == outputs(plain.generate(prompts, params))


@pytest.mark.parametrize(
    ("drafter", "low", "high"), [("model", 1.5, 7), ("right", 8, 8), ("tree", 3, 4), ("none", 1, 1)]
)
def test_the_drafters_above_are_accepted_as_often_as_they_deserve(configure, drafter, low, high):
    llm = configure(drafter=drafter, widths=[8])
    llm.generate(random_prompt(70), but(max_tokens=41, temperature=0.8, seed=1))
    assert low <= llm.stats().accept_length <= high


@pytest.mark.parametrize("width", range(2, 9))
def test_a_stop_token_inside_an_accepted_run(configure, plain, width):
    tokens = plain.generate("stop", GREEDY)[0].token_ids
    [result] = configure(drafter="right", widths=[width]).generate("stop", but(stop_token_ids=[tokens[2]]))
    assert (result.token_ids, result.finish_reason) == (tokens[:3], "stop")
    assert result.text == plain.generate("stop", but(max_tokens=2))[0].text


@pytest.mark.parametrize("max_tokens", range(1, 10))
def test_a_stop_against_the_length(configure, plain, max_tokens):
    tokens = plain.generate("stop", GREEDY)[0].token_ids
    params = but(stop_token_ids=[tokens[2]], max_tokens=max_tokens)
    [result] = configure(drafter="right", widths=[8]).generate("stop", params)
    assert result.token_ids == tokens[: min(3, max_tokens)]
    assert result.finish_reason == ("stop" if max_tokens >= 3 else "length")


@pytest.mark.parametrize("offset", range(11))
def test_a_stop_string_at_each_offset_of_a_run_and_across_rounds(configure, plain, offset):
    params = but(temperature=2, seed=3, logit_bias=LETTERS)
    text = plain.generate("abc", params)[0].text
    stop = text[offset : offset + 3]
    deltas = list(configure(drafter="right", widths=[4]).stream("abc", but(params, stop=stop)))
    assert len(text) == 24
    assert "".join(delta.text for delta in deltas) == text[: text.index(stop)]
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]


def test_the_models_own_stop_token_ends_a_request_unless_ignored(plain):
    [stopped], [ignored] = (plain.generate("a", but(logit_bias={2: 100}, ignore_eos=flag)) for flag in (False, True))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([2], "", "stop")
    assert ignored.token_ids == [2] * 24


@pytest.mark.parametrize(
    "penalty",
    [{name: value} for name in ("presence_penalty", "frequency_penalty") for value in (2, -2)]
    + [{"repetition_penalty": 2}],
    ids=str,
)
@pytest.mark.parametrize("drafter", ["model", "tree"])
def test_a_node_counts_its_ancestors_for_penalties(configure, plain, penalty, drafter):
    prompt, unpenalised = "abab" * 10, but(logit_bias=dict.fromkeys(range(67, 73), 8))
    reference = plain.generate(prompt, but(unpenalised, **penalty))
    assert outputs(reference) != outputs(plain.generate(prompt, unpenalised))
    assert outputs(configure(drafter=drafter, widths=[8]).generate(prompt, but(unpenalised, **penalty))) == outputs(
        reference
    )


def test_a_seed_among_unseeded_requests_with_changing_widths(configure, plain):
    unseeded = but(temperature=1)
    results = configure(widths=[1, 2, 4, 8]).generate(["x"] * 3, [unseeded, but(unseeded, seed=7), unseeded])
    assert len({tuple(result.token_ids) for result in results}) == 3
    assert results[1].seed == 7
    for result in results:
        assert plain.generate("x", but(unseeded, seed=result.seed))[0].token_ids == result.token_ids


def test_frequencies_are_the_targets_under_a_draft_that_disagrees(configure, plain):
    class Contrary(Drafter):
        def propose(self, requests, widths):
            return [Proposal.chain([request.tokens[-1], second]) for request in requests]

    # After the likeliest first token, the second, which a round verifies, has a known distribution.
    first = plain.generate("q", but(max_tokens=1))[0].token_ids[0]
    [(best, best_logprob), (second, second_logprob)] = plain.generate("q", but(logprobs=2))[0].top_logprobs[1]
    llm = configure(widths=[2])
    engine_of(llm).drafter = Contrary()
    params = [but(max_tokens=3, temperature=1, top_k=2, seed=seed) for seed in range(1200)]
    drawn = [result.token_ids[1] for result in llm.generate(["q"] * 1200, params) if result.token_ids[0] == first]
    chance = 1 / (1 + np.exp(second_logprob - best_logprob))
    assert set(drawn) == {best, second}
    assert abs(drawn.count(best) / len(drawn) - chance) < 3.5 * np.sqrt(chance * (1 - chance) / len(drawn))


def test_logprobs_come_from_the_raw_logits(configure, plain):
    [reference] = plain.generate("logprobs", but(max_tokens=1, logprobs=20))
    wanted = reference.top_logprobs[0][5]
    [result] = configure().generate("logprobs", but(logit_bias={wanted[0]: 100}, temperature=0.5, logprobs=3))
    assert result.logprobs[0] == pytest.approx(wanted[1], abs=1e-4)
    assert [token for token, _ in result.top_logprobs[0]] == [token for token, _ in reference.top_logprobs[0][:3]]
    assert [len(top) for top in result.top_logprobs] == [3] * 24


def test_nothing_compiles_after_warm_up_and_programs_are_few(configure):
    llm, events = configure(widths=[1, 2, 4, 8]), []
    llm.warm_up()
    assert len(engine_of(llm).warm_up.programs.all) <= 45  # two models

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for lengths, extra in [
            ([3], {}),
            ([900, 17], {"logprobs": 5}),
            ([40] * 7, {"frequency_penalty": 1, "top_k": 3}),
        ]:
            llm.generate([random_prompt(length, 9) for length in lengths], but(temperature=1, **extra))
        assert not [name for name in events if "compile" in name]
        jax.jit(lambda x: x + 1)(1)
        assert [name for name in events if "compile" in name]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_pass_over_ranges_of_layers_is_the_whole_pass(configure):
    llm = configure()
    stream, executor = llm.stream(random_prompt(100), GREEDY), engine_of(llm).executor
    next(stream)
    segments, forward = lay_out(executor.cache.histories, [Proposal([5, 6, 7], [-1, 0, 0])]), executor._forward
    sampled = executor._sampler.nothing.tokens
    whole = forward.exact(segments, sampled)
    steps = sum(1 for _ in iter(whole.advance, False))
    common = forward.upload(segments, whole.stack.shape, sampled), executor.weights
    lower = forward.over(range(1), *common).finish()
    np.testing.assert_allclose(forward.over(range(1, 2), *common, lower).finish(), whole.finish(), atol=1e-5)
    assert (steps, len(whole.stack.markers)) == (2 * 3, 2)  # two layers, and five chunks in batches of two
    stream.close()


@pytest.mark.parametrize("drafter", ["model", "none"])
def test_late_masks_change_no_token(configure, plain, monkeypatch, drafter):
    prompts = [random_prompt(70), random_prompt(5)]
    expected = outputs(plain.generate(prompts, WORDS))
    monkeypatch.setattr(constraint, "_PATIENT_SECONDS", 0)
    assert outputs(configure(drafter=drafter).generate(prompts, WORDS)) == expected


def test_a_slow_mask_holds_up_no_other_request(configure, plain, monkeypatch):
    expected = [plain.generate("a", params)[0].token_ids for params in (WORDS, GREEDY)]
    llm, go_on, compute = configure(), threading.Event(), Masks.at
    slow = llm.stream("a", WORDS)
    tokens = next(slow).token_ids
    monkeypatch.setattr(Masks, "at", lambda masks, path: go_on.wait() and compute(masks, path))
    try:
        other = llm.generate("a", GREEDY)[0].token_ids
    finally:
        go_on.set()
    assert [tokens + [token for delta in slow for token in delta.token_ids], other] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0},
        {"top_k": 1.0},
        {"min_p": 1},
        {"temperature": 1e-45},
        {"temperature": 2e-38},
        {"temperature": 5e-324},
    ],
    ids=str,
)
def test_the_narrowest_sampling_is_greedy(configure, plain, fields):
    params = but(**{"temperature": 2, "max_tokens": 24.0, "stop": [""], "seed": -9223372036854776000} | fields)
    assert outputs(configure().generate("a", params)) == outputs(plain.generate("a", GREEDY))


@pytest.mark.parametrize(("penalty", "sign"), [(1e-30, -1), (1e30, 1)])
def test_penalties_at_the_ends_of_their_ranges(configure, plain, penalty, sign):
    ends = {"presence_penalty": 2 * sign, "frequency_penalty": 2 * sign, "logit_bias": {70: 100, 71: -100}}
    params = but(repetition_penalty=penalty, temperature=2, seed=2**64 - 1, **ends)
    assert outputs(configure().generate("a", params)) == outputs(plain.generate("a", params))
