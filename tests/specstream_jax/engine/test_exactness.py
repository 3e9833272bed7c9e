"""Same seed, same tokens: whatever the drafter, width, batch or placement. Plain resident decoding is the judge.

These tests share three engines, and stand in one file so that one process compiles them.
"""

import dataclasses
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offload import Program
from specstream_jax import SamplingParams
from specstream_jax.drafting import Drafter
from specstream_jax.engine.pass_plan import Segment
from specstream_jax.engine.proposal import Proposal
from specstream_jax.engine.width import WidthController
from tests import tiny
from tests.tiny import engine_of, random_prompt

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
LETTERS = dict.fromkeys(range(67, 93), 100)


def but(params=GREEDY, **changes):
    return dataclasses.replace(params, **changes)


@pytest.fixture(scope="module")
def plain(talking_model):
    with tiny.load(talking_model, prefix_cache=False, **tiny.ALONE) as llm:
        yield llm


@pytest.fixture(scope="module")
def engines(talking_model, near_draft):
    with (
        tiny.load(talking_model, slots=2, draft_model=near_draft, **tiny.OFFLOADED) as offloaded,
        tiny.load(talking_model, draft_model=near_draft, **tiny.CROWDED) as crowded,
    ):
        yield {"offloaded": offloaded, "crowded": crowded}


class KnowingDrafter(Drafter):
    """Proposes what plain decoding gives. With decoys, as a tree in which a wrong sibling precedes each right token."""

    def __init__(self, plain, decoys):
        self._plain, self._decoys, self._futures = plain, decoys, {}

    def open(self, request):
        endless = but(request.params, stop=(), stop_token_ids=(), ignore_eos=True, max_tokens=48)
        prompt = request.tokens[: request.prompt_length]
        self._futures[request] = prompt + self._plain.generate(prompt, endless)[0].token_ids

    def propose(self, requests, widths):
        return [self._tree(request, width) for request, width in zip(requests, widths, strict=True)]

    def _tree(self, request, width):
        tokens, parents = request.tokens[-1:], [-1]
        for right in self._futures[request][len(request.tokens) :]:
            children = [(right + 1) % 256, right] if self._decoys else [right]
            parents += [len(tokens) - 1] * len(children)
            tokens += children
        return Proposal(tokens[:width], parents[:width])


@pytest.fixture(scope="module")
def configure(engines, plain):
    models = {name: engine_of(llm).drafter for name, llm in engines.items()}

    def configure(placement="offloaded", drafter="model", widths=(4,)):
        others = {"none": Drafter(), "right": KnowingDrafter(plain, False), "tree": KnowingDrafter(plain, True)}
        engine = engine_of(engines[placement])
        engine.drafter, engine.widths = others.get(drafter, models[placement]), WidthController(widths)
        engine.reset_stats()
        return engines[placement]

    return configure


def outputs(results):
    return [(result.token_ids, result.text, result.finish_reason) for result in results]


def held(llm):
    return llm.stats().device_kv_used_bytes, llm.stats().host_kv_used_bytes


