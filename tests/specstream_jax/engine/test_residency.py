"""When history leaves the device and comes back, and what room the draft copy gets, in a simulation."""

import pytest

from offload import HostCopy
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.executor.program_set import GPU
from tests.specstream_jax.engine.simulation import PAGE, Simulation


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
