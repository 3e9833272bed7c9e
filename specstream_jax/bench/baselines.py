"""The slower ways of reading offloaded history that the paper compares. They reorder the engine's own programs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from jaxtyping import Array

from offload import Chunk, Tiering
from pallas_kernels.runtime import Program
from specstream_jax.bench.modes import Mode, Reading
from specstream_jax.executor.metadata import Segment, Transfer, cohorts
from specstream_jax.executor.passes import NO_COPY, Copy, StreamedPass
from specstream_jax.executor.programs import Attention, PassPrograms
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.shapes import RunnerShape
from specstream_jax.models import Weights


class _ReorderedPass(StreamedPass):
    def _fold(
        self, layer: int, transfer: Transfer, attention: Attention, buffer: list[Array], copy: Copy = NO_COPY
    ) -> tuple[list[Array], Attention]:
        """Attends to one transfer batch. The last of a layer is fused with the layer's end, as in the engine."""
        if transfer is not self.transfers[-1]:
            return self.programs.step(len(copy[0]))(*copy, attention, buffer, transfer.work)
        if layer + 1 in self.layers:
            return self._turn(layer, attention, buffer, copy)
        self._finish(layer, attention, buffer)
        return [], attention


class SerialPass(_ReorderedPass):
    """Attends to each transfer batch as it arrives, with no copy in flight meanwhile."""

    def _run(self) -> Iterator[None]:
        staging, attention = self.staging, self._begin(self.layers[0])
        for layer in self.layers:
            for transfer in self.transfers:
                yield
                staging.swap(self.programs.fetch(len(transfer.chunks))(*staging.issue(transfer.chunks, layer)))
                _, attention = self._fold(layer, transfer, attention, staging.current)


@dataclass
class RestoringPass(_ReorderedPass):
    """Attends only once a layer's whole history is on the device."""

    free_slots: list[Array]
    ahead: bool  # restore the next layer while attending to this one

    def _run(self) -> Iterator[None]:
        attention, restored = self._begin(self.layers[0]), list[list[Array]]()
        for layer in self.layers:
            restored = restored or [self._restore(transfer, layer) for transfer in self.transfers]
            current, restored, copying = restored, [], self.ahead and layer + 1 in self.layers
            for transfer, slots in zip(self.transfers, current, strict=True):
                yield
                buffer = slots + self.staging.current[len(slots) :]  # the work list reads none of the padding
                copy = self._copy(transfer, layer + 1) if copying else NO_COPY
                filled, attention = self._fold(layer, transfer, attention, buffer, copy)
                self.free_slots += slots
                if copying:
                    restored.append(self.staging.arrived(filled))

    def _restore(self, transfer: Transfer, layer: int) -> list[Array]:
        return self.staging.arrived(self.programs.fetch(len(transfer.chunks))(*self._copy(transfer, layer)))

    def _copy(self, transfer: Transfer, layer: int) -> Copy:
        sources, _ = self.staging.issue(transfer.chunks, layer)
        return sources, [self.free_slots.pop() for _ in sources]


class ModeRunner(Runner):
    """Reads history as a mode says. A restoring mode gets its `restore_slots` up front, so as not to pay for them."""

    def __init__(self, shape: RunnerShape, weights: Weights, tiering: Tiering, mode: Mode, restore_slots: int) -> None:
        super().__init__(shape, weights, tiering)
        self._mode, layout = mode, shape.layout
        count = restore_slots if mode.reading in (Reading.RESTORE, Reading.RESTORE_AHEAD) else 0
        self._free_slots = [layout.devices.zeros(layout.spec(layout.chunk_pages)) for _ in range(count)]
        self._restore_bytes = count * layout.chunk_bytes // layout.layers

    def transfer_batches(self, segments: Sequence[Segment]) -> list[list[Chunk]]:
        if self._mode.cohorts:
            return super().transfer_batches(segments)
        return [batch for segment in segments for batch in cohorts([segment], self.shape.staging_slots)]

    def streamed_pass(self) -> Callable[..., StreamedPass]:
        if self._mode.reading is Reading.PIPELINED:
            return super().streamed_pass()
        if self._mode.reading is Reading.SERIAL:
            return partial(SerialPass, staging=self.staging)
        ahead = self._mode.reading is Reading.RESTORE_AHEAD
        return partial(RestoringPass, staging=self.staging, free_slots=self._free_slots, ahead=ahead)

    def streamed_programs(self, programs: PassPrograms) -> list[Program]:
        if self._mode.reading is Reading.PIPELINED:
            return programs.streaming()
        if self._mode.reading is Reading.RESTORE_AHEAD:
            return [*programs.streaming(), programs.step(0)]
        fetches = [programs.fetch(slots + 1) for slots in range(self.shape.staging_slots)]
        return [programs.begin(), *fetches, programs.step(0), programs.turn(0), programs.finish()]

    @property
    def used_bytes(self) -> int:
        return super().used_bytes + self._restore_bytes

    def close(self) -> None:
        super().close()
        self._free_slots.clear()
