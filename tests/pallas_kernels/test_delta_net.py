"""Every backend's recurrence, against the rule token by token in float64."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import CPU_SUM_OPTIONS, choose_backend
from pallas_kernels.delta_net import Commit, Memory, Recurrence, Sizes, memory_shapes
from pallas_kernels.delta_net.reference import (
    Inputs,
    Past,
    Tree,
    follow,
    past_in,
    random_inputs,
    random_memory,
    segments_of,
)
from specstream_jax.diagnostics.kernels import check_delta_net

SIZES = Sizes(key_heads=2, value_heads=4, key_dim=32, value_dim=64, taps=4, dtype="bfloat16")
TOKENS, REQUESTS, ROWS, SLOTS = 96, 5, 70, 6


@functools.cache
def compiled(function, **static):
    return jax.jit(functools.partial(function, **static), donate_argnums=0, compiler_options=CPU_SUM_OPTIONS)


class Layer:
    """A backend's memory, and beside it what the rule says that each slot holds."""

    def __init__(self, backend, seed=0, sizes=SIZES, tokens=TOKENS):
        self.sizes = sizes
        self.random = np.random.default_rng(seed)
        self.recurrence = Recurrence(sizes, tokens, min(tokens, REQUESTS), ROWS, choose_backend(backend, "cpu"))
        self.committing = Commit(sizes, REQUESTS, ROWS, self.recurrence.backend)
        self.convolution = self.random.normal(size=(sizes.taps, sizes.channels)).astype(np.float32)
        self.memory = random_memory(sizes, SLOTS, ROWS, self.random)
        self.pasts = [past_in(sizes, self.memory, slot) for slot in range(SLOTS)]

    def inputs(self, tokens):
        return random_inputs(self.sizes, tokens, self.random)

    def tree(self, nodes):
        """Deep, with some branches."""
        return [-1, *(max(node - self.random.geometric(0.6), 0) for node in range(1, nodes))]

    def open(self, slot):
        """It holds what its last request left, which may be NaN."""
        self.memory.state[slot] = self.memory.window.view(self.sizes.dtype)[slot] = np.nan
        self.pasts[slot] = Past(*map(np.zeros_like, self.pasts[slot]))

    def run(self, trees, inputs, runs=True):
        """`inputs` are those of all nodes, the computed ones too. Gives each node's past."""
        new = [
            [part[tree.computed : len(tree.parents)] for part in own] for tree, own in zip(trees, inputs, strict=True)
        ]
        rows = list(map(np.concatenate, zip(*new, strict=True)))
        padding = (0, self.recurrence.num_tokens - len(rows[0])), (0, 0)
        padded = [np.pad(part, padding, constant_values=np.nan) for part in rows]
        plan = self.recurrence.plan(segments_of(trees))
        apply = compiled(_apply, operation=self.recurrence, runs=runs)
        outputs, memory = apply(self.memory, plan, self.convolution, *padded)
        self.memory = Memory(*map(np.array, memory))

        expected = []
        pasts = []
        for tree, own in zip(trees, inputs, strict=True):
            own = Inputs(*(part[: len(tree.parents)] for part in own))
            with np.errstate(all="ignore"):
                wanted, after = follow(self.sizes, self.convolution, self.pasts[tree.slot], own, tree.parents)
            expected.append(wanted[tree.computed :])
            pasts.append(after)
            if tree.writes:
                self.pasts[tree.slot] = after[-1]
        expected = np.pad(np.concatenate(expected), (*padding, (0, 0)))
        sound = np.isfinite(expected).all((1, 2))
        np.testing.assert_allclose(np.asarray(outputs)[sound], expected[sound], atol=1e-5)
        assert not np.isfinite(outputs).all((1, 2))[~sound].any()
        return pasts

    def commit(self, trees, pasts, last_nodes):
        accepted = np.ones(ROWS, bool)  # rows that are nobody's candidates do not count
        rows = [tree.first_row + np.arange(len(tree.parents)) for tree in trees]
        for tree, own, after, node in zip(trees, rows, pasts, last_nodes, strict=True):
            self.pasts[tree.slot] = after[node]
            accepted[own] = False
            while node >= 0:
                accepted[own[node]] = True
                node = tree.parents[node]
        segments = segments_of(trees)
        owners = np.arange(len(trees)).repeat(segments.sizes)
        plan = self.committing.plan(segments.slots, segments.fresh, owners, np.concatenate(rows))
        self.memory = Memory(*map(np.array, compiled(_apply, operation=self.committing)(self.memory, plan, accepted)))

    def check(self, slots=range(SLOTS)):
        for slot in slots:
            state, window = past_in(self.sizes, self.memory, slot)
            np.testing.assert_allclose(state, self.pasts[slot].state, atol=1e-5)
            assert (window == self.pasts[slot].window).all()


