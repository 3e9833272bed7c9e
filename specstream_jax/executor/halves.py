"""The two halves of a decoder layer and the attention between them, from which all programs of a pass are composed.

A layer here is one that has KV. The recurrent layers that precede it in a hybrid model belong to its first half.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from offload import Buffer, Holdings, Table
from pallas_kernels import CPU_SUM_OPTIONS, MERGE_FIELDS, SoftmaxState, Source, TreeMask, state_shapes, work_shape
from pallas_kernels.runtime import Program
from specstream_jax.executor.metadata import (
    AttentionMetadata,
    flat_size,
    metadata_shapes,
    quantised_shapes,
    unpack_metadata,
    unpack_quantised,
)
from specstream_jax.executor.recurrence import RecurrentLayers, plan_size
from specstream_jax.executor.refreshing import refresher
from specstream_jax.executor.sampler_programs import sampled_spec
from specstream_jax.executor.shapes import PassShape
from specstream_jax.models import DecoderLayer, layer_specs, shared_specs, stream_specs

Layer = dict[str, Any]  # arrays, and quantised matrices as pytrees of them
Hidden = Float[Array, "num_tokens hidden"]
# Between programs, hidden states fill the first rows of an array of one size, so that the head needs no buckets.
HiddenBuffer = Float[Array, "max_tokens hidden"]


class Attention(NamedTuple):
    """A layer between its two halves."""

    queries: Float[Array, "kv_heads num_tokens group head_dim"]
    state: SoftmaxState
    merges: Int[Array, "num_tokens fields"]


class Staged(NamedTuple):
    """What the fold of a staging buffer reads."""

    buffer: Buffer
    work: Int[Array, "lines fields"]
    directions: Any  # for the refresher


class Copied(NamedTuple):
    """What the fold of the draft copy reads, beside the pool."""

    table: Table
    holdings: Holdings
    metadata: Int[Array, "size"]


class Specs:
    """Of the arguments and results of one bucket's programs."""

    def __init__(self, shape: PassShape, streams: bool) -> None:
        executor = shape.executor
        model = executor.model
        layout = executor.layout
        spec = model.devices.spec
        queries = (model.kv_heads, shape.num_tokens, model.group, model.config.head_dim)
        parts = state_shapes(shape.tiling.state_rows, queries)
        state = jax.tree.map(lambda part: spec(part.shape, part.dtype, split=0), parts)
        merges = spec((shape.num_tokens, MERGE_FIELDS), jnp.int32)
        self.attention = Attention(spec(queries, model.dtype, split=0), state, merges)  # type: ignore[arg-type]
        self.sampled = sampled_spec(model.devices, executor.program_set)
        self.hidden = spec((executor.max_tokens, model.config.hidden_size), jnp.float32)
        self.marker = spec((), jnp.float32)
        self.metadata = spec((flat_size(metadata_shapes(shape)) + plan_size(shape),), jnp.int32)
        if copy := executor.copy:
            metadata = spec((flat_size(quantised_shapes(shape)),), jnp.int32)
            self.copied = Copied(copy.table_spec(), copy.holdings_spec(), metadata)  # type: ignore[arg-type]
        self.work = spec(work_shape(shape.tiling, shape.large_batch), jnp.int32)
        self.shared = shared_specs(model)
        self.layers = range(layout.layers)  # that these programs can run
        added = {}
        if streams:
            _, self.layers = executor.split_layers()
            added = stream_specs(model)[1] | {"stream_rows": spec((shape.num_tokens,), jnp.bool_)}
        self.examples = {model.forms[layer]: layer for layer in self.layers}  # one of them for each form
        self.forms = {form: layer_specs(model, layer) | added for form, layer in self.examples.items()}
        self.pool = layout.spec(executor.pool_pages)
        self.frontier = layout.spec(executor.frontier_pages)
        self.source = layout.host_spec()
        self.slot = layout.spec(layout.chunk_pages)


