"""The tier below the prefix cache, over a store whose speed the test controls."""

import contextlib
import itertools
import time
from concurrent.futures import Future

import jax
import numpy as np
import pytest

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.bench.prompt_store import PromptStore
from specstream_jax.engine.assembly import Parts
from specstream_jax.executor import Hooks
from tests import tiny
from tests.specstream_jax.engine.helpers import but
from tests.tiny import engine_of, random_prompt

PARAMS = but(max_tokens=5, logprobs=1)
PAGE, CHUNK = 64, 128
OPTIONS = {"chunk_tokens": CHUNK, "tail_tokens": 16, "max_num_seqs": 2}

_seeds = itertools.count()


class Store(PromptStore):
    def __init__(self):
        super().__init__()
        self.records = self._records
        self.reset()

    def reset(self):
        self.records.clear()
        self.filling = self.roomy = self.fast = True
        self.reads, self.touched, self.damaged = [], set(), set()

    def has_room(self, nbytes):
        return self.roomy

    def save(self, key, arrays, **fields):
        assert key not in self.records and fields["parent"] in (None, *self.records)
        return super().save(key, arrays, **fields)

    def touch(self, keys):
        self.touched.update(keys)

    def load(self, key):
        self.reads.append((key, Future()))
        if self.fast:
            self.answer()
        return self.reads[-1][1]

    def answer(self):
        for key, future in self.reads:
            if key in self.damaged:
                self.damaged.remove(key)
                del self.records[key]
            if not future.done():
                future.set_result(self.records.get(key))

    def keys(self, kind):
        return [key for key, record in self.records.items() if record.kind == kind]