def _apply(*arguments, operation, **keywords):
    return operation.apply(*arguments, **keywords)


def chain(nodes):
    return range(-1, nodes - 1)


@pytest.fixture(params=["xla", "pallas"])
def backend(request):
    return request.param


@pytest.mark.parametrize("seed", range(8))
def test_runs_and_trees_in_one_pass_follow_the_rule_and_so_does_their_commit(backend, seed):
    layer = Layer(backend, seed)
    random = layer.random
    for _ in range(3):
        trees = []
        row = 0
        for slot, most in zip(random.permutation(SLOTS), random.permutation([1, 2, 5, 20, 38]), strict=False):
            nodes = random.integers(most // 2, most) + 1
            fresh = random.random() < 0.4
            writes = random.random() < 0.5 and len(trees) != 2
            if fresh:
                layer.open(slot)
            trees.append(Tree(slot, chain(nodes) if writes else layer.tree(nodes), row, 0, fresh, writes))
            row += nodes + random.integers(2)
        before = layer.memory.state.copy(), layer.memory.window.copy()
        pasts = layer.run(trees, [layer.inputs(len(tree.parents)) for tree in trees])
        unwritten = list(set(range(SLOTS)) - {tree.slot for tree in trees if tree.writes})
        for held, earlier in zip(layer.memory, before, strict=False):
            assert held[unwritten].tobytes() == earlier[unwritten].tobytes()

        verified = [index for index, tree in enumerate(trees) if not tree.writes]
        last_nodes = [random.integers(len(trees[index].parents)) for index in verified]
        layer.commit([trees[index] for index in verified], [pasts[index] for index in verified], last_nodes)
        layer.check()


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_grows_from_pass_to_pass_as_far_as_the_frontiers_end(backend, seed):
    layer = Layer(backend, seed)
    parents = [layer.tree(20), layer.tree(50)]
    inputs = [layer.inputs(20), layer.inputs(50)]
    layer.open(4)
    for (one, other), (one_end, other_end) in [((0, 0), (1, 3)), ((1, 3), (2, 22)), ((2, 22), (20, 50))]:
        trees = [Tree(4, parents[0][:one_end], 0, one, fresh=True), Tree(1, parents[1][:other_end], 20, other)]
        pasts = layer.run(trees, inputs)
    layer.commit(trees, pasts, [19, 49])
    layer.check()


def test_a_chain_goes_on_from_its_rows_after_its_start_is_committed(backend):
    layer = Layer(backend)
    inputs = layer.inputs(9)
    drafted = [Tree(2, chain(6), first_row=3)]
    layer.commit(drafted, layer.run(drafted, [inputs]), [1])
    rest = [Tree(2, chain(7), first_row=5, computed=4)]
    layer.commit(rest, layer.run(rest, [Inputs(*(part[2:] for part in inputs))]), [6])
    layer.check()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["query", "key", "value", "log_decay", "beta"])
