"""A pass as one small program, called for each layer or half of a layer. For a CPU, where no copy overlaps anything."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from offload import Buffer, Copy, write_tokens
from pallas_kernels import empty_state
from pallas_kernels.runtime import Devices, Program, zeros
from specstream_jax.executor.halves import Attention, Halves, HiddenBuffer, Layer
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.stack import Stack


@functools.cache
def layerwise_programs(shape: PassShape, streams: bool) -> "LayerwisePrograms":
    return LayerwisePrograms(shape, streams)


class LayerwisePrograms(Halves):
    def layer(self) -> Program:
        """Either half of a layer, or both. Which is data, so that streaming needs no further programs of the model."""

        def layer(
            weights: Layer,
            buffer: HiddenBuffer,
            frontier: Array,
            earlier: Attention,  # of this layer, if its first half ran before
            pool: Array,
            flat: Array,
            halves: Bool[Array, "2"],
        ) -> Any:
            first, second = halves
            metadata = self._metadata(flat)
            hidden = self._rows(buffer)
            heads, num_tokens, _, head_dim = earlier.queries.shape
            no_kv = jnp.zeros((num_tokens, 2, heads, head_dim), earlier.queries.dtype)
            queries, kv = lax.cond(
                first,
                lambda: self._decoder(weights).before_attention(hidden, metadata.positions),
                lambda: (earlier.queries, no_kv),
            )
            # These are masked and not branched around, because XLA copies an array that a branch writes.
            frontier = write_tokens(frontier, jnp.where(first, metadata.slot_mapping, -1), kv)
            empty = empty_state(self.shape.tiling.kv_splits, queries.shape)
            state = jax.tree.map(functools.partial(jnp.where, first), empty, earlier.state)
            metadata = metadata._replace(work=jnp.where(first, metadata.work, 0))
            attention = self._fold_resident(Attention(queries, state), frontier, pool, metadata)
            result = lax.cond(second, lambda: self._second_half(weights, hidden, attention), lambda: hidden)
            return self._with_rows(buffer, result), frontier, attention, result[0, 0]

        specs = self._specs
        halves = self._model.devices.spec((2,), jnp.bool_)
        arguments = (specs.layer, specs.hidden, specs.frontier, specs.attention, specs.pool, specs.metadata, halves)
        results = (specs.hidden, specs.frontier, specs.attention, specs.marker)
        return self._program("layer", layer, arguments, results, donate=(1, 2, 3))

    def staged(self) -> Program:
        specs = self._specs
        arguments = (specs.attention, specs.buffer, specs.work)
        return self._program("attention to staging", self._fold_staged, arguments, specs.attention, donate=(0,))

    def quantised(self) -> Program:
        specs = self._specs
        arguments = (specs.attention, specs.pool, specs.quantised_metadata)
        return self._program("attention to 4-bit copies", self._fold_quantised, arguments, specs.attention, donate=(0,))

    def blank_attention(self) -> Attention:
        return jax.tree.map(zeros, self._specs.attention)

    def for_resident(self, layers: range) -> list[Program]:
        return [self.layer()]

    def for_streaming(self) -> list[Program]:
        return [self.layer(), self.staged()]

    def for_self_drafting(self) -> list[Program]:
        return [self.layer(), self.quantised()]


class LayerwiseStack(Stack):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._programs = layerwise_programs(self.shape, self.streams)
        self._layer_program = self._programs.layer()
        self.attention = self._programs.blank_attention()
        self._halves = functools.cache(functools.partial(_halves, self.shape.executor.model.devices))

    def resident_stages(self, layers: range) -> int:
        return len(layers)

    def resident(self, layers: range) -> Iterator[None]:
        for layer in layers:
            self._run(layer, first=True, second=True)
            yield

    def begin(self, layer: int) -> None:
        self._run(layer, first=True, second=False)

    def fold(self, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        self.attention = self._programs.staged()(self.attention, buffer, work)
        return self.fetch(copy)

    def finish(self, layer: int, buffer: Buffer, work: Array) -> None:
        self.attention = self._programs.staged()(self.attention, buffer, work)
        self._run(layer, first=False, second=True)

    def quantised(self, layer: int, metadata: Array, copy: Copy) -> Buffer:
        self._run(layer, first=True, second=False)
        self.attention = self._programs.quantised()(self.attention, self.store.pool[layer], metadata)
        self._run(layer, first=False, second=True)
        return self.fetch(copy)

    def _run(self, layer: int, first: bool, second: bool) -> None:
        store = self.store
        self.hidden, store.frontier[layer], self.attention, marker = self._layer_program(
            self.weights.layers[layer],
            self.embedded(),
            store.frontier[layer],
            self.attention,
            store.pool[layer],
            self.metadata,
            self._halves(first, second),
        )
        if second:
            self.markers.append(marker)


def _halves(devices: Devices, first: bool, second: bool) -> Bool[Array, "2"]:
    return devices.upload(np.array([first, second]))
