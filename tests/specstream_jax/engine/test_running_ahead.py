"""A GPU's host plans a round while the device runs the last, drafts chains with no wait, and mixes prefill in."""

import dataclasses

import pytest

from specstream_jax.drafting import Drafter
from specstream_jax.drafting.chain_or_tree import SECOND_LOOK, ChainOrTree
from specstream_jax.engine.warm_up import WarmUp
from specstream_jax.executor import Executor
from specstream_jax.executor.sampler import Sampled
from tests import tiny
from tests.specstream_jax.engine.helpers import GREEDY, but, held, outputs
from tests.tiny import engine_of, random_prompt

SAMPLED = but(temperature=0.9, seed=3, logprobs=2)


@pytest.fixture(scope="module")
def resident(talking_model):
    """With room for 160 tokens, so that long outputs preempt each other."""
    options = {"chunk_tokens": 16, "host_kv_bytes": 0, "max_context": 160, "device_kv_bytes": 200_000}
    with tiny.load(talking_model, tiny.small_gpu(), **options) as llm:
        yield llm


@pytest.fixture
def events(monkeypatch):
    """Each batch that is submitted, and None for each read."""
    seen = []
    submit, read = Executor.submit, Sampled.read
    monkeypatch.setattr(Executor, "submit", lambda self, batch, *a: seen.append(batch) or submit(self, batch, *a))
    monkeypatch.setattr(Sampled, "read", lambda *a: seen.append(None) or read(*a))
    return seen


def test_each_round_is_submitted_before_the_last_one_is_read(resident, plain, events):
    [result] = resident.generate(random_prompt(10, 40), but(SAMPLED, max_tokens=6))
    assert [event is None for event in events] == [False, *[False, True] * 5, True]
    [expected] = plain.generate(random_prompt(10, 40), but(SAMPLED, max_tokens=6))
    assert result.token_ids == expected.token_ids
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_request_that_ends_or_leaves_with_a_round_in_flight_spoils_no_other(resident, plain):
    prompts, baseline = [random_prompt(length, 41) for length in (14, 15, 9)], held(resident)
    stop = plain.generate(prompts[0], SAMPLED)[0].token_ids[2]
    params = [but(SAMPLED, stop_token_ids=[stop]), but(SAMPLED, max_tokens=2), SAMPLED]
    leaving = resident.stream(random_prompt(12, 42), GREEDY)
    next(leaving)
    staying = resident.stream(prompts[2], SAMPLED)
    tokens = next(staying).token_ids
    leaving.close()
    resident.reset_stats()
    expected = outputs(plain.generate(prompts, params))
    assert outputs(resident.generate(prompts[:2], params[:2])) == expected[:2]
    assert tokens + [token for delta in staying for token in delta.token_ids] == expected[2][0]
    assert resident.stats().output_tokens == sum(len(ids) for ids, *_ in expected) - len(tokens)
    assert held(resident) == baseline


def test_a_request_is_preempted_while_its_token_is_in_flight(resident, plain):
    prompts, params = [random_prompt(length, 43) for length in (20, 21, 22)], but(SAMPLED, max_tokens=70)
    resident.reset_stats()
    assert outputs(resident.generate(prompts, params)) == outputs(plain.generate(prompts, params))
    assert resident.stats().preemptions > 0


def fill_the_pool(llm, last_outputs):
    """Two requests in step. The first is about to end when the round ahead finds no page for the second."""
    half = engine_of(llm).executor.cache.pages.count // 2 * 16
    prompts = [random_prompt(half - 20, seed) for seed in (49, 50)]
    return prompts, [but(max_tokens=21), but(SAMPLED, max_tokens=21 + last_outputs)]


def test_a_drafter_observes_no_request_that_it_has_closed(resident, plain, monkeypatch):
    class Strict(Drafter):
        def __init__(self):
            requests = set()
            self.open, self.close, self.holds = requests.add, requests.remove, requests.issuperset

        def observe(self, batch, result):
            assert self.holds(entry.request for entry in batch.entries)

    monkeypatch.setattr(engine_of(resident), "drafter", Strict())
    call = fill_the_pool(resident, last_outputs=3)
    resident.reset_stats()
    assert outputs(resident.generate(*call)) == outputs(plain.generate(*call))
    assert resident.stats().preemptions == 1


def test_a_preempted_request_that_its_token_in_flight_ends_does_not_start_over(resident, plain, monkeypatch):
    engine = engine_of(resident)
    prompts, params = fill_the_pool(resident, last_outputs=3)
    params[1] = but(params[1], stop_token_ids=[plain.generate(prompts[1], params[1])[0].token_ids[20]])
    requests = list(map(resident._llm_engine.requests.make, prompts, params))

    def observe(batch, result):
        if requests[1].done:
            assert requests[1] in engine.scheduler.waiting
            raise KeyboardInterrupt

    monkeypatch.setattr(engine.drafter, "observe", observe)
    for request in requests:
        engine.add(request, call=1)
    with pytest.raises(KeyboardInterrupt):
        while engine.busy:
            engine.step()
    assert not engine.busy