@contextlib.contextmanager
def storing(model, program_set=None, **options):
    parts = Parts(target_hooks=Hooks(chunk_store=Store()), draft_hooks=Hooks(chunk_store=Store()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{LLMEngine.__module__}.Parts", lambda: parts)
        llm = tiny.load(tiny.TINY / model, program_set or tiny.few_buckets(), **OPTIONS | options)
    with llm:
        yield llm


@pytest.fixture(scope="module")
def shared():
    with storing("qwen3", device_kv_bytes="768KiB") as llm:
        yield llm


@pytest.fixture
def llm(shared):
    yield shared
    assert_nothing_held(shared)
    assert engine_of(shared).reset_prefix_cache()
    store_of(shared).reset()


def store_of(llm):
    return engine_of(llm).executor.tier.chunk_store


def assert_nothing_held(llm):
    engine = engine_of(llm)
    for executor in (engine.executor, *engine.drafter.executors):
        cache = executor.cache
        assert not (cache.pages.used or cache.slots.used or cache.histories or cache.chunks.any_in_use)
        assert not executor.tier.restorer.awaited


def text(length):
    return random_prompt(length, next(_seeds))


def ask(llm, prompt, params=PARAMS):
    return llm.generate(prompt, params)[0]


def after_restart(llm, prompt, params=PARAMS):
    assert engine_of(llm).reset_prefix_cache()
    llm.reset_stats()
    return ask(llm, prompt, params)


def bits(result):
    return result.token_ids, result.logprobs, result.rounds


def add(llm, prompt, params=PARAMS):
    request = llm._llm_engine.requests.make(prompt, params)
    engine_of(llm).add(request)
    return request


def drain(llm):
    while engine_of(llm).busy:
        engine_of(llm).step()


@pytest.mark.parametrize("document_tokens", [3 * CHUNK + PAGE + 5, 3 * CHUNK - 10])
def test_another_question_finds_every_page_of_the_document(llm, document_tokens):
    document = text(document_tokens)
    ask(llm, document + text(70))
    prompt = document + text(20)
    in_memory = ask(llm, prompt)
    store = store_of(llm)
    store.reset()
    after_restart(llm, document + text(70))
    restored = after_restart(llm, prompt)
    assert restored.cached_tokens == in_memory.cached_tokens == document_tokens // PAGE * PAGE
    assert bits(restored) == bits(in_memory)


def test_a_history_larger_than_the_device_goes_straight_to_the_host(llm, monkeypatch):
    executor = engine_of(llm).executor
    prompt = text(executor.cache.pages.count * PAGE + 3 * CHUNK + 9)
    first = ask(llm, prompt)
    assert sum(record.tokens for record in store_of(llm).records.values()) == len(prompt) // PAGE * PAGE
    monkeypatch.setattr(executor._store, "copy_to_host", None)
    restored = after_restart(llm, prompt)
    assert restored.cached_tokens == len(prompt) // PAGE * PAGE
    assert llm.stats().streamed_bytes and bits(restored) == bits(first)


def test_a_gap_is_computed_and_replaced_and_the_rest_is_restored(llm):
    prompt = text(5 * CHUNK + 9)
    first = ask(llm, prompt)
    store = store_of(llm)
    key = store.keys("chunk")[1]
    store.damaged.add(key)
    restored = after_restart(llm, prompt)
    assert restored.token_ids == first.token_ids and key in store.records
    assert 2 * CHUNK < restored.cached_tokens < 5 * CHUNK
    assert restored.cached_tokens + llm.stats().prefill_tokens == len(prompt)


def test_a_hit_in_memory_renews_the_records_and_writes_those_that_are_gone(llm):
    prompt = text(3 * CHUNK + PAGE + 9)
    ask(llm, prompt)
    store = store_of(llm)
    before = dict(store.records)
    first = store.keys("chunk")[0]
    for key in before.keys() - {first}:
        del store.records[key]
    ask(llm, prompt)
    assert not store.reads and first in store.touched and store.records.keys() == before.keys()
    for key, record in before.items():
        np.testing.assert_equal(store.records[key].arrays, record.arrays)


def test_a_slow_disk_delays_no_round_and_gets_all_while_the_engine_is_idle(llm):
    store = store_of(llm)
    store.roomy = False
    prompt = text(6 * CHUNK + 9)
    first = ask(llm, prompt)
    backlog = engine_of(llm).executor.tier.backlog
    assert not store.records and len(backlog._copied) <= 2
    store.roomy = True
    for _ in range(2000):
        if len(backlog):
            time.sleep(0.005)
    assert len(store.keys("chunk")) == 6
    assert bits(after_restart(llm, prompt)) == bits(first)


def test_what_memory_evicts_before_a_slow_disk_takes_it_is_reported(llm, caplog):
    store = store_of(llm)
    store.roomy = False
    pool_tokens = engine_of(llm).executor.cache.pages.count * PAGE
    for _ in range(4):
        ask(llm, text(pool_tokens // 2))
    store.roomy = True
    engine_of(llm).finish_writes()
    assert engine_of(llm).executor.tier.lost_records and caplog.text.count("too slow") == 1


def test_nothing_waits_for_a_disk_that_fails(llm):
    store = store_of(llm)
    store.roomy = False
    ask(llm, text(3 * CHUNK))
    store.filling = False
    engine_of(llm).finish_writes()
    assert not (store.records or len(engine_of(llm).executor.tier.backlog))


def test_requests_wait_for_their_own_reads_while_another_decodes(llm):
    prompt = text(3 * CHUNK + 9)
    first = ask(llm, prompt)
    engine = engine_of(llm)
    engine.reset_prefix_cache()
    store = store_of(llm)
    store.fast = False
    waiting, other = add(llm, prompt), add(llm, text(9))
    while not other.done:
        engine.step()
    twin = add(llm, prompt)
    engine.step()
    assert not engine.reset_prefix_cache()
    assert len(store.reads) == 3 and not waiting.output_length
    store.answer()
    drain(llm)
    assert len(store.reads) == 3
    for request in (waiting, twin):
        assert (request.cached_tokens, request.result().token_ids) == (3 * CHUNK, first.token_ids)


def interrupt_a_restore(llm, prompt, how):
    first = ask(llm, prompt)
    engine = engine_of(llm)
    engine.reset_prefix_cache()
    store = store_of(llm)
    store.fast = False
    store.reads.clear()
    other, request = add(llm, text(9), but(PARAMS, max_tokens=9)), add(llm, prompt)
    engine.step()
    key, future = store.reads[0]
    future.set_result(store.records[key])
    engine.step()
    assert engine.executor.cache.pages.used > CHUNK // PAGE and not other.done
    {"abort": lambda: engine.remove(request), "preempt": engine.scheduler._preempt_youngest}.get(
        how, engine._start_over
    )()
    assert all(future.cancelled() for _, future in store.reads[1:])
    store.fast = True
    drain(llm)
    assert request.tokens[len(prompt) :] == ([] if how == "abort" else first.token_ids)
    assert_nothing_held(llm)


@pytest.mark.parametrize("how", ["abort", "preempt", "recover"])
def test_an_interrupted_restore_leaks_nothing(llm, how):
    interrupt_a_restore(llm, text(3 * CHUNK + 9), how)


@pytest.mark.slow
def test_a_hybrid_and_its_mtp_head_come_back_or_fall_back_to_an_earlier_snapshot():
    with storing("qwen3_5", drafter="mtp", widths=4, device_kv_bytes="8MiB") as llm:
        store = store_of(llm)
        [head] = engine_of(llm).drafter.executors
        prompt = text(6 * CHUNK + PAGE + 9)
        first = ask(llm, prompt)
        restored = after_restart(llm, prompt)
        assert restored.cached_tokens == 6 * CHUNK + PAGE and bits(restored) == bits(first)
        assert len(head.tier.chunk_store.reads) == 7

        store.damaged.add(store.keys("state")[-1])
        fallen_back = after_restart(llm, prompt)
        assert 0 < fallen_back.cached_tokens < 6 * CHUNK and fallen_back.token_ids == first.token_ids
        store.damaged.add(store.keys("chunk")[1])
        past_a_gap = after_restart(llm, prompt)
        assert 0 < past_a_gap.cached_tokens < 6 * CHUNK and past_a_gap.token_ids == first.token_ids
        assert after_restart(llm, prompt).cached_tokens == 6 * CHUNK + PAGE
        for how in ("abort", "preempt", "recover"):
            interrupt_a_restore(llm, text(3 * CHUNK + 9), how)


@pytest.mark.slow
def test_packed_chunks_and_a_draft_come_back_and_the_first_round_is_self_drafted():
    options = {"residency": "offload", "pack_history": True, "dtype": "bfloat16", "device_kv_bytes": "8MiB"}
    drafting = {"drafter": "self", "draft_model": tiny.TINY / "qwen3", "widths": 8}
    with storing("qwen3", tiny.small_gpu(buckets=(32,)), **options, **drafting) as llm:
        engine = engine_of(llm)
        store = store_of(llm)
        [draft] = engine.drafter.executors
        prompt = text(4 * CHUNK + PAGE + 9)
        params = but(PARAMS, max_tokens=12)
        first = ask(llm, prompt, params)
        restored = after_restart(llm, prompt, params)
        assert bits(restored) == bits(first)
        assert restored.cached_tokens == draft.tier.restored_tokens == 4 * CHUNK + PAGE
        assert all(store.records[key].arrays["0"].ndim == 1 for key in store.keys("chunk"))

        engine.reset_prefix_cache()
        request = add(llm, prompt, params)
        while not request.rounds:
            engine.step()
        assert request in engine.drafter._able
        drain(llm)

        store.damaged.add(store.keys("chunk")[1])
        assert after_restart(llm, prompt, params).cached_tokens == 3 * CHUNK + PAGE

        pack = engine.executor._store.copy_to_host
        overflowed = [jax.numpy.zeros(1, bool)]
        engine.executor._store.copy_to_host = lambda pages, raw: pack(pages, raw)._replace(
            flags=() if raw else overflowed
        )
        store.reset()
        first = after_restart(llm, prompt, params)
        assert bits(after_restart(llm, prompt, params)) == bits(first)
        assert [store.records[key].arrays["0"].ndim for key in store.keys("chunk")] == [5] * 4
        assert_nothing_held(llm)
