"""What a pass tells the draft copy's refresh."""

import numpy as np
import pytest

from offload import PROBE_ROWS, Chunk, History
from pallas_kernels import SoftmaxState, Splits, Tiling
from specstream_jax.core.proposal import Proposal
from specstream_jax.executor.metadata import lay_out
from specstream_jax.executor.refreshing import _log_totals, _probe_rows, plan_refresh
from tests import tiny


def test_a_rows_total_weight_is_that_of_all_its_kv_splits():
    rng, rows = np.random.default_rng(0), 5
    tiling = Tiling(query_rows=4, lines=16, state_rows=64, parallel_lines=8)
    merges = Splits(np.array([[0, 2], [2, 3]]), np.array([9000, 64]), tiling, 64).merges(rows)
    assert merges[0, 2] > 2 and merges[-1, 2] == 1
    maximum = rng.uniform(-200, 200, (2, tiling.state_rows, 3)).astype(np.float32)
    total = rng.uniform(1, 9, maximum.shape).astype(np.float32)
    empty = merges[0, 0] + merges[0, 1]  # a split that has seen no key yet
    maximum[:, empty], total[:, empty] = -np.inf, 0
    weights = total * 2 ** maximum.astype(np.float64)
    exact = [weights[:, first + step * np.arange(count)].sum(1) for first, step, count in merges]
    found = _log_totals(SoftmaxState(maximum, total, None), merges, tiling.lines)
    np.testing.assert_allclose(found, np.log2(exact).swapaxes(0, 1), atol=1e-4)


@pytest.mark.parametrize("sizes", [[1], [64], [2000], [8, 300, 1], [2] * 40], ids=str)
def test_the_readers_of_a_chunk_rank_it_with_their_own_rows_and_equal_weight(sizes):
    ends = np.cumsum(sizes)
    readers = tuple(map(range, ends - sizes, ends))
    rows, weights = map(np.array, _probe_rows(readers))
    assert len(rows) == len(weights) == PROBE_ROWS
    for own in readers[:PROBE_ROWS]:
        assert weights[np.isin(rows, own[-2 * PROBE_ROWS :])].sum() == pytest.approx(1)


def test_a_copy_is_ranked_only_while_it_lacks_a_page():
    with tiny.load(tiny.TINY / "qwen3", tiny.few_buckets(), drafter="self", **tiny.OFFLOADED) as llm:
        executor = tiny.engine_of(llm).executor
        copy = executor.cache.draft_copy
        chunks = [Chunk(bytes([index])) for index in range(9)]

        def is_ranked(count):
            history = History(executor.cache.keys_for([]), chunks=chunks[:count])
            segments = lay_out([history], [Proposal.chain([0])])
            batches = [[chunk] for chunk in history.chunks]
            return any(plan_refresh(copy, segments, [0], batches, executor.shape.exact_pass(1, streamed=True)))

        copy.resize(copy.shape.pages_for_all(9))
        assert [is_ranked(count) for count in (8, 8, 9, 9)] == [True, False, True, False]
        copy.resize(1)
        assert is_ranked(9) and is_ranked(9)
        copy.resize(copy.shape.pages_for_all(9))
        assert [is_ranked(9), is_ranked(9)] == [True, False]
