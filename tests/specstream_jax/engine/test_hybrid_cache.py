"""With recurrent layers, a hit in the prefix cache gives what a cold run gives."""

import itertools

import numpy as np
import pytest

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.bench.prompt_store import PromptStore, store_prompts
from specstream_jax.engine.assembly import Parts
from specstream_jax.executor import Hooks
from tests import tiny
from tests.specstream_jax.engine.helpers import but
from tests.tiny import engine_of, random_prompt

PAGE = 16
OPTIONS = tiny.OFFLOADED | {"device_kv_bytes": "4MiB", "max_num_seqs": 4, "widths": 4}
PARAMS = but(max_tokens=6, logprobs=1)

_salts = map(str, itertools.count())
_texts = []  # that the drafter knows


def draft_known_text(tokens):
    return next((text[len(tokens) :] for text in _texts if text[: len(tokens)] == tokens), [7, 7])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("hybrid"), of="qwen3_5"))


@pytest.fixture(scope="module")
def shared(model):
    with tiny.load(model, tiny.few_buckets(), drafter=draft_known_text, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def llm(shared):
    yield shared
    assert engine_of(shared).executor.cache.slots.used == 0


def cold(llm, prompt, params=PARAMS):
    """No other request has its salt."""
    [result] = llm.generate(prompt, but(params, cache_salt=next(_salts)))
    assert result.cached_tokens == 0
    return result


def assert_same(result, expected):
    assert result.token_ids == expected.token_ids
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)


def checked_hit(llm, prompt):
    [result] = llm.generate(prompt, PARAMS)
    assert_same(result, cold(llm, prompt))
    return result.cached_tokens


def test_later_questions_resume_from_the_ladder_and_then_from_the_fork(llm):
    document = random_prompt(180, 1)
    llm.generate(document + random_prompt(20, 2), PARAMS)
    assert [checked_hit(llm, document + random_prompt(20, seed)) for seed in (3, 4)] == [160, 176]


def test_the_next_turn_resumes_before_the_last_opening(llm):
    question = {"role": "user", "content": "x" * 37}
    encode = llm._llm_engine.requests.encode_chat
    assert len(encode([question])) == 56  # its opening starts in the third page, and ends in the fourth
    llm.chat([question], PARAMS)
    next_turn = encode([question, {"role": "user", "content": "And then?"}])
    assert checked_hit(llm, next_turn) == 2 * PAGE


def test_siblings_and_forks_of_one_call_read_their_prompt_once(llm):
    document = random_prompt(70, 5)
    prompts = [document + random_prompt(30, seed) for seed in (6, 6, 7)]
    params = [but(PARAMS, temperature=1, seed=seed) for seed in range(3)]
    results = llm.generate(prompts, params)
    assert [result.cached_tokens for result in results] == [0, 96, 64]
    for prompt, own, result in zip(prompts, params, results, strict=True):
        assert_same(result, cold(llm, prompt, own))


def test_a_stop_inside_an_accepted_run_leaves_nothing_wrong_in_the_cache(llm):
    prompt = random_prompt(2 * PAGE - 2, 8)
    sampling = but(PARAMS, temperature=1, seed=1, max_tokens=8)
    output = cold(llm, prompt, sampling).token_ids
    _texts.append(prompt + output)
    # The request ends with exactly two pages of KV, while its slot has taken two more tokens.
    [stopped] = llm.generate(prompt, but(sampling, stop_token_ids=[output[2]]))
    assert (stopped.token_ids, stopped.rounds) == (output[:3], 1)
    follow_up = prompt + output[:3] + [9]
    assert [checked_hit(llm, follow_up) for _ in range(2)] == [PAGE, 2 * PAGE]


