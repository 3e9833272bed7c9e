"""Random problems at a model's shapes, each as a program of a backend's kernels and with XLA's answer."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from offload import SINK_TOKENS
from pallas_kernels import (
    CPU_SUM_OPTIONS,
    Backend,
    Source,
    Splits,
    TreeMask,
    quantised_kv,
    sort_into_tiles,
    tree_intervals,
)
from pallas_kernels.contract import SPANS
from pallas_kernels.runtime import Devices, Program, Spec
from pallas_kernels.xla_fold import XlaBackend
from specstream_jax.executor import ExecutorShape

_DRAWS = 262_147  # a prime number of them, repeated: that costs only a copy, and leaves all rows distinct
_QUERY_SCALE = 1.5  # a few keys then matter to each row, so a wrong one shows
_SLOT_PAGES = 2
_HEAD_SHARES = (0.9, 0.3, 0.0, 0.2)  # of the pages, how many each KV head has a cell for, in turn
_XLA_ROWS = 32  # in one call
_EXPERTS = 3

Spans = Int[np.ndarray, "requests sources 2"]


class Problem(Protocol):
    name: str
    program: Program
    reference: Program  # which other problems may share

    def run(self) -> Any:
        """Issues the program."""

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        """The backend's and XLA's, from every device, each as [rows, values]."""


class TwoWays:
    """A problem that a kernel's program and one of XLA's solve whole. XLA's takes the `plain` arguments."""

    def __init__(self, name: str, program: Program, reference: Program, arguments: Any, plain: Any) -> None:
        self.name = name
        self.program = program
        self.reference = reference
        self._arguments = arguments
        self._plain = plain

    def run(self) -> Array:
        return self.program(*self._arguments)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        return by_row(np.asarray(self.run())), by_row(np.asarray(self.reference(*self._plain)))


class AgainstXla(TwoWays):
    """One function, which takes the backend first, on a backend and on XLA."""

    def __init__(self, name: str, devices: Devices, backend: Backend, solve: Callable[..., Array], inputs: Any) -> None:
        arguments = devices.upload(inputs)
        program, reference = (
            program_of(f"{name} ({each.name})", devices, functools.partial(solve, each), arguments)
            for each in (backend, XlaBackend())
        )
        super().__init__(name, program, reference, arguments, arguments)


class Form(enum.Enum):
    RESIDENT = "resident KV"
    STREAMED = "streamed KV"
    QUANTISED = "4-bit copies"


class _Arrays(NamedTuple):
    pool: Any
    frontier: Any
    page_table: Any
    cells: Any


