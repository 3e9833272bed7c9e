"""Where a model with recurrent layers resumes. The simulation checks each slot's state before every pass."""

import pytest

from tests.specstream_jax.engine.simulation import PAGE, Simulation

DOCUMENT = [0] * 3000


def hybrid(**changes):
    return Simulation(**{"pool_pages": 200, "host_chunks": 0, "slots": 6, "snapshots": 30} | changes)


def cached(run, prompt, output=1, **keywords):
    request = run.add(prompt, output, **keywords)
    run.drain()
    return request.cached_tokens


def whole_pages(tokens):
    return tokens // PAGE * PAGE


@pytest.mark.parametrize("length", [1, PAGE, PAGE + 1, 700])
def test_a_repeat_resumes_at_the_last_page_and_has_the_same_last_chunk(length):
    run, last_chunks = hybrid(), []
    for _ in range(2):
        request = run.add([0] * length, 1)
        while not request.done:
            [entry] = run.step()
        last_chunks.append(entry.known)
    assert request.cached_tokens == whole_pages(length - 1)
    assert last_chunks == [[0] * (length - request.cached_tokens)] * 2


@pytest.mark.parametrize("question", [5, 100, 200, 600])
@pytest.mark.parametrize("tiers", [{}, {"pool_pages": 12, "host_chunks": 60, "chunk_tokens": 256}], ids=str)
def test_a_second_question_reads_little_of_an_unmarked_document_again(question, tiers):
    run = hybrid(**tiers)
    cached(run, DOCUMENT + [2] * question)
    assert len(run.cache.snapshots) <= 4
    assert len(DOCUMENT) - cached(run, DOCUMENT + [3] * 20) <= 3 * question + 2 * run.cache.layout.chunk_tokens


def test_a_third_question_resumes_where_the_first_two_forked():
    run = hybrid()
    hits = [cached(run, DOCUMENT + [question] * 700) for question in (2, 3, 4)]
    assert 0 == hits[0] < hits[1] < hits[2] == whole_pages(len(DOCUMENT))


def test_a_repeat_reads_the_same_pages_as_a_first_run_that_read_cached_text_again():
    run, pages = hybrid(), []
    cached(run, DOCUMENT + [2] * 700)
    for _ in range(2):
        request = run.add(DOCUMENT + [3] * 20, 50)
        while not request.output_length:
            run.step()
        pages.append(run.scheduler.history(request).resident_pages()[: 3019 // PAGE])
        run.drain()
    assert pages[0] == pages[1]


def test_the_end_of_a_long_message_is_known_at_once():
    run = hybrid()
    cached(run, DOCUMENT + [2] * 700, boundaries=[3000, 3697])
    assert cached(run, DOCUMENT + [3] * 20) == whole_pages(3000)


def test_the_next_turn_resumes_before_an_opening_that_crosses_a_page():
    run = hybrid()
    turn = [0] * (3 * PAGE - 2)
    cached(run, turn + [2] * 5, 30, boundaries=[len(turn)])
    assert cached(run, turn + [3] * 90) == 2 * PAGE


@pytest.mark.parametrize("call", [None, "one"])
def test_requests_that_arrive_together_read_what_they_share_once(call):
    run = hybrid()
    chapter = DOCUMENT + [2] * 1000
    prompts = [DOCUMENT + [3] * 700, chapter + [4] * 700, chapter + [5] * 700, [0] * 1000 + [6] * 700]
    requests = [run.add(prompt, 2, call) for prompt in [*prompts, prompts[0]]]
    run.drain()
    assert [request.cached_tokens for request in requests] == [0, *map(whole_pages, (3000, 4000, 1000, 3699))]


def test_a_request_that_joins_late_waits_for_the_fork_and_goes_on_if_its_leader_is_cancelled():
    for cancelled in (False, True):
        run = hybrid()
        leader = run.add(DOCUMENT + [2] * 700, 1)
        for _ in range(5):
            run.step()
        follower = run.add(DOCUMENT + [3] * 700, 1)
        run.step()
        if cancelled:
            run.scheduler.remove(leader)
        run.drain()
        assert follower.done and follower.cached_tokens == (0 if cancelled else whole_pages(3000))


def test_snapshots_keep_to_their_salt():
    run = hybrid()
    assert [cached(run, [0] * 200, salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 192]


@pytest.mark.parametrize("changes", [{"share": False}, {"snapshots": 0}], ids=str)
def test_without_snapshots_nothing_is_reused(changes):
    run = hybrid(**changes)
    assert [cached(run, [0] * 700) for _ in range(2)] == [0, 0]
    assert len(run.cache.snapshots) == 0


def test_a_document_outlasts_a_burst_of_short_prompts_but_not_for_ever():
    def hit_after(burst):
        run = hybrid(pool_pages=600, snapshots=8)
        cached(run, DOCUMENT)
        for index in range(burst):
            assert [cached(run, [index + 2] * 70) for _ in range(2)] == [0, PAGE]
        assert len(run.cache.snapshots) == 8
        return cached(run, DOCUMENT)

    assert (hit_after(30), hit_after(250)) == (whole_pages(3000), 0)


def test_a_preempted_request_resumes_from_its_prompt():
    run = hybrid(pool_pages=14)
    _, young = run.add([0] * 50, 400), run.add([2] * 200, 600)
    while not run.scheduler.preemptions:
        run.step()
    before, length = run.prefilled, len(young.tokens)
    run.drain()
    assert young.output_length == 600 and run.prefilled - before == length - whole_pages(200)


def test_rounds_keep_to_the_slots_and_to_the_rows_of_the_frontier():
    run = hybrid(slots=3, rows=128, decoding_rows=16)
    requests = [run.add([index], 40) for index in range(5)]
    assert [len(run.step()) for _ in range(3)] == [3, 2, 2]
    run.drain()
    assert all(request.output_length == 40 for request in requests)
