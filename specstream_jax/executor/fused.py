"""A pass in as few programs as can be, with each copy inside the program that it overlaps. For a GPU."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from offload import Buffer, Copy, write_tokens
from pallas_kernels.delta_net import Memory
from pallas_kernels.runtime import Program
from specstream_jax.executor.ends import embedding_program
from specstream_jax.executor.halves import Attention, Halves, Hidden, HiddenBuffer, Layer, Staged
from specstream_jax.executor.recurrence import collect, lend, memory_specs
from specstream_jax.executor.sampler_programs import looked_up
from specstream_jax.executor.shapes import PassShape
from specstream_jax.executor.stack import CopyView, Stack, Step, Transfer
from specstream_jax.models import Vocabulary

Written = tuple[Array, list[Memory]]  # by a layer's first half: its frontier, and what its recurrent layers keep


@functools.cache
def fused_programs(shape: PassShape, streams: bool) -> "FusedPrograms":
    return FusedPrograms(shape, streams)


class FusedPrograms(Halves):
    """A program that copies takes the sources and the spare slots first, and gives the filled slots first.

    Each is asked for by layer, and layers of the same form get the same program.
    """

    @property
    def turn_sizes(self) -> list[int]:
        """The chunks that a turn can copy. In a prefill, one chunk is too little to be worth a program."""
        return sorted({self.shape.small_batch, 1} if self.shape.waits_for_the_link else {self.shape.small_batch})

    @property
    def step_sizes(self) -> list[int]:
        return sorted({self.shape.small_batch, self.shape.large_batch})

    def resident(self, count: int, embeds: bool, first: int = 0) -> Program:
        """`count` layers from the `first`. It starts from the tokens if it `embeds`, and else from hidden states."""

        def whole(layer: Layer, hidden: Hidden, written: Written, pool: Array, flat: Array) -> tuple[Hidden, Written]:
            hidden, attention, written = self._first_half(layer, hidden, written, pool, flat)
            return self._second_half(layer, hidden, attention), written

        def embed(flat: Array, shared: Layer, sampled: Array) -> Hidden:
            return Vocabulary(self._model, shared).embed(looked_up(self._metadata(flat).tokens, sampled))

        def resident(layers: list[Layer], start: Any, lent: list[Written], pools: list[Array], flat: Array) -> Any:
            hidden = embed(flat, *start) if embeds else self._rows(start)
            written = []
            traced_once = jax.jit(whole)  # however many layers there are
            for layer, own, pool in zip(layers, lent, pools, strict=True):
                hidden, own = traced_once(layer, hidden, own, pool, flat)
                written.append(own)
            padding = ((0, self.shape.executor.max_tokens - len(hidden)), (0, 0))
            return jnp.pad(hidden, padding), written, hidden[0, 0]

        specs = self._specs
        written = [self._written_specs(layer) for layer in range(first, first + count)]
        start = (specs.shared, specs.sampled) if embeds else specs.hidden
        weights = [specs.forms[form] for form in self._model.forms[first : first + count]]
        arguments = (weights, start, written, [specs.pool] * count, specs.metadata)
        name = f"{count} resident layers" + ("" if embeds else " from hidden states")
        name += "" if self._model.is_uniform else f" at layer {first}"
        return self._program(name, resident, arguments, (specs.hidden, written, specs.marker), donate=(2,))

    def begin(self, layer: int = 0) -> Program:
        def begin(layer: Layer, buffer: HiddenBuffer, written: Written, pool: Array, flat: Array) -> Any:
            hidden, attention, written = self._first_half(layer, self._rows(buffer), written, pool, flat)
            return self._with_rows(buffer, hidden) if "recurrent" in layer else buffer, attention, written

        specs = self._specs
        written = self._written_specs(layer)
        arguments = (self._layer_specs(layer), specs.hidden, written, specs.pool, specs.metadata)
        name = self._named("first half", layer)
        return self._program(name, begin, arguments, (specs.hidden, specs.attention, written), donate=(1, 2))

    def turn(self, chunks: int, layer: int = 0) -> Program:
        """Ends a layer and begins the next, whose first transfer batch is in flight all the while."""

        def turn(
            sources: list[Array],
            spare: Buffer,
            buffer: HiddenBuffer,
            written: Written,
            attention: Attention,
            lent: Any,
            ending: Any,
            beginning: Any,
        ) -> Any:
            hidden, _, refreshed = self._last_fold_and_second_half(buffer, attention, lent, *ending)
            layer, pool, flat = beginning
            hidden, attention, written = self._first_half(layer, hidden, written, pool, flat)
            work = (self._with_rows(buffer, hidden), written, attention, refreshed, hidden[0, 0])
            filled, work = self.shape.executor.layout.to_device_beside(sources, work)
            return filled, *work

        specs = self._specs
        sources, slots = self._copy_specs(chunks)
        following = min(layer + 1, specs.layers[-1])
        beginning = (self._layer_specs(following), specs.pool, specs.metadata)
        lent, staged, refreshed = self._fold_specs(self.shape.small_batch)
        ending = (self._layer_specs(layer), staged)
        written = self._written_specs(following)
        arguments = (sources, slots, specs.hidden, written, specs.attention, lent, ending, beginning)
        results = (slots, specs.hidden, written, specs.attention, refreshed, specs.marker)
        name = self._named(f"layer with {chunks} chunks ahead", layer, following)
        return self._program(name, turn, arguments, results, donate=(1, 2, 3, 4, 5))

    def finish(self, layer: int = 0) -> Program:
        """Gives the softmax state back only so that it can be donated. Otherwise the fold would copy it first."""

        def finish(buffer: HiddenBuffer, attention: Attention, lent: Any, ending: Any) -> Any:
            hidden, attention, refreshed = self._last_fold_and_second_half(buffer, attention, lent, *ending)
            return self._with_rows(buffer, hidden), attention, refreshed, hidden[0, 0]

        specs = self._specs
        lent, staged, refreshed = self._fold_specs(self.shape.small_batch)
        arguments = (specs.hidden, specs.attention, lent, (self._layer_specs(layer), staged))
        results = (specs.hidden, specs.attention, refreshed, specs.marker)
        return self._program(self._named("last half", layer), finish, arguments, results, donate=(0, 1, 2))

    def quantised(self, layer: int = 0) -> Program:
        """A whole layer over the draft copy."""
        specs = self._specs
        own = (specs.hidden, self._written_specs(layer))
        arguments = (*own, specs.pool, self._drafting_specs(layer))
        name = self._named("drafting layer", layer)
        return self._program(name, self._drafting_layer, arguments, own, donate=(0, 1))

    def carrying(self, layer: int = 0) -> Program:
        """A drafting layer and a step of the exact pass, with a small transfer batch, so that the link hides both.

        The two are in different layers, since the step writes its layer's pool.
        """
        executor = self.shape.executor
        exact = fused_programs(executor.exact_pass(1, streamed=True), False)
        chunks = executor.small_batch

        def carrying(sources: list[Array], spare: Buffer, own: Any, other: Any, inputs: Any, staged: Staged) -> Any:
            attention, lent = other
            work = (self._drafting_layer(*own, *inputs), exact._fold_staged(attention, lent, staged))
            filled, work = executor.layout.to_device_beside(sources, work)
            return filled, *work

        specs = self._specs
        sources, slots = self._copy_specs(chunks)
        own = (specs.hidden, self._written_specs(layer))
        lent, staged, _ = exact._fold_specs(chunks)
        other = (exact._specs.attention, lent)
        arguments = (sources, slots, own, other, (specs.pool, self._drafting_specs(layer)), staged)
        name = self._named(f"drafting layer carrying {chunks} chunks", layer)
        return self._program(name, carrying, arguments, (slots, own, other), donate=(1, 2, 3))

    def for_resident(self, layers: range) -> list[Program]:
        if self._model.is_mtp_head:
            return [self.resident(len(layers), False, layers.start)]
        if self._model.host_embedding:
            return [self.resident(len(layers), False, layers.start), embedding_program(self.shape.executor)]
        return [self.resident(len(layers), layers.start == 0, layers.start)]

    def for_streaming(self) -> list[Program]:
        steps = map(self.step, [0, *self.step_sizes])
        examples = self._specs.examples.values()
        return [*map(self.begin, examples), *steps, *self.turns(self.turn_sizes), *map(self.finish, examples)]

    def turns(self, sizes: Iterable[int]) -> list[Program]:
        """For each pair of forms that follow each other."""
        endings = self._specs.layers[:-1]
        return list(dict.fromkeys(self.turn(chunks, layer) for chunks in sizes for layer in endings))

    def for_self_drafting(self) -> list[Program]:
        carries = self.shape.num_tokens in self.shape.executor.program_set.carrying_buckets
        kinds = [self.quantised, self.carrying] if carries else [self.quantised]
        return [kind(layer) for kind in kinds for layer in self._specs.examples.values()]

    def _named(self, name: str, *layers: int) -> str:
        if self._model.is_uniform:
            return name
        return f"{name} of form " + " and ".join(str(self._model.forms[layer]) for layer in layers)

    def _drafting_specs(self, layer: int) -> tuple[Any, ...]:
        return self._layer_specs(layer), self._specs.metadata, self._specs.copied

    def _written_specs(self, layer: int) -> Any:
        return self._specs.frontier, memory_specs(self.shape.executor, len(self._model.blocks[layer]))

    def _first_half(
        self, layer: Layer, hidden: Hidden, written: Written, pool: Array, flat: Array, drafts: bool = False
    ) -> tuple[Hidden, Attention, Written]:
        """Up to and with attention over what is on the device. The hidden states are those that attention got."""
        frontier, memories = written
        hidden, memories = self._recurrent.before(layer, hidden, memories, flat, writes=not drafts)
        metadata = self._metadata(flat)
        queries, kv = self._decoder(layer).before_attention(hidden, metadata.positions)
        frontier = write_tokens(frontier, metadata.slot_mapping, kv)
        return hidden, self._fold_resident(queries, frontier, pool, metadata), (frontier, memories)

    def _last_fold_and_second_half(
        self, buffer: HiddenBuffer, attention: Attention, lent: Any, layer: Layer, staged: Staged
    ) -> tuple[Hidden, Attention, Any]:
        attention, refreshed = self._fold_staged(attention, lent, staged)
        return self._second_half(layer, self._rows(buffer), attention), attention, refreshed

    def _drafting_layer(
        self, buffer: HiddenBuffer, written: Written, pool: Array, inputs: Any
    ) -> tuple[HiddenBuffer, Written]:
        layer, flat, copied = inputs
        hidden, attention, written = self._first_half(layer, self._rows(buffer), written, pool, flat, drafts=True)
        attention = self._fold_quantised(attention, pool, copied)
        return self._with_rows(buffer, self._second_half(layer, hidden, attention)), written


class FusedStack(Stack):
    """Programs copy only some numbers of chunks. Any that are left over cross alone, after the program."""

    @functools.cached_property
    def _programs(self) -> FusedPrograms:
        return fused_programs(self.shape, self.streams)

    def resident_stages(self, layers: range) -> int:
        return 1

    def resident(self, layers: range) -> Iterator[None]:
        store = self.store
        part = slice(layers.start, layers.stop)
        # A program that reads host memory is scheduled for its copies, so that table has a program of its own.
        embeds = self.hidden is None and not self.shape.executor.model.host_embedding
        start = (self.weights.shared, self.inputs.sampled) if embeds else self.embedded()
        self.hidden, written, marker = self._programs.resident(len(layers), embeds, layers.start)(
            self.weights.layers[part], start, list(map(self._lend, layers)), store.pool[part], self.inputs.metadata
        )
        for layer, own in zip(layers, written, strict=True):
            self._collect(layer, own)
        self.markers.append(marker)
        yield

    def begin(self, layer: int) -> None:
        self.hidden, self.attention, written = self._programs.begin(layer)(
            self.weights.layers[layer], self.embedded(), self._lend(layer), self.store.pool[layer], self.metadata
        )
        self._collect(layer, written)

    def fold(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        inside, rest = self._split(copy, self._programs.step_sizes)
        return self._stream(layer, buffer, transfer, inside) + self.fetch(rest)

    def finish(self, layer: int, buffer: Buffer, transfer: Transfer) -> None:
        with self._folding(layer, buffer[: self.shape.small_batch], transfer) as fold:
            self.hidden, self.attention, fold.refreshed, marker = self._programs.finish(layer)(
                self.hidden, self.attention, fold.lent, (self.weights.layers[layer], fold.staged)
            )
        self.markers.append(marker)

    def turn(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        inside, rest = self._split(copy, self._programs.turn_sizes)
        if not inside.sources:
            return super().turn(layer, buffer, transfer, copy)
        store = self.store
        following = layer + 1
        beginning = (self.weights.layers[following], store.pool[following], self.metadata)
        turn = self._programs.turn(len(inside.sources), layer)
        with self._folding(layer, buffer[: self.shape.small_batch], transfer) as fold:
            ending = (self.weights.layers[layer], fold.staged)
            filled, self.hidden, written, self.attention, fold.refreshed, marker = turn(
                *inside, self.hidden, self._lend(following), self.attention, fold.lent, ending, beginning
            )
        self._collect(following, written)
        self.markers.append(marker)
        return filled + self.fetch(rest)

    def quantised(self, layer: int, view: CopyView, carried: Step | None) -> Buffer:
        store = self.store
        own = (self.embedded(), self._lend(layer))
        inputs = (store.pool[layer], (self.weights.layers[layer], self.metadata, self._copied(layer, view)))
        if not (carried and self._can_carry(carried)):
            self.hidden, written = self._programs.quantised(layer)(*own, *inputs)
            self._collect(layer, written)
            return carried.run() if carried else []
        other = carried.stack
        carrying = self._programs.carrying(layer)
        with other._folding(carried.layer, carried.buffer[: self.shape.small_batch], carried.transfer) as fold:
            filled, drafted, folded = carrying(*carried.copy, own, (other.attention, fold.lent), inputs, fold.staged)
            other.attention, fold.refreshed = folded
        self.hidden, written = drafted
        self._collect(layer, written)
        return filled

    def _lend(self, layer: int) -> Written:
        return self.store.frontier[layer], lend(self.store, self.shape.executor.model.blocks[layer])

    def _collect(self, layer: int, written: Written) -> None:
        self.store.frontier[layer], memories = written
        collect(self.store, self.shape.executor.model.blocks[layer], memories)

    def _can_carry(self, step: Step) -> bool:
        small = self.shape.small_batch
        fits = len(step.transfer.chunks) <= small and not self._split(step.copy, [small])[1].sources
        return fits and step.stack.shape.waits_for_the_link
