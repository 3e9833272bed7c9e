"""A pass as one small program, called once for each layer. For a CPU, where no copy overlaps anything."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from offload import NO_COPY, Buffer, Copy, write_tokens
from pallas_kernels.runtime import Devices, Program, zeros
from specstream_jax.executor.halves import Attention, Halves, HiddenBuffer, Layer
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.stack import Stack


@functools.cache
def layerwise_programs(shape: PassShape, streams: bool) -> "LayerwisePrograms":
    return LayerwisePrograms(shape, streams)


class LayerwisePrograms(Halves):
    def turn(self) -> Program:
        """Ends one layer, begins another, or both. Which is data, so that a bucket needs only this one of the model."""

        def turn(
            buffer: HiddenBuffer,
            frontier: Array,
            ending: Attention,
            layers: tuple[Layer, Layer],
            pool: Array,
            flat: Array,
            halves: Bool[Array, "2"],
        ) -> Any:
            ends, begins = halves
            metadata = self._metadata(flat)
            rows = self._rows(buffer)
            hidden = lax.cond(ends, lambda: self._second_half(layers[0], rows, ending), lambda: rows)
            heads, num_tokens, _, head_dim = ending.queries.shape
            no_kv = jnp.zeros((num_tokens, 2, heads, head_dim), ending.queries.dtype)
            queries, kv = lax.cond(
                begins,
                lambda: self._decoder(layers[1]).before_attention(hidden, metadata.positions),
                lambda: (ending.queries, no_kv),
            )
            # These are masked and not branched around, because XLA copies an array that a branch writes.
            frontier = write_tokens(frontier, jnp.where(begins, metadata.slot_mapping, -1), kv)
            metadata = metadata._replace(work=jnp.where(begins, metadata.work, 0))
            attention = self._fold_resident(queries, frontier, pool, metadata)
            return self._with_rows(buffer, hidden), frontier, attention, hidden[0, 0]

        specs = self._specs
        halves = self._model.devices.spec((2,), jnp.bool_)
        layers = (specs.layer, specs.layer)
        arguments = (specs.hidden, specs.frontier, specs.attention, layers, specs.pool, specs.metadata, halves)
        results = (specs.hidden, specs.frontier, specs.attention, specs.marker)
        return self._program("layer", turn, arguments, results, donate=(0, 1, 2))

    def quantised(self) -> Program:
        specs = self._specs
        arguments = (specs.attention, specs.pool, specs.quantised_metadata)
        return self._program("attention to 4-bit copies", self._fold_quantised, arguments, specs.attention, donate=(0,))

    def blank_attention(self) -> Attention:
        return jax.tree.map(zeros, self._specs.attention)

    def blank_copy(self) -> Copy:
        sources, slots = self._copy_specs(self.shape.large_batch)
        return Copy(list(map(zeros, sources)), list(map(zeros, slots)))

    def for_resident(self, layers: range) -> list[Program]:
        return [self.turn()]

    def for_streaming(self) -> list[Program]:
        return [self.turn(), self.step(self.shape.large_batch)]

    def for_self_drafting(self) -> list[Program]:
        return [self.turn(), self.quantised()]


class LayerwiseStack(Stack):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._programs = layerwise_programs(self.shape, self.streams)
        self._turn_program = self._programs.turn()
        self.attention = self._programs.blank_attention()
        self._halves = functools.cache(functools.partial(_halves, self.shape.executor.model.devices))
        self._blank: Copy | None = None

    def resident_stages(self, layers: range) -> int:
        return len(layers)

    def resident(self, layers: range) -> Iterator[None]:
        self.begin(layers[0])
        for layer in layers:
            self._turn(layer, ends=True, begins=layer + 1 in layers)
            yield

    def begin(self, layer: int) -> None:
        self._turn(layer, ends=False, begins=True)

    def fold(self, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        inside, rest = self._split(copy, [self.shape.large_batch])
        return self._step(buffer, work, inside) + self.fetch(rest)

    def finish(self, layer: int, buffer: Buffer, work: Array) -> None:
        self._step(buffer, work, NO_COPY)
        self._turn(layer, ends=True, begins=False)

    def turn(self, layer: int, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        filled = self.fold(buffer, work, copy)
        self._turn(layer, ends=True, begins=True)
        return filled

    def quantised(self, layer: int, metadata: Array, copy: Copy) -> Buffer:
        if layer == 0:
            self.begin(layer)
        self.attention = self._programs.quantised()(self.attention, self.store.pool[layer], metadata)
        self._turn(layer, ends=True, begins=layer + 1 < len(self.weights.layers))
        return self.fetch(copy)

    def _step(self, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        """With nothing to copy it copies a blank, which is rare, and cheaper than another program for each bucket."""
        step = self._programs.step(self.shape.large_batch)
        if copy.sources:
            filled, self.attention = step(*copy, self.attention, self._slots(buffer), work)
            return filled
        blank = self._blank or self._programs.blank_copy()
        slots, self.attention = step(*blank, self.attention, self._slots(buffer), work)
        self._blank = blank._replace(slots=slots)
        return []

    def _turn(self, layer: int, ends: bool, begins: bool) -> None:
        """If it does both, the layer that begins is the next."""
        store = self.store
        beginning = layer + 1 if ends and begins else layer
        self.hidden, store.frontier[beginning], self.attention, marker = self._turn_program(
            self.embedded(),
            store.frontier[beginning],
            self.attention,
            (self.weights.layers[layer], self.weights.layers[beginning]),
            store.pool[beginning],
            self.metadata,
            self._halves(ends, begins),
        )
        if ends:
            self.markers.append(marker)


def _halves(devices: Devices, ends: bool, begins: bool) -> Bool[Array, "2"]:
    return devices.upload(np.array([ends, begins]))