def test_an_arrival_is_read_in_the_passes_that_decode(resident, plain, events):
    first = resident.stream(random_prompt(5, 44), GREEDY)
    tokens = next(first).token_ids
    del events[:]
    late = outputs(resident.generate(random_prompt(70, 44), but(max_tokens=1)))
    rows = [[len(entry.known) for entry in batch.entries] for batch in events if batch]
    assert rows[:3] == [[1, 31], [1, 31], [1, 8]]
    assert late == outputs(plain.generate(random_prompt(70, 44), but(max_tokens=1)))
    tokens += [token for delta in first for token in delta.token_ids]
    assert tokens == plain.generate(random_prompt(5, 44), GREEDY)[0].token_ids


def test_a_call_that_runs_ahead_repeats(talking_model):
    options = tiny.OFFLOADED | {"residency": "gpu_first", "device_kv_bytes": 100_000, "pack_history": True}
    prompts = [random_prompt(length, 45) for length in (150, 113)]
    with tiny.load(talking_model, tiny.small_gpu(), dtype="bfloat16", **options) as llm:
        first, again = (
            [each.logprobs for each in llm.generate(prompts, but(SAMPLED, max_tokens=60))] for _ in range(2)
        )
        assert first == again
        assert llm.stats().streamed_bytes > 0


def test_prompts_that_wait_for_a_place_have_the_same_rounds_in_a_repeat(resident, monkeypatch, events):
    scheduler = engine_of(resident).scheduler
    monkeypatch.setattr(scheduler, "limits", dataclasses.replace(scheduler.limits, max_requests=2))
    prompts = [random_prompt(20, seed) for seed in range(51, 55)]
    params = [but(max_tokens=count, seed=count) for count in (3, 4, 5, 6)]

    def rounds():
        del events[:]
        resident.generate(prompts, params)
        batches = ([each for each in batch.entries if each.logits != "none"] for batch in events if batch)
        return [[each.request.params.seed for each in entries] for entries in batches if entries]

    assert rounds() == rounds()


def test_a_wait_for_the_compiler_changes_no_round_of_a_lone_call(configure, monkeypatch, events):
    llm = configure(drafter="none", widths=[1])
    engine = engine_of(llm)

    def reads(waits):
        del events[:]
        engine.add(llm._llm_engine.requests.make(random_prompt(14, 55), GREEDY))
        engine.step()
        with monkeypatch.context() as patch:
            patch.setattr(WarmUp, "can_offload", not waits)
            engine.step()
        while engine.busy:
            engine.step()
        return [event is None for event in events]

    assert reads(waits=True) == reads(waits=False)


def test_a_chain_on_the_device_drafts_what_the_host_would(talking_model, near_draft, plain):
    options = {"draft_model": near_draft, "proposal_shape": "chain", "widths": 6, "prefix_cache": False}
    prompts = [random_prompt(length, 46) for length in (40, 9)]
    with tiny.load(talking_model, tiny.small_gpu(), **tiny.OFFLOADED | options) as llm:
        on_device = llm.generate(prompts, SAMPLED)
        assert llm.stats().accept_length > 1.5
        on_host = llm.generate(prompts, but(SAMPLED, logit_bias={5: 0}))  # which any logits processor asks for
    assert [each.rounds for each in on_device] == [each.rounds for each in on_host]
    assert outputs(on_device) == outputs(plain.generate(prompts, SAMPLED))


def test_the_first_transfer_crosses_before_its_round(configure):
    llm = configure(drafter="none", widths=[1])
    stream, executor = llm.stream(random_prompt(100, 47), GREEDY), engine_of(llm).executor
    next(stream)
    next(stream)
    first_batch = executor.cache.histories[0].offloaded_chunks()[:2]
    assert executor._staging.take_prefetched(first_batch, layer=0)
    assert not executor._staging.take_prefetched(first_batch, layer=0)
    stream.close()


def test_large_transfer_batches_follow_a_small_one(talking_model, plain):
    program_set, prompt = tiny.small_gpu(transfer_bytes=5 * 8192), random_prompt(16 * 16 + 3, 48)
    with tiny.load(talking_model, program_set, **tiny.OFFLOADED | {"device_kv_bytes": "4MiB"}) as llm:
        executor = engine_of(llm).executor
        stream = llm.stream(prompt, GREEDY)
        tokens = next(stream).token_ids
        batches = executor.streaming.batches(executor.cache.histories, 2, executor.shape.staging_slots)
        assert list(map(len, batches)) == [2, 5, 5, 2, 1]
        tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == plain.generate(prompt, GREEDY)[0].token_ids


@pytest.mark.parametrize(("tree_tokens", "chains"), [(3, True), (4, False)])
def test_a_chain_is_chosen_where_its_time_outweighs_the_tokens_of_a_tree(tree_tokens, chains):
    choice, chosen = ChainOrTree(), []
    for _ in range(10 * SECOND_LOOK):
        chosen.append(chain := choice.wants_chain((4, 0)))
        choice.record_seconds((4, 0), chain, 0.85 if chain else 1.0)
        if not chain:
            choice.record_tree(tree_tokens, by_its_chain=3)
    assert chosen[-SECOND_LOOK:].count(chains) == SECOND_LOOK - 1