class RandomKV:
    """One layer's histories, in scattered pages whose unused ends hold NaN.

    After those the pool has pages that serve as staging slots. Cells lie among the histories' own rows.
    """

    def __init__(self, shape: ExecutorShape, lengths: Sequence[int]) -> None:
        self.shape = shape
        self.known_answers: dict[object, np.ndarray] = {}  # XLA's, which no backend's setting changes
        layout = shape.layout
        page_tokens = layout.page_tokens
        random = np.random.default_rng(0)
        self.lengths = np.array(lengths)
        counts = -(-self.lengths // page_tokens)
        self.starts = (counts.cumsum() - counts) * page_tokens
        self.first_slot_page = int(counts.sum())
        page_table = random.permutation(self.first_slot_page)

        page = (2, layout.kv_heads, page_tokens, layout.head_dim)
        pool = repeated_normal(
            random, (self.first_slot_page + max(shape.staging_slots, 1) * _SLOT_PAGES, *page), layout.dtype
        )
        cells = _scatter_cells(random, pool, page_table, cell_bits(shape))
        for end in self.starts + self.lengths:
            if end % page_tokens:
                pool[page_table[end // page_tokens], :, :, end % page_tokens :] = np.nan
        frontier = repeated_normal(random, (shape.frontier_pages, *page), layout.dtype)

        stored = (pages.view(layout.stored_dtype) for pages in (pool, frontier))
        tables = (table.astype(np.int32) for table in (page_table, cells))
        self.arrays = layout.devices.upload(_Arrays(*stored, *tables))

    @functools.cached_property
    def reference(self) -> Program:
        """XLA's fold, a row at a time. So one small program serves every problem, and shares no work list with any."""
        xla = XlaBackend()

        def attend(arrays: _Arrays, queries: Array, mask: TreeMask, work: Array) -> Array:
            def one_query(query: Float[Array, "kv_heads head_dim"], order: Array, line: Array) -> Array:
                sources = _resident_sources(arrays, mask._replace(order=order[None]))
                sources += _quantised_sources(arrays, self.shape)
                state = xla.first_fold(1, query[:, None, None], sources, line[None])
                return xla.finish(state, line[None], jnp.float32)[0, :, 0]

            # Given a whole group, XLA's fold joins its sums in a way that needs more shared memory than a GPU has.
            one_row = jax.vmap(one_query, in_axes=(1, None, None), out_axes=1)
            return lax.map(lambda inputs: one_row(*inputs), (queries, mask.order, work))[None]

        kv_heads, group, head_dim, dtype = self.shape.heads
        spec = self.shape.model.devices.spec
        rows = (_XLA_ROWS, kv_heads, group, head_dim)
        edges = spec((self.shape.frontier_pages * self.shape.layout.page_tokens,), jnp.int32)
        mask = TreeMask(spec((_XLA_ROWS,), jnp.int32), edges, edges)  # type: ignore[arg-type]
        arguments = (self.arrays, spec(rows, dtype), mask, spec((_XLA_ROWS, SPANS + 8), jnp.int32))
        return program_of("XLA's attention", self.shape.model.devices, attend, arguments)


class Attention:
    """A tree of new tokens after each history, in a bucket of `rows`: the folds of one form, and the merge."""

    def __init__(
        self, kv: RandomKV, backend: Backend, form: Form, rows: int, trees: Sequence[Sequence[int]], slots: int = 0
    ) -> None:
        """A tree is the parent of each node. `slots` are those of a streamed fold."""
        self.name = f"attention over {form.value} for {rows} rows"
        self.reference = kv.reference
        self._kv = kv
        self._backend = backend
        self._form = form
        self._slots = slots
        self._question = (form, rows, tuple(map(tuple, trees)), slots)
        shape = kv.shape
        self._widths = np.array(list(map(len, trees)))
        self._tiling = backend.tiling(rows, shape.heads, max(len(trees), min(rows, shape.max_requests)))
        kv_heads, group, head_dim, dtype = shape.heads
        self._queries = repeated_normal(
            np.random.default_rng(1), (kv_heads, rows, group, head_dim), dtype, _QUERY_SCALE
        )
        self._mask = _tree_mask(trees, rows, shape.frontier_pages * shape.layout.page_tokens)
        self._spans = self._lay_out()
        devices = shape.model.devices
        self._arguments = (kv.arrays, *devices.upload((self._queries, self._mask, *self._work_lists(rows))))
        self.program = program_of(self.name, devices, self._attend, self._arguments)

    def run(self) -> Array:
        return self.program(*self._arguments)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        found = np.asarray(self.run())[:, : self._widths.sum()]
        known = self._kv.known_answers
        if self._question not in known:
            known[self._question] = self._expected()
        return by_row(found), by_row(known[self._question])

    def _expected(self) -> Float[np.ndarray, "devices rows kv_heads group head_dim"]:
        count = self._widths.sum()
        spans = np.repeat(self._spans, self._widths, axis=0).reshape(count, -1)
        work = np.column_stack([np.tile([0, 0, 1], (count, 1)), spans]).astype(np.int32)
        parts = []
        for first in range(0, count, _XLA_ROWS):
            rows = np.minimum(np.arange(first, first + _XLA_ROWS), count - 1)
            inputs = (self._queries.swapaxes(0, 1)[rows], self._mask._replace(order=self._mask.order[rows]), work[rows])
            parts.append(self.reference(self._kv.arrays, *self._kv.shape.model.devices.upload(inputs)))
        return np.concatenate(jax.device_get(parts), 1)[:, :count]

    def _attend(self, arrays: _Arrays, queries: Array, mask: TreeMask, first: Array, then: Array, merges: Array) -> Any:
        backend = self._backend
        state = backend.first_fold(self._tiling.state_rows, queries, _resident_sources(arrays, mask), first)
        if self._form is Form.QUANTISED:
            state = backend.fold(state, queries, _quantised_sources(arrays, self._kv.shape), then)
        if self._form is Form.STREAMED:
            starts = self._kv.first_slot_page + _SLOT_PAGES * np.arange(self._slots)
            slots = [Source(arrays.pool[start : start + _SLOT_PAGES], whole_pages=True) for start in starts]
            state = backend.fold(state, queries, slots, then)
        return backend.finish(state, merges, queries.dtype)[None]

    def _lay_out(self) -> Spans:
        """In the page table, the frontier, the cells, and the pool as it lies."""
        kv = self._kv
        page_tokens = kv.shape.layout.page_tokens
        spans = np.zeros((len(self._widths), 4, 2), np.int32)
        spans[:, 0] = np.column_stack([kv.starts, kv.starts + kv.lengths])
        spans[:, 1] = np.column_stack([self._widths.cumsum() - self._widths, self._widths.cumsum()])
        staged = kv.first_slot_page * page_tokens
        if self._form is Form.QUANTISED:  # all but the last page of each history, and a few exact first tokens
            long = kv.lengths > page_tokens
            tails = (kv.starts + (kv.lengths - 1) // page_tokens * page_tokens)[long]
            spans[long, 0, 0] = tails
            spans[long, 2] = np.column_stack([kv.starts[long] + SINK_TOKENS, tails])
            spans[long, 3] = (staged + SINK_TOKENS, staged + 2 * SINK_TOKENS)
        if self._form is Form.STREAMED:  # the first request reads every slot, and the last shares one
            end = staged + self._slots * _SLOT_PAGES * page_tokens
            spans[-1, 3] = (end - _SLOT_PAGES * page_tokens, end)
            spans[0, 3] = (staged, end)
        return spans

    def _work_lists(self, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the first fold, for the second, and for the merge."""
        page_tokens = self._kv.shape.layout.page_tokens
        step = self._tiling.query_rows
        cuts = []
        for owner, (first, end) in enumerate(self._spans[:, 1]):
            cuts += [(row, min(step, end - row), owner) for row in range(first, end, step)]
        blocks = np.array(cuts)[:, :2]
        spans = self._spans[np.array(cuts)[:, 2]]
        spans[:, 1, 1] = blocks.sum(1)  # no node sees a later one
        splits = Splits(blocks, np.diff(spans).sum((1, 2)), self._tiling, page_tokens)
        second = spans[:, 2:]
        if self._form is Form.STREAMED:
            starts = (self._kv.first_slot_page + _SLOT_PAGES * np.arange(self._slots)) * page_tokens
            second = np.clip(spans[:, 3:] - starts[:, None], 0, _SLOT_PAGES * page_tokens)
        return splits.work(spans[:, :2], first=True), splits.work(second), splits.merges(rows)


class ExpertsMatmul(AgainstXla):
    """Both matrices of a few experts, at each size of tile that the buckets give."""

    def __init__(self, shape: ExecutorShape) -> None:
        model = shape.model
        hidden, inner = model.config.hidden_size, model.intermediate_size
        random = np.random.default_rng(0)
        groups = np.array([*reversed(range(_EXPERTS)), -1], np.int32)
        operands = []
        for outputs, inputs in ((2 * inner, hidden), (hidden, inner)):
            tiles = [repeated_normal(random, (len(groups), tile, inputs), model.dtype) for tile in expert_tiles(shape)]
            operands.append((tiles, repeated_normal(random, (_EXPERTS, outputs, inputs), model.dtype)))

        def multiply(backend: Backend, operands: Any, groups: Array) -> Array:
            products = [backend.grouped_matmul(each, weights, groups) for tiles, weights in operands for each in tiles]
            return jnp.concatenate([each[:_EXPERTS].reshape(_EXPERTS, -1) for each in products], 1)[None]

        super().__init__("the experts' matmul", model.devices, shape.backend, multiply, (operands, groups))


def all_buckets(shape: ExecutorShape) -> list[int]:
    program_set = shape.program_set
    return sorted({*program_set.buckets, *program_set.streamed_buckets, *program_set.quantised_buckets})


def expert_tiles(shape: ExecutorShape) -> list[int]:
    """The sizes of tile that the experts' matmul gets. A dense model has none."""
    if not (experts := shape.model.config.experts):
        return []
    sort = functools.partial(sort_into_tiles, groups=experts.count)
    routings = [Spec((rows * experts.per_token,), jnp.int32) for rows in all_buckets(shape)]
    return sorted({jax.eval_shape(sort, routing).members.shape[1] for routing in routings})


def cell_bits(shape: ExecutorShape) -> int:
    return shape.copy.bits if shape.copy else quantised_kv.BITS


def _scatter_cells(
    random: np.random.Generator, pool: np.ndarray, page_table: np.ndarray, bits: int
) -> Int[np.ndarray, "kv_heads logical_pages"]:
    """Each lies in its logical page's own page of the pool. Any bits serve as codes, so only scales are written."""
    _, _, kv_heads, page_tokens, head_dim = pool.shape
    cell_rows = quantised_kv.cell_rows(page_tokens, pool.dtype, bits)
    room = 2 * page_tokens
    parts = page_table * kv_heads + random.permutation(kv_heads)[:, None]
    starts = parts * room + random.integers(room - cell_rows + 1, size=parts.shape)
    if bits == quantised_kv.BITS:
        rows = pool.reshape(-1, head_dim)
        ends = np.stack([starts + cell_rows // 2, starts + cell_rows])
        rows[ends - 2] = random.uniform(-2, -1, (*ends.shape, head_dim))
        rows[ends - 1] = random.uniform(0.1, 0.3, (*ends.shape, head_dim))
    return np.where(random.random(starts.shape) < np.resize(_HEAD_SHARES, kv_heads)[:, None], starts, -1)


def _resident_sources(arrays: _Arrays, mask: TreeMask) -> list[Source]:
    return [Source(arrays.pool, arrays.page_table), Source(arrays.frontier, mask=mask)]


def _quantised_sources(arrays: _Arrays, shape: ExecutorShape) -> list[Source]:
    return [Source(arrays.pool, cells=arrays.cells, cell_bits=cell_bits(shape)), Source(arrays.pool)]


def _tree_mask(trees: Sequence[Sequence[int]], rows: int, frontier_tokens: int) -> Any:
    edges = np.zeros((2, frontier_tokens), np.int32)
    intervals = np.concatenate([tree_intervals(parents) for parents in trees], 1)
    edges[:, : intervals.shape[1]] = intervals
    return TreeMask(edges[0, :rows], edges[0], edges[1])  # type: ignore[arg-type]


def program_of(name: str, devices: Devices, function: Callable[..., Any], arguments: Any) -> Program:
    """Every device solves the whole problem, and the result has their answers along its first axis."""
    specs = jax.tree.map(lambda array: devices.spec(array.shape, array.dtype), arguments)
    answers = devices.spec((1,), jnp.float32, split=0)  # a program reads only the sharding of its results
    return Program(name, devices, function, specs, answers, cpu_options=CPU_SUM_OPTIONS)


def repeated_normal(random: np.random.Generator, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> np.ndarray:
    return np.resize((scale * random.standard_normal(_DRAWS, np.float32)).astype(jnp.dtype(dtype)), shape)


def by_row(answer: np.ndarray) -> Float[np.ndarray, "rows values"]:
    return answer.astype(np.float32).reshape(answer.shape[0] * answer.shape[1], -1)