class Halves:
    """For one bucket. With `streams`, a layer comes with their adapters, and a mark on each row that is a stream."""

    def __init__(self, shape: PassShape, streams: bool) -> None:
        self.shape = shape
        self._model = shape.executor.model
        self._backend = shape.executor.backend
        self._specs = Specs(shape, streams)
        self._recurrent = RecurrentLayers(shape)
        self._label = f"for {shape.num_tokens} tokens" + (" with streams" if streams else "")
        self._programs: dict[str, Program] = {}
        self.refresher = functools.cache(functools.partial(refresher, shape))  # by the slots that are folded

    def step(self, chunks: int) -> Program:
        """Folds the current buffer while the next transfer batch fills the spare one."""

        def step(sources: list[Array], spare: Buffer, attention: Attention, lent: Any, staged: Staged) -> Any:
            folded = self._fold_staged(attention, lent, staged)
            filled, folded = self.shape.executor.layout.to_device_beside(sources, folded)
            return filled, *folded

        specs = self._specs
        sources, slots = self._copy_specs(chunks)
        lent, staged, refreshed = self._fold_specs(self.shape.large_batch)
        arguments = (sources, slots, specs.attention, lent, staged)
        results = (slots, specs.attention, refreshed)
        return self._program(f"streaming of {chunks} chunks", step, arguments, results, donate=(1, 2, 3))

    def _program(
        self, name: str, function: Callable[..., Any], arguments: Any, results: Any, donate: tuple[int, ...] = ()
    ) -> Program:
        if name not in self._programs:
            label = f"{name} {self._label}"
            devices = self._model.devices
            self._programs[name] = Program(label, devices, function, arguments, results, donate, CPU_SUM_OPTIONS)
        return self._programs[name]

    def _layer_specs(self, layer: int) -> dict[str, Any]:
        return self._specs.forms[self._model.forms[layer]]

    def _copy_specs(self, chunks: int) -> tuple[Any, Any]:
        return [self._specs.source] * chunks, [self._specs.slot] * chunks

    def _fold_specs(self, slots: int) -> tuple[Any, Staged, Any]:
        """For `_fold_staged` over so many slots: what is lent to it, what it reads, and the refresher's result."""
        own = self.refresher(slots)
        staged = Staged([self._specs.slot] * slots, self._specs.work, own.directions_spec)  # type: ignore[arg-type,list-item]
        return own.lent_spec, staged, own.result_spec

    def _metadata(self, flat: Array) -> AttentionMetadata:
        return unpack_metadata(flat, self.shape)

    def _rows(self, buffer: HiddenBuffer) -> Hidden:
        return buffer[: self.shape.num_tokens]

    def _with_rows(self, buffer: HiddenBuffer, hidden: Hidden) -> HiddenBuffer:
        return jax.lax.dynamic_update_slice(buffer, hidden, (0, 0))

    def _decoder(self, layer: Layer) -> DecoderLayer:
        return DecoderLayer(self._model, layer, self._backend.grouped_matmul)

    def _second_half(self, layer: Layer, hidden: Hidden, attention: Attention) -> Hidden:
        attended = self._backend.finish(attention.state, attention.merges, self._model.dtype)
        return self._decoder(layer).after_attention(hidden, attended.swapaxes(0, 1))

    def _fold_resident(self, queries: Array, frontier: Array, pool: Array, metadata: AttentionMetadata) -> Attention:
        mask = TreeMask(metadata.order, metadata.enter, metadata.leave)
        sources = [Source(pool, metadata.page_table), Source(frontier, mask=mask)]
        state = self._backend.first_fold(self.shape.tiling.state_rows, queries, sources, metadata.work)
        return Attention(queries, state, metadata.merges)

    def _fold_staged(self, attention: Attention, lent: Any, staged: Staged) -> tuple[Attention, Any]:
        """Also gives the refresher's result."""
        buffer, work, directions = staged
        refreshed = self.refresher(len(buffer)).in_program(attention, buffer, lent, directions)
        if refreshed is not None:  # the fold writes the state in place, so it must wait, or XLA would copy the state
            attention, refreshed = jax.lax.optimization_barrier((attention, refreshed))
        sources = [Source(slot, whole_pages=True) for slot in buffer]
        return self._fold(attention, sources, work[:, : work_shape(self.shape.tiling, len(buffer))[1]]), refreshed

    def _fold_quantised(self, attention: Attention, pool: Array, copied: Copied) -> Attention:
        copy = self.shape.executor.copy
        assert copy
        chunks, work = unpack_quantised(copied.metadata, self.shape)
        cells = copy.page_table(copied.table, copied.holdings, chunks)
        return self._fold(attention, [Source(pool, cells=cells, cell_bits=copy.bits), Source(pool)], work)

    def _fold(self, attention: Attention, sources: list[Source], work: Array) -> Attention:
        return attention._replace(state=self._backend.fold(attention.state, attention.queries, sources, work))
