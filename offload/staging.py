"""The two device buffers through which offloaded history streams, and the copies that fill them."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array

from offload.history import Chunk
from offload.layout import KVLayout
from pallas_kernels.runtime import Program, release, zeros

Buffer = list[Array]  # one array for each slot, which holds one layer of one chunk


class Copy(NamedTuple):
    sources: list[Array]  # one layer of some chunks, in host memory
    slots: Buffer  # where they go


NO_COPY = Copy([], [])


class Link:
    """Sees every copy to the devices. The real link needs nothing done; a benchmark's may be slower."""

    bytes_per_second: float | None = None  # None where it has to be measured

    def sent(self, size: int) -> None:
        """A copy of so many bytes is about to be issued."""

    def arrived(self, filled: Buffer) -> None:
        """The programs that make that copy have been issued."""


def staging_bytes(layout: KVLayout, slots: int) -> int:
    return 2 * slots * layout.chunk_bytes // layout.layers


class Staging:
    """The kernel reads `current` while the link fills `spare`."""

    def __init__(self, layout: KVLayout, slots: int, link: Link | None = None) -> None:
        self.layout = layout
        self.slots = slots
        self.link = link or Link()
        self.streamed_bytes = 0  # over all links
        self.current: Buffer = []
        self.spare: Buffer = []
        self._prefetched: list[weakref.ref[Array]] = []  # what `current` holds, if no pass has come since
        self.allocate()

    def allocate(self) -> None:
        self.close()
        slot = self.layout.spec(self.layout.chunk_pages)
        for _ in range(self.slots):
            self.current.append(zeros(slot))
            self.spare.append(zeros(slot))

    def close(self) -> None:
        self._prefetched = []
        release(self.current)
        release(self.spare)

    def issue(self, chunks: Sequence[Chunk], layer: int) -> Copy:
        """The copy of one layer of these chunks into the spare buffer, for a program to make."""
        sources = [chunk.host[layer] for chunk in chunks]  # type: ignore[index]
        self._prefetched = []
        size = sum(source.nbytes for source in sources)
        self.streamed_bytes += size
        self.link.sent(size)
        return Copy(sources, self.spare[: len(sources)])

    def prefetch(self, chunks: Sequence[Chunk]) -> None:
        """Brings their first layer into `current`, for a pass that is likely to come."""
        if not self._holds(chunks, layer=0):
            copy = self.issue(chunks, layer=0)
            self.swap(fetch(self.layout, copy))
            self._prefetched = list(map(weakref.ref, copy.sources))

    def take_prefetched(self, chunks: Sequence[Chunk], layer: int) -> bool:
        holds = self._holds(chunks, layer)
        self._prefetched = []
        return holds

    def _holds(self, chunks: Sequence[Chunk], layer: int) -> bool:
        wanted = [id(chunk.host[layer]) for chunk in chunks]  # type: ignore[index]
        return wanted == [id(source()) for source in self._prefetched]

    def swap(self, filled: Buffer) -> None:
        """`filled` are the first slots of `spare`, as the program that they were donated to gave them back."""
        self.link.arrived(filled)
        ready = filled + self.spare[len(filled) :]
        self.spare = self.current
        self.current = ready


def fetch(layout: KVLayout, copy: Copy) -> Buffer:
    """Makes a copy with nothing to overlap it, a chunk at a time."""
    filled = []
    for source, slot in zip(*copy, strict=True):
        if layout.is_raw(source):  # too rare to have a program
            filled.append(jax.device_put(source, slot.sharding))
        else:
            filled += fetch_program(layout, 1)([source], [slot])
    return filled


@functools.cache
def fetch_program(layout: KVLayout, chunks: int) -> Program:
    def transfer(sources: list[Array], slots: Buffer) -> Buffer:
        """The chunks land in `slots`, which are donated for their memory alone."""
        return [layout.to_device(source) for source in sources]

    sources = [layout.host_spec()] * chunks
    slots = [layout.spec(layout.chunk_pages)] * chunks
    return Program(f"transfer of {chunks} chunks", layout.devices, transfer, (sources, slots), slots, donate=(1,))
