"""One pass's way through the decoder: the steps that it is made of, whichever programs make them."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from offload import NO_COPY, Buffer, Chunk, Copy, Holdings, KVStore, fetch
from specstream_jax.executor.ends import PADDING_TOKEN, embedding_program
from specstream_jax.executor.halves import Attention, Copied, Halves, HiddenBuffer, Staged
from specstream_jax.executor.refreshing import Directions
from specstream_jax.executor.shapes import PassShape
from specstream_jax.models import Weights


class Inputs(NamedTuple):
    """What directs a pass."""

    metadata: np.ndarray | Array
    tokens: Int[np.ndarray, "num_tokens"]  # as in `metadata`, for a program that serves every bucket
    sampled: Int[Array, "capacity"]  # where the deferred ones among them lie


class Transfer(NamedTuple):
    """A transfer batch: the chunks for the first slots of a staging buffer, and how they are read."""

    chunks: Sequence[Chunk]
    work: Int[Array, "lines fields"]
    directions: Directions | None = None  # for the draft copy's refresh


class Step(NamedTuple):
    """Of a streamed pass: the fold of one transfer batch, during the copy of the next."""

    stack: "Stack"
    layer: int
    buffer: Buffer
    transfer: Transfer
    copy: Copy

    def run(self) -> Buffer:
        return self.stack.fold(self.layer, self.buffer, self.transfer, self.copy)


class CopyView(NamedTuple):
    """What directs a pass over the draft copy."""

    holdings: Holdings
    metadata: Int[Array, "size"]


@dataclass
class _Fold:
    lent: Any
    staged: Staged
    refreshed: Any = None


@dataclass
class Stack(abc.ABC):
    """Each step issues programs, and none waits for the device. Those that take a copy return its filled slots."""

    shape: PassShape
    weights: Weights
    store: KVStore
    inputs: Inputs
    hidden: HiddenBuffer | None = None  # without one, the pass starts from the tokens. The programs consume it
    streams: bool = False  # whether the layers come with speculative streams
    markers: list[Any] = field(default_factory=list, init=False)  # each is ready once the device has ended a stage
    attention: Attention = field(init=False)  # of the layer that has begun

    @property
    @abc.abstractmethod
    def _programs(self) -> Halves: ...

    @abc.abstractmethod
    def resident_stages(self, layers: range) -> int: ...

    @abc.abstractmethod
    def resident(self, layers: range) -> Iterator[None]:
        """Whole layers over KV that is all on the device. Yields after each stage."""

    @abc.abstractmethod
    def begin(self, layer: int) -> None:
        """The first half of a layer, with attention over what is on the device."""

    @abc.abstractmethod
    def fold(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        """Attends to a staging buffer."""

    @abc.abstractmethod
    def finish(self, layer: int, buffer: Buffer, transfer: Transfer) -> None:
        """Attends to the layer's last transfer batch, which is a small one, and ends the layer."""

    def turn(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        """Finishes the layer and begins the next."""
        self.finish(layer, buffer, transfer)
        self.begin(layer + 1)
        return self.fetch(copy)

    @abc.abstractmethod
    def quantised(self, layer: int, view: CopyView, carried: Step | None) -> Buffer:
        """A whole layer that reads the draft copy in place of offloaded history. It can take another pass's step."""

    def fetch(self, copy: Copy) -> Buffer:
        return fetch(self.store.layout, copy)

    def embedded(self) -> HiddenBuffer:
        if self.hidden is None:
            executor = self.shape.executor
            tokens = np.full(executor.max_tokens, PADDING_TOKEN, np.int32)
            tokens[: self.shape.num_tokens] = self.inputs.tokens
            self.hidden = embedding_program(executor)(self.weights.shared, tokens, self.inputs.sampled)
        return self.hidden

    @functools.cached_property
    def metadata(self) -> Array:
        """For several programs. A single one takes it from the host, which costs a tenth of an upload by itself."""
        return self.shape.executor.model.devices.upload(self.inputs.metadata)

    def _stream(self, layer: int, buffer: Buffer, transfer: Transfer, copy: Copy) -> Buffer:
        """Runs the step that makes this copy."""
        step = self._programs.step(len(copy.sources))
        with self._folding(layer, buffer[: self.shape.large_batch], transfer) as fold:
            filled, self.attention, fold.refreshed = step(*copy, self.attention, fold.lent, fold.staged)
        return filled

    @contextlib.contextmanager
    def _folding(self, layer: int, slots: Buffer, transfer: Transfer) -> Iterator[_Fold]:
        """Around a program that folds these slots, and so has a part in the draft copy's refresh."""
        own = self._programs.refresher(len(slots))
        fold = _Fold(own.lend(self.store, layer), Staged(slots, transfer.work, own.direct(transfer.directions)))
        yield fold
        own.collect(self.store, layer, slots, transfer.directions, fold.refreshed)

    def _copied(self, layer: int, view: CopyView) -> Copied:
        return Copied(self.store.tables[layer], *view)

    def _split(self, copy: Copy, sizes: list[int]) -> tuple[Copy, Copy]:
        """The first chunks, as many as a program of one of these sizes can copy, and the rest."""
        sources, slots = copy
        usual = next((index for index, source in enumerate(sources) if self.store.layout.is_raw(source)), len(sources))
        size = max((size for size in sizes if size <= usual), default=0)
        if not size:
            return NO_COPY, copy
        return Copy(sources[:size], slots[:size]), Copy(sources[size:], slots[size:])