def test_a_spoilt_token_reaches_only_its_descendants(backend, where, value):
    layer = Layer(backend)
    parents = [-1, 0, 0, 1, 2, 3, *range(4, 26)]  # two long branches, of odd nodes and even ones
    trees = [Tree(0, chain(20), writes=True), Tree(1, parents), Tree(2, chain(3), 28), Tree(3, chain(4), writes=True)]
    inputs = [layer.inputs(len(tree.parents)) for tree in trees]
    for own in inputs[:2]:
        if where in Inputs._fields:
            getattr(own, where)[3] = np.nan
        else:
            own.mixed[3, ["query", "key", "value"].index(where) * 64] = value
    pasts = layer.run(trees, inputs)
    layer.commit(trees[1:3], pasts[1:3], [26, 2])
    layer.check(range(1, SLOTS))


def test_repeated_keys_and_sudden_forgetting_lose_no_precision(backend):
    layer = Layer(backend)
    inputs = layer.inputs(48)
    inputs.mixed[:] = inputs.mixed[0]
    inputs.beta[:] = 1
    inputs.log_decay[:, 0] = 0
    inputs.log_decay[[2, 19], 1] = -5000.3, -np.inf
    trees = [Tree(0, chain(48), writes=True), Tree(1, chain(48))]
    pasts = layer.run(trees, [inputs, inputs])
    layer.commit(trees[1:], pasts[1:], [21])
    layer.check()


def test_plans_of_zeros_change_nothing(backend):
    layer = Layer(backend)
    before = [array.tobytes() for array in layer.memory]
    plan = np.zeros(layer.recurrence.plan_size, np.int32)
    apply = compiled(_apply, operation=layer.recurrence, runs=True)
    outputs, memory = apply(layer.memory, plan, layer.convolution, *layer.inputs(TOKENS))
    plan = np.zeros(layer.committing.plan_size, np.int32)
    memory = compiled(_apply, operation=layer.committing)(memory, plan, np.ones(ROWS, bool))
    assert not outputs.any()
    assert [np.asarray(array).tobytes() for array in memory] == before


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "key_dim"), [("xla", 12), ("pallas", 16)])
def test_a_pass_of_two_tokens_with_other_sizes_and_no_runs(backend, key_dim):
    layer = Layer(backend, sizes=Sizes(1, 3, key_dim, 16, taps=3, dtype="float32"), tokens=2)
    parents = layer.tree(7)
    inputs = layer.inputs(7)
    for computed, nodes in [(0, 1), (1, 3), (3, 5), (5, 7)]:
        trees = [Tree(5, parents[:nodes], ROWS - 7, computed)]
        pasts = layer.run(trees, [inputs], runs=False)
    layer.commit(trees, pasts, [6])
    layer.check()


@pytest.mark.slow
def test_xla_copies_no_array_of_all_slots():
    """So the cost follows the requests of a pass."""
    layer = Layer("xla")
    memory = memory_shapes(SIZES, slots=1 << 14, rows=ROWS)
    plans = [np.zeros(each.plan_size, np.int32) for each in (layer.recurrence, layer.committing)]

    def one_round(memory, plans):
        outputs, memory = layer.recurrence.apply(memory, plans[0], layer.convolution, *layer.inputs(TOKENS))
        return outputs, layer.committing.apply(memory, plans[1], outputs[:ROWS, 0, 0] > 0)

    usage = jax.jit(one_round, donate_argnums=0).lower(memory, plans).compile().memory_analysis()
    assert usage.temp_size_in_bytes < memory.window.size


@pytest.mark.slow
def test_the_check_for_a_card_passes_on_real_head_sizes():
    assert check_delta_net(choose_backend("pallas", "cpu"), "float16").status == "ok"


def test_a_tree_past_the_frontiers_end_is_refused():
    with pytest.raises(ValueError, match="reach row 71"):
        Layer("xla").recurrence.plan(segments_of([Tree(0, chain(2), first_row=ROWS - 1)]))


def test_the_kernels_refuse_a_head_size_that_is_no_power_of_two():
    layer = Layer("pallas", sizes=Sizes(1, 1, 24, 16, 4, "float32"))
    with pytest.raises(ValueError, match=r"24 and 16\. Use attention_backend=xla"):
        layer.run([Tree(0, chain(1))], [layer.inputs(1)])