sampling = st.builds(
    SamplingParams,
    max_tokens=st.integers(1, 20),
    temperature=st.sampled_from([0, 0.7, 1.3]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    min_p=st.sampled_from([0, 0.05]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    seed=st.integers(0, 2**64 - 1),
)


@settings(max_examples=20)
@given(
    requests=st.lists(
        st.tuples(st.builds(random_prompt, st.integers(1, 150), st.integers(0, 2)), sampling), min_size=1, max_size=5
    ),
    placement=st.sampled_from(["offloaded", "crowded"]),
    drafter=st.sampled_from(["model", "tree", "right", "none"]),
    widths=st.sets(st.integers(1, 8), min_size=1, max_size=3),
)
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
    assert len(engine_of(llm).programs()) <= 100  # five buckets of rows, two models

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


def test_device_memory_does_not_grow_with_the_prompt_and_each_chunk_crosses_once(configure):
    peaks, layout = [], engine_of(configure()).runner.shape.layout
    for length in (96, 960):
        llm = configure(drafter="none", widths=[1])
        stream = llm.stream(random_prompt(length, 11), but(max_tokens=12))
        next(stream)
        sealed = llm.stats().host_kv_used_bytes
        list(stream)
        stats = llm.stats()
        assert sealed == (length - 16) // 16 * layout.chunk_bytes  # equation 5
        assert stats.streamed_bytes == sealed * stats.rounds > 0
        peaks.append(stats.peak_device_kv_bytes)
    assert peaks[0] == peaks[1]


def test_sealed_chunks_are_in_pinned_host_memory(configure):
    llm = configure()
    stream = llm.stream(random_prompt(100), GREEDY)
    next(stream)
    [history] = engine_of(llm).runner.cache.histories
    assert {layer.sharding.memory_kind for chunk in history.sealed_chunks() for layer in chunk.host} == {"pinned_host"}
    stream.close()


def test_a_pass_over_ranges_of_layers_is_the_whole_pass(configure):
    llm = configure()
    stream, runner = llm.stream(random_prompt(100), GREEDY), engine_of(llm).runner
    next(stream)
    segments = [Segment(runner.cache.histories[0], [5, 6, 7], [-1, 0, 0], 0)]
    whole = runner.start(segments, 4)
    steps = sum(1 for _ in iter(whole.advance, False))
    common = whole.programs, runner.weights, runner.plan(segments, 4)
    lower = runner.run(*common, range(1)).finish()
    np.testing.assert_allclose(runner.run(*common, range(1, 2), lower).finish(), whole.hidden, atol=1e-5)
    assert (steps, len(whole.markers)) == (2 * 3, 2)  # two layers, and five chunks in batches of two
    stream.close()


def test_requests_that_hold_five_times_the_device_budget(configure, plain):
    llm, prompts = configure("crowded"), [random_prompt(160 + 3 * index, 4) for index in range(24)]
    assert sum(map(len, prompts)) * engine_of(llm).runner.shape.layout.token_bytes > 5 * tiny.CROWDED["device_kv_bytes"]
    assert outputs(llm.generate(prompts, GREEDY)) == outputs(plain.generate(prompts, GREEDY))
    assert llm.stats().streamed_bytes > 0
    assert llm.stats().peak_device_kv_bytes <= tiny.CROWDED["device_kv_bytes"]


def test_gpu_first_streams_nothing_while_there_is_room(configure):
    llm = configure("crowded")
    llm.generate(random_prompt(120, 5), GREEDY)
    assert llm.stats().streamed_bytes == llm.stats().prefill_streamed_bytes == 0


def test_slow_copies_with_preemption_and_reused_pages(talking_model, near_draft, plain, monkeypatch):
    """Each copy first waits behind a long computation, while the host runs ahead and hands its pages out again."""
    # A matmul, because JAX runs a program that looks cheap, as a loop does, before the call returns.
    square = jax.numpy.ones((2048, 2048))
    stall = jax.jit(lambda pool, square: (square @ square, pool))
    prompts, params = [random_prompt(50 + index, 6) for index in range(6)], but(max_tokens=110)
    with tiny.load(talking_model, draft_model=near_draft, widths=4, host_kv_bytes=70_000, **tiny.CROWDED) as llm:
        store, late = engine_of(llm).runner.store, []
        copy_to_host = store.copy_to_host

        def slow_copy(pages, raw):
            store.pool = [stall(pool, square)[1] for pool in store.pool]
            chunk = copy_to_host(pages, raw)
            late.append(not chunk[-1].is_ready())
            return chunk

        monkeypatch.setattr(store, "copy_to_host", slow_copy)
        assert outputs(llm.generate(prompts, params)) == outputs(plain.generate(prompts, params))
        assert any(late)
        assert llm.stats().preemptions > 0


@pytest.mark.parametrize("placement", [pytest.param("offloaded", marks=pytest.mark.slow), "crowded"])
def test_cancellations_and_mid_round_ends_leak_nothing(configure, placement):
    llm = configure(placement, widths=[8])
    engine, baseline = engine_of(llm), held(llm)
    for index in range(50):
        request = llm._pipeline.requests.make(random_prompt(300, 100 + index), GREEDY)
        engine.add(request)
        for _ in range(index % 13):
            engine.step()
        engine.remove(request)
        assert held(llm) == baseline
    llm.generate([random_prompt(20 + index % 40, index) for index in range(200)], but(max_tokens=4))
    assert held(llm) == baseline
    assert not engine.busy


def test_a_second_question_prefills_only_what_is_new(configure, plain, monkeypatch):
    llm, document, passes = configure(), random_prompt(200, 7), []
    llm.generate([*document, 5, 6, 7], GREEDY)
    llm.reset_stats()
    draft = engine_of(llm).drafter.runners[0]
    monkeypatch.setattr(
        draft, "start", functools.partial(lambda start, *a: passes.append(a[0]) or start(*a), draft.start)
    )
    [result] = llm.generate([*document, 8, 9], GREEDY)
    assert (result.cached_tokens, llm.stats().prefill_tokens) == (192, 10)
    assert max(segment.rows for segments in passes for segment in segments) < 16
    assert outputs([result]) == outputs(plain.generate([*document, 8, 9], GREEDY))


def test_a_document_that_arrives_twice_is_computed_and_streamed_once(configure):
    llm, document = configure(drafter="none", widths=[1]), random_prompt(320, 8)
    llm.generate([[*document, 5], [*document, 6]], but(max_tokens=8))
    stats, token_bytes = llm.stats(), engine_of(llm).runner.shape.layout.token_bytes
    assert stats.prefill_tokens < 320 + 32
    assert stats.streamed_bytes <= stats.rounds * 320 * token_bytes


def test_an_interrupted_round_leaves_the_engine_and_other_requests_whole(configure, plain, monkeypatch):
    llm, prompt = configure(), random_prompt(90, 12)
    baseline, other = held(llm), llm.stream(prompt, GREEDY)
    tokens, call, calls = next(other).token_ids, Program.__call__, iter(range(40))

    def interrupt(program, *arguments):
        result = call(program, *arguments)
        if "chunks ahead" in program.name and next(calls) == 1:
            raise KeyboardInterrupt  # with the frontier and a staging buffer donated
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "__call__", interrupt)
        llm.generate("interrupted", GREEDY)
    assert (
        tokens + [token for delta in other for token in delta.token_ids] == plain.generate(prompt, GREEDY)[0].token_ids
    )
    assert held(llm) == baseline


def test_ctrl_c_waits_for_the_round_and_keeps_what_is_cached(configure, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    llm, prompt = configure(), random_prompt(200, 13)
    step, rounds = engine_of(llm).step, iter(range(99))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            engine_of(llm), "step", lambda: (next(rounds) == 2 and signal.raise_signal(signal.SIGINT), step())
        )
        llm.generate(prompt, GREEDY)
    assert llm.generate(prompt, GREEDY)[0].cached_tokens == 3 * 32


@pytest.mark.parametrize(
    ("owner", "method"), [("runner", "start"), ("store", "copy_to_host")], ids=["device", "pinned"]
)
def test_running_out_of_memory_fails_the_longest_request_alone(configure, plain, monkeypatch, owner, method):
    llm, prompts = configure(), [random_prompt(length, len(method)) for length in (90, 5)]
    runner, baseline = engine_of(llm).runner, held(llm)
    owner, pool, calls = runner if owner == "runner" else runner.store, list(runner.store.pool), iter(range(999))
    working = getattr(owner, method)

    def exhausted(*arguments):
        if method == "copy_to_host" or next(calls) == 1:  # pinned memory stays full
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return working(*arguments)

    monkeypatch.setattr(owner, method, exhausted)
    with pytest.raises(MemoryError, match=r"Prompt 0: Out of memory.*host_kv_bytes or gpu_memory_util") as caught:
        llm.generate(prompts, GREEDY)
    assert outputs(caught.value.results[1:]) == outputs(plain.generate(prompts[1], GREEDY))
    assert all(array.is_deleted() for array in pool) and held(llm) == baseline


def test_nan_in_one_request_of_a_batch_spares_the_others_and_those_after_it(configure, plain, monkeypatch):
    llm, prompts = configure(), [random_prompt(length, 21) for length in (50, 20, 7)]
    shared, poison = engine_of(llm).runner.weights.shared, 270
    table = np.array(shared["embedding"])
    table[poison] = np.nan
    monkeypatch.setitem(shared, "embedding", jax.device_put(table, shared["embedding"].sharding))
    with pytest.raises(ValueError, match=r"Prompt 1: The logits .* not finite") as caught:
        llm.generate([prompts[0], [poison, *prompts[1] * 3], prompts[2]], but(logit_bias={poison: -100}))
    expected = outputs(plain.generate(prompts, but(logit_bias={poison: -100})))
    assert outputs(caught.value.results[::2]) == expected[::2] and caught.value.results[1] is None
    assert outputs(llm.generate(prompts, but(logit_bias={poison: -100}))) == expected


def test_calls_from_several_threads(configure, plain):
    llm, prompts, start = configure(), [random_prompt(40, seed) for seed in range(3)], threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda prompt: (start.wait(), llm.generate(prompt, GREEDY))[1][0], prompts)
        assert outputs(results) == outputs(plain.generate(prompts, GREEDY))
