"""Where a running engine keeps its KV, how much of it crosses the link, and that all of it comes back."""

import functools

import jax
import pytest

from tests import tiny
from tests.specstream_jax.engine.helpers import GREEDY, but, held, outputs
from tests.tiny import engine_of, random_prompt


def test_device_memory_does_not_grow_with_the_prompt_and_each_chunk_crosses_once(configure):
    peaks, layout = [], engine_of(configure()).executor.shape.layout
    for length in (160, 960):
        llm = configure(drafter="none", widths=[1])
        stream = llm.stream(random_prompt(length, 11), but(max_tokens=12))
        next(stream)
        offloaded = llm.stats().host_kv_used_bytes
        list(stream)
        stats = llm.stats()
        assert offloaded == (length - 16) // 16 * layout.chunk_bytes  # equation 5
        assert stats.streamed_bytes == offloaded * stats.rounds > 0
        peaks.append(stats.peak_device_kv_bytes)
    assert peaks[0] == peaks[1]


def test_offloaded_chunks_are_in_pinned_host_memory(configure):
    llm = configure()
    stream = llm.stream(random_prompt(100), GREEDY)
    next(stream)
    [history] = engine_of(llm).executor.cache.histories
    assert {layer.sharding.memory_kind for chunk in history.offloaded_chunks() for layer in chunk.host} == {
        "pinned_host"
    }
    stream.close()


@pytest.mark.slow
def test_requests_that_hold_five_times_the_device_budget(configure, plain):
    llm, prompts = configure("crowded"), [random_prompt(160 + 3 * index, 4) for index in range(24)]
    assert (
        sum(map(len, prompts)) * engine_of(llm).executor.shape.layout.token_bytes > 5 * tiny.CROWDED["device_kv_bytes"]
    )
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
        store, late = engine_of(llm).executor._store, []
        copy_to_host = store.copy_to_host

        def slow_copy(pages, raw):
            store.pool = [stall(pool, square)[1] for pool in store.pool]
            chunk = copy_to_host(pages, raw)
            late.append(not chunk.layers[-1].is_ready())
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
        request = llm._llm_engine.requests.make(random_prompt(300, 100 + index), GREEDY)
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
    draft = engine_of(llm).drafter.executors[0]._forward
    monkeypatch.setattr(
        draft, "upload", functools.partial(lambda start, *a, **k: passes.append(a[0]) or start(*a, **k), draft.upload)
    )
    [result] = llm.generate([*document, 8, 9], GREEDY)
    assert (result.cached_tokens, llm.stats().prefill_tokens) == (192, 10)
    assert max(segments.counts.max() for segments in passes) < 16
    assert outputs([result]) == outputs(plain.generate([*document, 8, 9], GREEDY))


def test_a_document_that_arrives_twice_is_computed_and_streamed_once(configure):
    llm, document = configure(drafter="none", widths=[1]), random_prompt(320, 8)
    llm.generate([[*document, 5], [*document, 6]], but(max_tokens=8))
    stats, token_bytes = llm.stats(), engine_of(llm).executor.shape.layout.token_bytes
    assert stats.prefill_tokens < 320 + 32
    assert stats.streamed_bytes <= stats.rounds * 320 * token_bytes


@pytest.mark.parametrize("placement", ["offloaded", "crowded"])
def test_requests_with_other_salts_share_no_kv_in_any_tier_or_in_the_draft(configure, placement):
    llm = configure(placement)
    prompt = random_prompt(70, 31)
    draft_cache = engine_of(llm).drafter.executors[0].cache

    def draft_finds(salt):
        return draft_cache.pages.find(draft_cache.keys_for(prompt, salt)[0]) is not None

    def cached(salt):
        return llm.generate(prompt, but(max_tokens=2, cache_salt=salt))[0].cached_tokens

    assert cached("one") == 0
    assert [draft_finds(salt) for salt in ("one", "other", None)] == [True, False, False]
    assert [cached(salt) for salt in ("one", "other", None)] == [64, 0, 0]
