"""How a pass reads offloaded history. A benchmark replaces this with the paper's slower ways."""

from collections.abc import Sequence

from offload import Chunk, History, Link, Staging, offloaded_chunks
from pallas_kernels.runtime import Program
from specstream_jax.executor.passes import Pass, StreamedPass
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.executor.stack import Stack, Transfer


class Streaming:
    """The engine's own way: chunks of any requests share transfer batches, each of which crosses during compute."""

    device_bytes = 0  # that it holds on each device, beside staging
    prefetches = True  # its passes take a first batch that crossed before them

    def __init__(self, link: Link | None = None) -> None:
        self.link = link or Link()

    def batches(self, histories: Sequence[History], small: int, large: int) -> list[list[Chunk]]:
        """A chunk that several requests share crosses once.

        The first and the last batch are small: the program with the matmuls copies the one while it folds the other.
        Those between are large while they can be filled.
        """
        # Those that failed to pack go last, so that they spoil no full batch.
        ordered = sorted(offloaded_chunks(histories), key=lambda chunk: chunk.raw)
        batches: list[list[Chunk]] = []
        first = 0
        while first < len(ordered):
            size = large if batches and first + large < len(ordered) else small
            batches.append(ordered[first : first + size])
            first += size
        return batches

    def start(self, stack: Stack, layers: range, staging: Staging, transfers: Sequence[Transfer]) -> Pass:
        return StreamedPass(stack, layers, staging, transfers)

    def programs(self, shape: ExecutorShape) -> list[Program]:
        """Any that it runs beside the engine's own."""
        return []

    def close(self) -> None:
        """Gives back its memory."""
