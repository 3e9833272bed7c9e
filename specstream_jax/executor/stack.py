"""One pass's way through the decoder: the steps that it is made of, whichever programs make them."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Array, Int

from offload import NO_COPY, Buffer, Copy, KVStore, fetch
from specstream_jax.executor.ends import embedding_program
from specstream_jax.executor.halves import Attention, HiddenBuffer
from specstream_jax.executor.shapes import PassShape
from specstream_jax.models import Weights


@dataclass
class Stack(abc.ABC):
    """Each step issues programs, and none waits for the device. Those that take a copy return its filled slots."""

    shape: PassShape
    weights: Weights
    store: KVStore
    metadata: Array
    tokens: Int[Array, "max_tokens"]
    hidden: HiddenBuffer | None = None  # without one, the pass starts from the tokens. The programs consume it
    streams: bool = False  # whether the layers come with speculative streams
    markers: list[Any] = field(default_factory=list, init=False)  # each is ready once the device has ended a stage
    attention: Attention = field(init=False)  # of the layer that has begun

    @abc.abstractmethod
    def resident_stages(self, layers: range) -> int: ...

    @abc.abstractmethod
    def resident(self, layers: range) -> Iterator[None]:
        """Whole layers over KV that is all on the device. Yields after each stage."""

    @abc.abstractmethod
    def begin(self, layer: int) -> None:
        """The first half of a layer, with attention over what is on the device."""

    @abc.abstractmethod
    def fold(self, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        """Attends to a staging buffer."""

    @abc.abstractmethod
    def finish(self, layer: int, buffer: Buffer, work: Array) -> None:
        """Attends to the layer's last staging buffer, and ends the layer."""

    def turn(self, layer: int, buffer: Buffer, work: Array, copy: Copy) -> Buffer:
        """Finishes the layer and begins the next."""
        self.finish(layer, buffer, work)
        self.begin(layer + 1)
        return self.fetch(copy)

    @abc.abstractmethod
    def quantised(self, layer: int, metadata: Array, copy: Copy) -> Buffer:
        """A whole layer that reads 4-bit copies in place of the offloaded history."""

    def fetch(self, copy: Copy) -> Buffer:
        return fetch(self.store.layout, copy)

    def embedded(self) -> HiddenBuffer:
        if self.hidden is None:
            self.hidden = embedding_program(self.shape.executor)(self.weights.shared, self.tokens)
        return self.hidden

    def _split(self, copy: Copy, sizes: list[int]) -> tuple[Copy, Copy]:
        """The first chunks, as many as a program of one of these sizes can copy, and the rest."""
        sources, slots = copy
        usual = next((index for index, source in enumerate(sources) if self.store.layout.is_raw(source)), len(sources))
        size = max((size for size in sizes if size <= usual), default=0)
        if not size:
            return NO_COPY, copy
        return Copy(sources[:size], slots[:size]), Copy(sources[size:], slots[size:])
