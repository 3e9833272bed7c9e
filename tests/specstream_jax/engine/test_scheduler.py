"""The scheduler and the tiers, in a simulation."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from offload import SINK_TOKENS, HostCopy
from offload.draft_copy.table import NEVER
from offload.history import NO_SLOT
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.executor.program_set import GPU
from tests.specstream_jax.engine.simulation import PAGE, Simulation, prefixes


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(3, 20),
        host=st.integers(0, 8),
        eager=st.booleans(),
        share=st.booleans(),
        chunk=st.sampled_from([64, 128]),
        tail=st.sampled_from([0, 64, 100]),
        packs=st.booleans(),
        rows=st.sampled_from([16, 128]),
        call=st.sampled_from([None, "one"]),
        copy=st.sampled_from([{}, {"largest_share": 0.2}, {"bits": 16}, None]),
        slots=st.sampled_from([0, 0, 2, 6]),
        snapshots=st.sampled_from([0, 1, 3, 30]),
    )
    def start(self, pages, host, eager, share, chunk, tail, packs, rows, call, copy, slots, snapshots):
        self.call = call
        self.run = Simulation(pages, host, eager, share, chunk, tail, packs, rows, copy, slots, snapshots)

    @rule(wanted=st.booleans())
    def self_draft(self, wanted):
        self.run.cache.placement.copy_pays = lambda _: wanted

    @rule(
        document=st.integers(0, 1),
        shared=st.integers(0, 700),
        own=st.integers(1, 300),
        output=st.integers(1, 400),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    )
    def arrive(self, document, shared, own, output, prompt_logprobs):
        prompt = ([document] * shared + [own + 2] * own)[: self.run.longest - 1]
        self.run.add(
            prompt, min(output, self.run.longest - len(prompt)), self.call, prompt_logprobs, boundaries=[shared]
        )

    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        if requests := self.run.open_requests():
            self.run.scheduler.remove(requests[index % len(requests)])

    @rule(rounds=st.integers(1, 25), accepted=st.integers(1, 8))
    def work(self, rounds, accepted):
        for _ in range(rounds):
            self.run.step(accepted)

    @invariant()
    def every_history_reads_its_own_prefixes(self):
        for request, state in self.run.scheduler.running.items():
            read = self.run.store.read
            kv = [kv for chunk in state.history.chunks for kv in chunk.host or read(chunk.pages)]
            length = state.history.length
            assert (kv + read(state.history.pages))[:length] == prefixes(request.tokens)[:length]

    @invariant()
    def counts_match_holders_and_budgets_hold(self):
        cache = self.run.cache
        chunks = Counter(chunk for history in cache.histories for chunk in history.chunks)
        pages = Counter(page for holder in (*chunks, *cache.histories) for page in holder.pages or ())
        if copy := cache.draft_copy:
            pages.update(copy.pages)
            pages.update(listing.sinks // PAGE for listing in copy.listed.values() if listing.sinks >= 0)
        assert all(chunk.references == count for chunk, count in chunks.items())
        assert cache.pages.references == [pages[page] for page in range(cache.pages.count)]
        assert cache.pages.used == len(pages)
        assert cache.slots.used == len({history.slot for history in cache.histories} - {NO_SLOT})
        assert len(cache.snapshots) <= cache.tiering.snapshots
        layout = cache.layout
        offloaded = sum(
            layout.chunk_bytes if chunk.raw else layout.offloaded_bytes for chunk in chunks if chunk.pages is None
        )
        assert (
            offloaded + cache.chunks.unused_host_bytes
            == cache.chunks.host_bytes
            <= cache.tiering.host_chunks * layout.chunk_bytes
        )

    @invariant()
    def the_draft_copy_lists_offloaded_chunks_with_their_sinks(self):
        copy = self.run.cache.draft_copy
        if copy is None:
            return
        holdings = copy.holdings()
        assert holdings.pages[holdings.pages_since != NEVER].tolist() == copy.pages
        assert (holdings.chunks_since != NEVER).nonzero()[0].tolist() == sorted(
            each.id for each in copy.listed.values()
        )
        assert copy.pages or not copy.listed
        for chunk, (_, sinks) in copy.listed.items():
            assert chunk.references and chunk.host and (sinks >= 0) == chunk.first
            assert not chunk.first or self.run.store.pool[sinks : sinks + SINK_TOKENS] == chunk.host[:SINK_TOKENS]

    def teardown(self):
        if hasattr(self, "run"):
            self.run.drain()
            assert self.run.cache.chunks.host_bytes == self.run.cache.chunks.unused_host_bytes
            assert self.run.cache.pages.used == self.run.cache.slots.used == 0


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=120, stateful_step_count=25)


def test_pressure_offloads_only_what_is_needed_and_history_comes_back():
    run = Simulation(pool_pages=16, host_chunks=20)
    long = run.add([0] * 800, 150)
    for _ in range(8):
        run.step(1)
    assert run.offloaded(long) == 0
    short = run.add([2] * 200, 5)
    while not short.output_length:
        run.step(1)
    assert run.cache.chunks.host_bytes == run.cache.layout.chunk_bytes  # 13 and 4 pages, of 16
    while not short.done:
        run.step(1)
    run.step(1)
    assert run.cache.chunks.host_bytes == 0
    assert run.scheduler.preemptions == 0


def test_offloading_comes_before_queueing_and_queueing_before_preemption():
    for host_chunks, running in ((20, 3), (0, 1)):
        run = Simulation(pool_pages=16, host_chunks=host_chunks)
        for document in range(3):
            run.add([document] * 700, 10)
        run.step()
        assert len(run.scheduler.running) == running
        run.drain()
        assert run.scheduler.preemptions == 0


def test_the_youngest_is_preempted_when_both_tiers_are_outgrown():
    run = Simulation(pool_pages=10, host_chunks=1)
    old, young = run.add([0] * 50, 600), run.add([2] * 50, 600)
    while not run.scheduler.preemptions:
        run.step()
    assert (list(run.scheduler.running), list(run.scheduler.waiting)) == ([old], [young])
    run.drain()
    assert young.output_length == 600


def test_a_long_prefill_shares_rounds_with_decoding_and_lets_a_short_prompt_by():
    run = Simulation(pool_pages=40, host_chunks=0, rows=128)
    long, short = run.add([0] * 2000, 1), run.add([2] * 10, 500)
    rounds = [[(entry.request, entry.max_tokens) for entry in run.step()] for _ in range(3)]
    assert rounds == [[(long, 118), (short, 10)], *[[(long, 120), (short, 8)]] * 2]


def test_a_prefill_takes_turns_with_rounds_that_decoding_fills():
    run = Simulation(pool_pages=40, host_chunks=0)
    long, *short = run.add([0] * 2000, 1), run.add([2] * 10, 500), run.add([3] * 10, 500)
    rounds = [[entry.request for entry in run.step()] for _ in range(5)]
    assert rounds == [[long, *short], short, [long], short, [long]]


def test_requests_beyond_the_rows_of_a_round_take_turns():
    run = Simulation(pool_pages=40, host_chunks=0)
    requests = [run.add([document], 500) for document in range(5)]
    for _ in range(11):
        run.step(1)
    assert [request.output_length for request in requests] == [5] * 5


def test_a_cancelled_prefill_stays_cached():
    run = Simulation(pool_pages=8, host_chunks=20, eager=True)
    request = run.add([0] * 1000, 1)
    for _ in range(4):
        run.step()
    run.scheduler.remove(request)
    again = run.add([0] * 1000, 1)
    run.drain()
    assert (again.cached_tokens, run.prefilled) == (512, 1000)


def test_a_system_prompt_shorter_than_a_chunk_is_reused_by_page():
    for share, cached in ((True, 192), (False, 0)):
        run = Simulation(pool_pages=20, host_chunks=0, share=share, chunk_tokens=512)
        run.add([0] * 200 + [2] * 50, 1)
        run.drain()
        second = run.add([0] * 200 + [3] * 50, 1)
        run.drain()
        assert second.cached_tokens == cached


def test_a_medium_prompt_does_not_wait_out_a_long_one_nor_repeat_its_work():
    run = Simulation(pool_pages=100, host_chunks=0)
    run.add([0] * 4000, 1)
    follower, medium = run.add([0] * 1000 + [2], 1), run.add([3] * 300, 1)
    for _ in range(5):
        run.step()
    assert medium.done
    run.drain()
    assert follower.cached_tokens == 960


def test_history_comes_back_while_the_queue_waits_only_for_a_place():
    run = Simulation(pool_pages=36, host_chunks=20)
    long = run.add([0] * 900, 800)
    while not long.output_length:
        run.step(1)
    hog = run.cache.open(None)
    assert run.cache.reserve(hog, 26 * PAGE)
    run.cache.close(hog)
    for document in range(8):
        run.add([document + 2], 800)
    assert run.offloaded(long)
    for _ in range(3):
        run.step(1)
    assert run.scheduler.waiting
    assert not run.offloaded(long)


def test_requests_on_one_document_share_their_rounds_from_the_first():
    run = Simulation(pool_pages=40, host_chunks=40, eager=True)
    first, second = (run.add([0] * 600 + [question] * 30, 200) for question in (2, 3))
    while not first.output_length > 1:
        run.step(1)
    assert second.output_length == first.output_length
    assert run.prefilled < 630 + 128

    other, later = run.add([1] * 300, 200), run.add([1] * 300 + [2], 200)
    while not later.output_length:
        run.step(1)
    rounds = {frozenset(item.request for item in run.step(1)) for _ in range(6)}
    assert rounds == {frozenset([first, second]), frozenset([other, later])}  # a round has rows for two


def test_a_short_document_that_arrives_twice_is_computed_once():
    run = Simulation(pool_pages=40, host_chunks=0)
    for question in (2, 3):
        run.add([0] * 64 + [question] * 5, 1)
    run.drain()
    assert run.prefilled == 64 + 2 * 5


def test_two_groups_take_turns():
    run = Simulation(pool_pages=40, host_chunks=0)
    first, second = run.add([0], 50), run.add([1], 50)
    run.step()
    assert [[item.request for item in run.step(1, groups=2)] for _ in range(4)] == [[first], [second]] * 2


def test_history_makes_way_for_the_draft_copy_which_shrinks_before_anyone_is_preempted():
    offloaded = {}
    for copy in (None, {}):
        run = Simulation(pool_pages=16, host_chunks=29, copy=copy)
        request = run.add([0] * 1600, run.longest - 1600)
        while not request.output_length:
            run.step()
        offloaded[copy is None] = run.offloaded(request)
    assert offloaded[False] > offloaded[True] > 0 and run.drafts(request)
    assert len(run.cache.draft_copy.pages) <= -(-2 * run.offloaded(request) // 3)  # a page holds three cells
    run.drain()
    assert (len(request.tokens), run.scheduler.preemptions) == (run.longest, 0)


@pytest.mark.parametrize("copy", [{}, {"largest_share": 0.1}, {"bits": 16}], ids=str)
@pytest.mark.parametrize("chunk_tokens", [64, 256])
@pytest.mark.parametrize("requests", [1, 3])
def test_chunks_do_not_shuttle_between_the_tiers_as_requests_grow(copy, chunk_tokens, requests):
    run = Simulation(16 * requests, 400, chunk_tokens=chunk_tokens, packs=True, rows=128, copy=copy)
    first, *_ = (run.add([document] * 900, 2500, "call") for document in range(requests))
    while first.output_length < 24:
        run.step()
    run.store.loaded_back = 0
    while first.output_length < 2400:
        run.step()
    assert run.offloaded(first) and run.store.loaded_back == 0


def test_a_crowd_shares_a_small_copy_and_readers_of_one_document_list_it_once():
    run = Simulation(pool_pages=42, host_chunks=200, rows=128, copy={})
    requests = [run.add([index // 2] * 2600 + [index + 5], 900, "call") for index in range(6)]
    while not all(request.output_length for request in requests):
        run.step()
    for _ in range(60):
        assert len(run.step()) == 6 and all(map(run.drafts, requests))
    copy = run.cache.draft_copy
    assert len(copy.listed) < sum(map(run.offloaded, requests)) * 0.6
    assert len(copy.pages) < copy.shape.pages_for(len(copy.listed)) / 2


def test_the_draft_copy_goes_when_that_lets_all_history_come_back():
    run = Simulation(pool_pages=20, host_chunks=40, copy={})
    request = run.add([0] * 1100, 40)
    while not request.output_length:
        run.step(1)
    hog = run.cache.open(None)
    assert run.cache.reserve(hog, 8 * PAGE)
    run.step(1)
    assert run.drafts(request)
    run.cache.close(hog)
    for _ in range(2):
        run.step(1)
    assert not (run.offloaded(request) or run.cache.draft_copy.pages)


def test_two_groups_do_not_split_a_document():
    run = Simulation(pool_pages=40, host_chunks=40, eager=True)
    readers = [run.add([0] * 600 + [question], 50) for question in (2, 3)]
    while not readers[1].output_length:
        run.step(1)
    assert [item.request for item in run.step(1, groups=2)] == readers


def test_the_draft_copy_does_not_keep_history_off_the_device():
    run = Simulation(pool_pages=24, host_chunks=60, rows=128, copy={})
    short, long = run.add([0] * 1200, 200), run.add([1] * 2500, 1)
    while not long.done:
        run.step(1)
    run.step(1)
    assert not (short.done or run.offloaded(short))


def test_chunks_start_to_leave_before_their_pages_are_needed():
    run = Simulation(pool_pages=12, host_chunks=40, packs=True)
    request, reserve, short = run.add([0] * 2000, 300), run.cache.reserve, []
    run.store.copy_to_host = lambda pages, raw: HostCopy(run.store.read(pages), [True])

    def watching(history, tokens):
        short.append(run.cache.missing_pages(history, tokens) > run.cache.pages.free)
        return reserve(history, tokens)

    run.cache.reserve = watching
    run.drain()
    assert request.output_length == 300 and run.cache.chunks.host_bytes > 0
    assert not any(short)


def test_a_packed_chunk_keeps_its_pages_until_the_next_result():
    run = Simulation(pool_pages=12, host_chunks=40, eager=True, packs=True, share=False)
    request = run.add([0] * 200, 100)
    while not run.cache.chunks.leaving:
        run.step(1)
    [chunk] = run.cache.chunks.leaving
    assert chunk.pages and not run.offloaded(request)
    run.step(1)
    assert chunk.pages is None and run.offloaded(request) == 1


def test_a_first_run_and_its_repeat_have_the_same_last_prefill_chunks():
    run, rounds = Simulation(pool_pages=40, host_chunks=0), []
    for _ in range(2):
        run.add([0] * 300, 2, "call"), run.add([2] * 70, 2, "call")
        rounds.append([])
        while run.open_requests():
            rounds[-1].append([(len(entry.known), entry.logits) for entry in run.step()])
    cold, repeat = rounds
    assert len(cold) > len(repeat) and cold[-len(repeat) :] == repeat
    assert repeat[0] == [(44, "last"), (6, "last")]


def test_a_call_goes_on_decoding_when_raw_chunks_fill_the_host_early():
    run = Simulation(pool_pages=12, host_chunks=7, tail=100, packs=True)
    work = [(1, 258, 30, 191), (1, 0, 290, 49), (0, 0, 597, 70), (0, 607, 682, 275), (1, 206, 460, 99)]
    for index, (document, shared, own, output) in enumerate(work):
        run.add([document] * shared + [index + 2] * own, output, "call")
    run.drain()
    assert 0 < run.scheduler.preemptions < 50


def test_a_lone_call_offloads_in_the_same_round_however_far_the_compiler_has_come():
    def length_at_first_offload(compiled):
        run = Simulation(pool_pages=6, host_chunks=8)
        run.scheduler = Scheduler(run.cache, run.limits, GPU)
        request = run.add([7] * 100, 400)
        while not (run.step(can_offload=compiled) and run.offloaded(request)):
            compiled |= run.scheduler.paused
        return len(request.tokens)

    assert length_at_first_offload(compiled=False) == length_at_first_offload(compiled=True)