def test_an_aborted_prefill_is_resumed_from_its_snapshot(llm):
    prompt = random_prompt(200, 9)
    engine = engine_of(llm)
    request = llm._llm_engine.requests.make(prompt, PARAMS)
    engine.add(request)
    engine.step()
    while engine.scheduler.history(request).length < 160:
        engine.step()
    engine.remove(request)
    cold(llm, [5, 6])  # which takes over its slot
    assert checked_hit(llm, prompt) == 160


def test_a_preempted_request_resumes_from_its_snapshot(llm):
    prompts = [random_prompt(40, seed) for seed in (10, 11)]
    params = but(PARAMS, max_tokens=12)
    engine = engine_of(llm)
    requests = [llm._llm_engine.requests.make(prompt, params) for prompt in prompts]
    for request in requests:
        engine.add(request)
    while requests[1].output_length < 4:
        engine.step()
    engine.scheduler._preempt_youngest()
    llm.reset_stats()
    read_again = len(requests[1].tokens) - 2 * PAGE
    while engine.busy:
        engine.step()
    assert llm.stats().prefill_tokens == read_again
    for prompt, request in zip(prompts, requests, strict=True):
        assert_same(request.result(), cold(llm, prompt, params))


def test_a_benchmark_stores_its_prompts_with_their_state(llm, model, monkeypatch):
    prompt = random_prompt(70, 12)
    store = PromptStore()
    monkeypatch.setattr(f"{LLMEngine.__module__}.Parts", lambda: Parts(target_hooks=Hooks(chunk_store=store)))
    with tiny.load(model, tiny.few_buckets(), drafter=draft_known_text, prefix_cache=False, **OPTIONS) as storing:
        store_prompts(engine_of(storing), [store], [storing._llm_engine.requests.make(prompt, PARAMS)])
        [result] = storing.generate(prompt, PARAMS)
        assert (result.cached_tokens, storing.stats().snapshot_bytes) == (64, 0)
    assert_same(result, cold(llm, prompt))


@pytest.mark.slow
def test_a_hybrid_draft_resumes_too_and_a_repeat_gives_the_same_bits(model):
    document = random_prompt(330, 13)
    sampling = but(PARAMS, max_tokens=13, temperature=1, seed=2)
    options = OPTIONS | {"dtype": "bfloat16", "device_kv_bytes": "8MiB", "proposal_shape": "chain"}
    with tiny.load(model, tiny.few_buckets(), draft_model=model, **options) as llm:
        [draft] = engine_of(llm).drafter.executors
        restore, restored = draft.cache.snapshots.restore, []
        draft.cache.snapshots.restore = lambda history: restored.append(history.length) or restore(history)
        prompts = [document + random_prompt(length, 14) for length in (90, 20)]
        first, again = ([llm.generate(prompt, sampling)[0] for prompt in prompts] for _ in range(2))
        assert [result.cached_tokens for result in first + again] == [0, 288, 416, 336]
        assert restored == [288, 416, 336]
        assert [(each.token_ids, each.logprobs) for each in first] == [
            (each.token_ids, each.logprobs) for each in again
        ]
        assert all(result.rounds <= 4 for result in first + again)  # the target's twin is nearly always right
        assert draft.cache.slots.used == 0


@pytest.mark.slow
def test_questions_repeat_bit_for_bit_on_two_devices_that_run_ahead_under_pressure(model):
    document = random_prompt(650, 15)
    prompts = [document + random_prompt(length, 16) for length in (90, 20)]
    options = {"tail_tokens": 16, "chunk_tokens": 32, "device_kv_bytes": 200_000, "max_num_seqs": 1}
    with tiny.load(model, tiny.small_gpu(buckets=(32,)), dtype="bfloat16", tensor_parallel=2, **options) as llm:
        for prompt, hits in zip(prompts, ([0, 736], [480, 640]), strict=True):
            first, again = (llm.generate(prompt, PARAMS)[0] for _ in range(2))
            assert [first.cached_tokens, again.cached_tokens] == hits
            assert (first.token_ids, first.logprobs) == (again.token_ids, again.logprobs)
        assert llm.stats().streamed_bytes > 0
