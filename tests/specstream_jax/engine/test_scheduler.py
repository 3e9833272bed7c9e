"""Who runs in which round, and what they share, in a simulation."""

from tests.specstream_jax.engine.simulation import Simulation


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


def test_a_prompt_that_starts_over_counts_its_cached_tokens_once():
    run = Simulation(pool_pages=60, host_chunks=0)
    run.add([0] * 641, 1)
    run.drain()
    request = run.add([0] * 640 + [2] * 300, 1)
    run.step()
    assert request.cached_tokens == 640
    run.scheduler.requeue_all()
    run.drain()
    assert request.cached_tokens == 640 + 128  # this cache has kept its contents, as a disk would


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


def test_two_groups_do_not_split_a_document():
    run = Simulation(pool_pages=40, host_chunks=40, eager=True)
    readers = [run.add([0] * 600 + [question], 50) for question in (2, 3)]
    while not readers[1].output_length:
        run.step(1)
    assert [item.request for item in run.step(1, groups=2)] == readers
