import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import Tiling, plan_work, tree_intervals

spans = st.tuples(st.integers(0, 200), st.integers(0, 200)).map(sorted)


@given(st.lists(st.tuples(spans, spans), min_size=1, max_size=5), st.integers(1, 8))
def test_lanes_cover_each_token_once(block_spans, kv_splits):
    blocks = np.array([(4 * index, 4) for index in range(len(block_spans))])
    work = plan_work(blocks, np.array(block_spans), Tiling(4, kv_splits, 16), 16)
    live = work[work[:, 2] > 0]
    assert len({(kv_split, row) for kv_split, row in live[:, :2].tolist()}) == len(live)
    for (row, _), sources in zip(blocks, block_spans, strict=True):
        for source, span in enumerate(sources):
            pieces = live[live[:, 1] == row, 3 + 2 * source : 5 + 2 * source]
            assert [token for piece in pieces for token in range(*piece)] == list(range(*span))


@given(st.integers(1, 20).flatmap(lambda size: st.tuples(*(st.integers(-1, node - 1) for node in range(size)))))
def test_intervals_show_a_node_exactly_its_ancestors(parents):
    enter, leave = tree_intervals(parents)
    for node in range(len(parents)):
        lineage = [node]
        while parents[lineage[-1]] >= 0:
            lineage.append(parents[lineage[-1]])
        assert {key for key in range(len(parents)) if enter[key] <= enter[node] < leave[key]} == set(lineage)
