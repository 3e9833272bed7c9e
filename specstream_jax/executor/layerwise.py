"""A pass as one small program, called once for each layer. For a CPU, where no copy overlaps anything."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from offload import NO_COPY, Buffer, Copy, write_tokens
from pallas_kernels.delta_net import Memory
from pallas_kernels.runtime import Devices, Program, zeros
from specstream_jax.executor.halves import Attention, Halves, HiddenBuffer, Layer
from specstream_jax.executor.recurrence import collect, lend, memory_specs
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.stack import CopyView, Stack, Step, Transfer


@functools.cache
def layerwise_programs(shape: PassShape, streams: bool) -> "LayerwisePrograms":
    return LayerwisePrograms(shape, streams)


class LayerwisePrograms(Halves):
    def turn(self) -> Program:
        """Ends one layer, begins another, or both. Which is data, so that a bucket needs only this one of the model.

        For each half it takes a layer of every form, and `halves` chooses among them, counting from 1. With 0, that
        half is left out.
        """

        def turn(
            buffer: HiddenBuffer,
            frontier: Array,
            ending: Attention,
            layers: tuple[list[Layer], list[Layer]],
            pool: Array,
            flat: Array,
            halves: Int[Array, "2"],
        ) -> Any:
            ending_form, beginning_form = halves
            begins = beginning_form > 0
            metadata = self._metadata(flat)
            rows = self._rows(buffer)
            second_halves = [functools.partial(self._second_half, layer, rows, ending) for layer in layers[0]]
            hidden = lax.switch(ending_form, [lambda: rows, *second_halves])
            heads, num_tokens, _, head_dim = ending.queries.shape
            no_kv = jnp.zeros((num_tokens, 2, heads, head_dim), ending.queries.dtype)

            def project(layer: Layer) -> tuple[Array, Array]:
                return self._decoder(layer).before_attention(hidden, metadata.positions)

            projections = [functools.partial(project, layer) for layer in layers[1]]
            queries, kv = lax.switch(beginning_form, [lambda: (ending.queries, no_kv), *projections])
            # These are masked and not branched around, because XLA copies an array that a branch writes.
            frontier = write_tokens(frontier, jnp.where(begins, metadata.slot_mapping, -1), kv)
            metadata = metadata._replace(work=jnp.where(begins, metadata.work, 0))
            attention = self._fold_resident(queries, frontier, pool, metadata)
            return self._with_rows(buffer, hidden), frontier, attention, hidden[0, 0]

        specs = self._specs
        halves = self._model.devices.spec((2,), jnp.int32)
        layers = (list(specs.forms.values()),) * 2
        arguments = (specs.hidden, specs.frontier, specs.attention, layers, specs.pool, specs.metadata, halves)
        results = (specs.hidden, specs.frontier, specs.attention, specs.marker)
        return self._program("layer", turn, arguments, results, donate=(0, 1, 2))

    def recurrent(self, layer: int) -> list[Program]:
        """For each recurrent layer that precedes this one. They stay out of `turn`, whose branches would copy state."""
        return self._recurrent_by_form[self._model.forms[layer]]

    def quantised(self) -> Program:
        specs = self._specs
        arguments = (specs.attention, specs.pool, specs.copied)
        return self._program(
            "attention to the draft copy", self._fold_quantised, arguments, specs.attention, donate=(0,)
        )

    def choosing(self, layers: list[Layer], layer: int) -> tuple[int, list[Layer]]:
        """What makes `turn` run one of the layers: the number of its form, and a layer of each form."""
        examples = self._specs.examples
        own = self._model.forms[layer]
        chosen = [layers[layer if form == own else example] for form, example in examples.items()]
        return 1 + list(examples).index(own), chosen

    def blank_attention(self) -> Attention:
        return jax.tree.map(zeros, self._specs.attention)

    def blank_copy(self) -> Copy:
        sources, slots = self._copy_specs(self.shape.large_batch)
        return Copy(list(map(zeros, sources)), list(map(zeros, slots)))

    def for_resident(self, layers: range) -> list[Program]:
        recurrent = itertools.chain.from_iterable(self._recurrent_by_form.values())
        return [self.turn(), *dict.fromkeys(recurrent)]

    def for_streaming(self) -> list[Program]:
        return [*self.for_resident(self._specs.layers), self.step(self.shape.large_batch)]

    def for_self_drafting(self) -> list[Program]:
        return [*self.for_resident(self._specs.layers), self.quantised()]

    @functools.cached_property
    def _recurrent_by_form(self) -> dict[int, list[Program]]:
        """Recurrent layers with the same specs share a program."""

        def recurrent(buffer: HiddenBuffer, memory: Memory, weights: Layer, flat: Array) -> Any:
            hidden, memory = self._recurrent.one(weights, self._rows(buffer), memory, flat)
            return self._with_rows(buffer, hidden), memory

        specs = self._specs
        seen: list[Layer] = []

        def program(weights: Layer) -> Program:
            if weights not in seen:
                seen.append(weights)
            results = (specs.hidden, *memory_specs(self.shape.executor, 1))
            name = "recurrent layer" + (f" of form {number}" if (number := seen.index(weights)) else "")
            return self._program(name, recurrent, (*results, weights, specs.metadata), results, donate=(0, 1))

        forms: dict[int, Layer] = dict(specs.forms)
        return {form: list(map(program, layer.get("recurrent", ()))) for form, layer in forms.items()}


class LayerwiseStack(Stack):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._turn_program = self._programs.turn()
        self.attention = self._programs.blank_attention()
        self._halves = functools.cache(functools.partial(_halves, self.shape.executor.model.devices))
        self._blank: Copy | None = None

    @functools.cached_property
    def _programs(self) -> LayerwisePrograms:
        return layerwise_programs(self.shape, self.streams)

    def resident_stages(self, layers: range) -> int:
        return len(layers)

    def resident(self, layers: range) -> Iterator[None]:
        self.begin(layers[0])
        for layer in layers:
            self._turn(layer, ends=True, begins=layer + 1 in layers)
            yield

    def begin(self, layer: int) -> None:
        self._turn(layer, ends=False, begins=True)

    def fold(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        inside, rest = self._split(copy, [self.shape.large_batch])
        return self._step(layer, buffer, transfer, inside) + self.fetch(rest)

    def finish(self, layer: int, buffer: Buffer, transfer: Transfer) -> None:
        self._step(layer, buffer, transfer, NO_COPY)
        self._turn(layer, ends=True, begins=False)

    def turn(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        filled = self.fold(layer, buffer, transfer, copy)
        self._turn(layer, ends=True, begins=True)
        return filled

    def quantised(self, layer: int, view: CopyView, carried: Step | None) -> Buffer:
        if layer == 0:
            self.begin(layer)
        self.attention = self._programs.quantised()(self.attention, self.store.pool[layer], self._copied(layer, view))
        self._turn(layer, ends=True, begins=layer + 1 < len(self.weights.layers))
        return carried.run() if carried else []

    def _step(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        """With nothing to copy it copies a blank, which is rare, and cheaper than another program for each bucket."""
        if copy.sources:
            return self._stream(layer, buffer, transfer, copy)
        blank = self._blank or self._programs.blank_copy()
        self._blank = blank._replace(slots=self._stream(layer, buffer, transfer, blank))
        return []

    def _turn(self, layer: int, ends: bool, begins: bool) -> None:
        """If it does both, the layer that begins is the next."""
        beginning = layer + 1 if ends and begins else layer
        if begins and self.shape.executor.model.blocks[beginning]:
            if ends:
                self._run_halves(layer, layer, ends=True, begins=False)
            self._run_recurrent(beginning)
            ends = False
        self._run_halves(layer, beginning, ends, begins)

    def _run_recurrent(self, layer: int) -> None:
        indices = self.shape.executor.model.blocks[layer]
        parts = (self._programs.recurrent(layer), self.weights.layers[layer]["recurrent"], lend(self.store, indices))
        written = []
        for program, weights, memory in zip(*parts, strict=True):
            self.hidden, memory = program(self.embedded(), memory, weights, self.metadata)
            written.append(memory)
        collect(self.store, indices, written)

    def _run_halves(self, layer: int, beginning: int, ends: bool, begins: bool) -> None:
        store = self.store
        ending_form, ending_layers = self._programs.choosing(self.weights.layers, layer)
        beginning_form, beginning_layers = self._programs.choosing(self.weights.layers, beginning)
        self.hidden, store.frontier[beginning], self.attention, marker = self._turn_program(
            self.embedded(),
            store.frontier[beginning],
            self.attention,
            (ending_layers, beginning_layers),
            store.pool[beginning],
            self.metadata,
            self._halves(ending_form if ends else 0, beginning_form if begins else 0),
        )
        if ends:
            self.markers.append(marker)


def _halves(devices: Devices, ending_form: int, beginning_form: int) -> Int[Array, "2"]:
    return devices.upload(np.array([ending_form, beginning_form], np.int32))
