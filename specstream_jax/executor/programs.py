"""The programs of a forward pass, composed from the two halves of a decoder layer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from offload import KVLayout, write_tokens
from pallas_kernels import CPU_SUM_OPTIONS, SoftmaxState, Source, TreeMask, empty_state, finish, work_shape
from pallas_kernels.runtime import Program
from specstream_jax.executor.metadata import coarse_plan_shapes, flat_size, plan_shapes, split_plan, unpack_plan
from specstream_jax.executor.shapes import RunnerShape
from specstream_jax.models import DecoderLayer, Vocabulary, layer_specs, shared_specs, stream_specs

Layer = dict[str, Array]


class Attention(NamedTuple):
    """A layer between its two halves."""

    queries: Float[Array, "kv_heads rows group head_dim"]
    state: SoftmaxState


@functools.cache
def pass_programs(shape: RunnerShape, rows: int, streams: bool = False) -> "PassPrograms":
    return PassPrograms(shape, rows, streams)


class PassPrograms:
    """For one bucket of rows. Those that copy come in one form for each number of filled slots.

    They are `raw` for a chunk that could not be packed like the others.
    """

    def __init__(self, shape: RunnerShape, rows: int, streams: bool) -> None:
        """With `streams`, a layer comes with their adapters, and with a mark on each row that is a stream."""
        self._shape, self._rows, self._made = shape, rows, dict[str, Program]()
        model, layout, tiling, spec = shape.model, shape.layout, shape.tiling(rows), shape.model.devices.spec
        queries = (model.kv_heads, rows, model.group, model.config.head_dim)
        sums, vectors = (spec((tiling.kv_splits, *part), jnp.float32, split=1) for part in (queries[:-1], queries))
        self._attention = Attention(spec(queries, model.dtype, split=0), SoftmaxState(sums, sums, vectors))  # type: ignore
        self._hidden = spec((rows, model.config.hidden_size), jnp.float32)
        self._plan = spec((flat_size(plan_shapes(shape, rows)),), jnp.int32)
        self._work = spec(work_shape(tiling, shape.staging_slots), jnp.int32)
        self._layer, self._shared = layer_specs(model), shared_specs(model)
        if streams:
            self._layer |= stream_specs(model)[1] | {"stream_rows": spec((rows,), jnp.bool_)}
        self._label = f"for {rows} rows{' with streams' * streams}"
        self._pool, self._frontier = layout.spec(shape.pool_pages), layout.spec(shape.frontier_pages)
        self._slot = layout.spec(layout.chunk_pages)
        self._buffer = [self._slot] * shape.staging_slots

    def embed(self) -> Program:
        def embed(shared: Layer, plan: Array) -> Array:
            return Vocabulary(self._shape.model, shared).embed(unpack_plan(plan, self._shape, self._rows).tokens)

        return self._program("embedding", embed, (self._shared, self._plan), self._hidden)

    def logits(self, vocab_size: int) -> Program:
        """Cut or padded to `vocab_size`, so that a draft's logits fit its target's sampler."""

        def logits(shared: Layer, hidden: Array, rows: Int[Array, "tile"]) -> Array:
            found = Vocabulary(self._shape.model, shared).logits(hidden[rows])[:, :vocab_size]
            return jnp.pad(found, ((0, 0), (0, vocab_size - found.shape[1])), constant_values=-jnp.inf)

        tile, spec = self._shape.logit_tile(self._rows), self._shape.model.devices.spec
        arguments = (self._shared, self._hidden, spec((tile,), jnp.int32))
        return self._program(f"{vocab_size} logits", logits, arguments, spec((tile, vocab_size), jnp.float32))

    def resident(self, count: int) -> Program:
        """`count` whole layers over KV that is all on the device."""

        @jax.jit  # traced once, however many layers there are
        def whole(layer: Layer, hidden: Array, frontier: Array, pool: Array, plan: Array) -> tuple[Array, Array]:
            attention, frontier = self._begin(layer, hidden, frontier, pool, plan)
            return self._end(layer, hidden, attention), frontier

        def resident(
            layers: list[Layer], hidden: Array, frontiers: list[Array], pools: list[Array], plan: Array
        ) -> Any:
            written = []
            for layer, frontier, pool in zip(layers, frontiers, pools, strict=True):
                hidden, frontier = whole(layer, hidden, frontier, pool, plan)
                written.append(frontier)
            return hidden, written

        frontiers = [self._frontier] * count
        arguments = ([self._layer] * count, self._hidden, frontiers, [self._pool] * count, self._plan)
        return self._program(f"{count} resident layers", resident, arguments, (self._hidden, frontiers), donate=(2,))

    def begin(self) -> Program:
        """The first half of a layer, with attention over what is on the device."""
        arguments = (self._layer, self._hidden, self._frontier, self._pool, self._plan)
        return self._program("first half", self._begin, arguments, (self._attention, self._frontier), donate=(2,))

    def fetch(self, slots: int, raw: bool = False) -> Program:
        """Fills a staging buffer, with nothing to overlap."""
        return fetch_program(self._shape.layout, slots, raw)

    def step(self, slots: int, raw: bool = False) -> Program:
        """Folds the current buffer while the next transfer batch fills the spare one."""

        def step(host: list[Array], spare: list[Array], attention: Attention, current: list[Array], work: Array) -> Any:
            return self._shape.layout.to_device_beside(host, self._fold(attention, current, work))

        arguments = (*self._copy(slots, raw), self._attention, self._buffer, self._work)
        results = ([self._slot] * slots, self._attention)
        return self._program(f"streaming of {slots}{' raw' * raw} chunks", step, arguments, results, donate=(1, 2))

    def turn(self, slots: int, raw: bool = False) -> Program:
        """Ends a layer and begins the next, whose first transfer batch is in flight all the while."""

        def turn(host: list[Array], spare: list[Array], frontier: Array, ending: Any, beginning: Any) -> Any:
            hidden = self._finish(*ending)
            layer, pool, plan = beginning
            attention, frontier = self._begin(layer, hidden, frontier, pool, plan)
            filled, attention = self._shape.layout.to_device_beside(host, attention)
            return filled, hidden, attention, frontier, hidden[0, 0]

        arguments = (*self._copy(slots, raw), self._frontier, self._ending, (self._layer, self._pool, self._plan))
        marker = self._shape.model.devices.spec((), jnp.float32)
        results = ([self._slot] * slots, self._hidden, self._attention, self._frontier, marker)
        return self._program(f"layer with {slots}{' raw' * raw} chunks ahead", turn, arguments, results, donate=(1, 2))

    def finish(self) -> Program:
        """Folds the last buffer of the last layer, and ends it."""
        return self._program("last half", self._finish, self._ending, self._hidden)

    def streaming(self) -> list[Program]:
        """Every program that a streamed pass may need, however long its history."""
        slots = range(1, self._shape.staging_slots + 1)
        copying = [make(count) for make in (self.fetch, self.step, self.turn) for count in slots]
        return [self.begin(), *copying, self.finish()] if copying else []

    def raw_streaming(self) -> list[Program]:
        return [make(1, raw=True) for make in (self.fetch, self.step, self.turn)]

    def coarse(self, slots: int = 0) -> Program:
        """A whole layer that reads 4-bit copies. It can carry another pass's transfer batch."""

        def coarse(host: list[Array], spare: list[Array], frontier: Array, inputs: Any) -> Any:
            layer, hidden, pool, plan, flat = inputs
            (queries, state), frontier = self._begin(layer, hidden, frontier, pool, plan)
            codes, scales, work = split_plan(flat, coarse_plan_shapes(self._shape, self._rows))
            state = self._shape.backend.fold(state, queries, [Source(pool, codes, scales=scales), Source(pool)], work)
            hidden = self._end(layer, hidden, Attention(queries, state))
            return *self._shape.layout.to_device_beside(host, hidden), frontier

        flat = self._shape.model.devices.spec((flat_size(coarse_plan_shapes(self._shape, self._rows)),), jnp.int32)
        arguments = (*self._copy(slots), self._frontier, (self._layer, self._hidden, self._pool, self._plan, flat))
        results = ([self._slot] * slots, self._hidden, self._frontier)
        return self._program(f"drafting layer carrying {slots} chunks", coarse, arguments, results, donate=(1, 2))

    @property
    def _ending(self) -> tuple[Any, ...]:
        return self._layer, self._hidden, self._attention, self._buffer, self._work

    def _copy(self, slots: int, raw: bool = False) -> tuple[Any, Any]:
        return [self._shape.layout.host_spec(raw)] * slots, [self._slot] * slots

    def _program(
        self, name: str, function: Callable[..., Any], arguments: Any, results: Any, donate: tuple[int, ...] = ()
    ) -> Program:
        if name not in self._made:
            label, devices = f"{name} {self._label}", self._shape.model.devices
            self._made[name] = Program(label, devices, function, arguments, results, donate, CPU_SUM_OPTIONS)
        return self._made[name]

    def _decoder(self, layer: Layer) -> DecoderLayer:
        return DecoderLayer(self._shape.model, layer, self._shape.backend.grouped_matmul)

    def _begin(self, layer: Layer, hidden: Array, frontier: Array, pool: Array, flat: Array) -> tuple[Attention, Array]:
        shape, plan = self._shape, unpack_plan(flat, self._shape, self._rows)
        queries, kv = self._decoder(layer).before_attention(hidden, plan.positions)
        frontier = write_tokens(frontier, plan.places, kv)
        sources = Source(pool, plan.page_table), Source(frontier, mask=TreeMask(plan.order, plan.enter, plan.leave))
        state = empty_state(shape.tiling(self._rows).kv_splits, queries.shape)
        if shape.model.devices.platform == "gpu":
            # Tied to this layer, or one kernel fills the states of all layers at the start, which takes gigabytes.
            queries, zero = jax.lax.optimization_barrier((queries, jnp.float32(0)))
            state = SoftmaxState(*(part + zero for part in state))
        return Attention(queries, shape.backend.fold(state, queries, sources, plan.work)), frontier

    def _fold(self, attention: Attention, buffer: list[Array], work: Array) -> Attention:
        queries, state = attention
        return Attention(queries, self._shape.backend.fold(state, queries, [Source(slot) for slot in buffer], work))

    def _end(self, layer: Layer, hidden: Array, attention: Attention) -> Array:
        return self._decoder(layer).after_attention(hidden, finish(attention.state))

    def _finish(self, layer: Layer, hidden: Array, attention: Attention, buffer: list[Array], work: Array) -> Array:
        return self._end(layer, hidden, self._fold(attention, buffer, work))


def _to_device(layout: KVLayout, host: list[Array], spare: list[Array]) -> list[Array]:
    """The chunks land in `spare`, which is donated for its memory alone."""
    return list(map(layout.to_device, host))


@functools.cache
def fetch_program(layout: KVLayout, slots: int, raw: bool) -> Program:
    host, spare = [layout.host_spec(raw)] * slots, [layout.spec(layout.chunk_pages)] * slots
    fetch = functools.partial(_to_device, layout)
    return Program(f"transfer of {slots} chunks", layout.devices, fetch, (host, spare), spare, donate=(1,))
