import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import Heads, Splits, Tiling, choose_backend, tree_intervals

spans = st.tuples(st.integers(0, 200), st.integers(0, 200)).map(sorted)


def blocks_over(sources):
    return st.lists(st.tuples(*[spans] * sources), min_size=1, max_size=5)


@given(st.sampled_from([2, 6]).flatmap(blocks_over), st.integers(1, 8))
def test_kv_splits_cover_each_token_once_and_are_all_merged(block_spans, parallel_lines):
    blocks = np.array([(4 * index, 4) for index in range(len(block_spans))])
    splits = Splits(blocks, np.diff(block_spans).sum((1, 2)), Tiling(4, 16, 60, parallel_lines), 16)
    work = splits.work(np.array(block_spans), first=True)
    live = work[work[:, 2] > 0]
    written = [(line[0] + offset, line[1] + offset) for line in live.tolist() for offset in range(line[2])]
    merges = enumerate(splits.merges(24).tolist())
    assert sorted(written) == sorted(
        (first + step * nth, row) for row, (first, step, count) in merges for nth in range(count)
    )
    assert len(dict(written)) == len(written) and max(written)[0] < 60
    for (row, _), sources in zip(blocks, block_spans, strict=True):
        for source, span in enumerate(sources):
            pieces = live[live[:, 1] == row, 3 + 2 * source : 5 + 2 * source]
            assert [token for piece in pieces for token in range(*piece)] == list(range(*span))


@given(st.integers(8192, 131072), st.lists(st.integers(1, 2000), max_size=63), st.sampled_from([1, 4, 8]))
def test_a_long_history_among_short_ones_is_shared_out_evenly(long, short, kv_heads):
    keys = np.array([long, *short])
    tiling = choose_backend("pallas", "gpu", 90).tiling(128, Heads(kv_heads, 4, 128, "bfloat16"), 64)
    splits = Splits(np.array([(row, 1) for row in range(len(keys))]), keys, tiling, 64)
    work = splits.work(np.array([[(0, count)] for count in keys]))
    shares = np.diff(work[work[:, 2] > 0, 3:])
    assert shares.max() <= max(2 * shares.mean(), 4 * 64)
    assert len(shares) * kv_heads >= min(132, long // 128)


@given(st.integers(1, 20).flatmap(lambda size: st.tuples(*(st.integers(-1, node - 1) for node in range(size)))))
def test_intervals_show_a_node_exactly_its_ancestors(parents):
    enter, leave = tree_intervals(parents)
    for node in range(len(parents)):
        lineage = [node]
        while parents[lineage[-1]] >= 0:
            lineage.append(parents[lineage[-1]])
        assert {key for key in range(len(parents)) if enter[key] <= enter[node] < leave[key]} == set(lineage)
