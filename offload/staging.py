"""The two device buffers through which offloaded history streams."""

from collections.abc import Sequence

from jaxtyping import Array

from offload.history import Chunk
from offload.layout import KVLayout
from pallas_kernels.runtime import release

Buffer = list[Array]  # one array for each slot, which holds one layer of one chunk


def staging_bytes(layout: KVLayout, slots: int) -> int:
    return 2 * slots * layout.chunk_bytes // layout.layers


class Staging:
    """The kernel reads `current` while the link fills `spare`."""

    def __init__(self, layout: KVLayout, slots: int) -> None:
        self.layout, self.slots = layout, slots
        self.streamed_bytes = 0  # over all links
        self._raw_bytes, self._usual_bytes = (
            size // layout.layers * layout.devices.count for size in (layout.chunk_bytes, layout.offloaded_bytes)
        )
        self.current: Buffer = []
        self.spare: Buffer = []
        self.allocate()

    def allocate(self) -> None:
        self.close()
        for buffer in (self.current, self.spare):
            buffer += (self.layout.devices.zeros(self.layout.spec(self.layout.chunk_pages)) for _ in range(self.slots))

    def close(self) -> None:
        release(self.current)
        release(self.spare)

    def issue(self, chunks: Sequence[Chunk], layer: int) -> tuple[list[Array], Buffer]:
        """The sources and destinations with which a program copies one layer of these chunks, of one encoding."""
        sources = [chunk.host[layer] for chunk in chunks]  # type: ignore[index]
        self.streamed_bytes += len(sources) * (self._raw_bytes if chunks[0].raw else self._usual_bytes)
        return sources, self.spare[: len(sources)]

    def swap(self, filled: Buffer) -> None:
        """`filled` are the first slots of `spare`, as the program that they were donated to gave them back."""
        self.current, self.spare = self.arrived(filled) + self.spare[len(filled) :], self.current

    def arrived(self, filled: Buffer) -> Buffer:
        """Every copy that was issued comes back through here, where a benchmark may delay it."""
        return filled
