"""One model on the devices: its weights, its KV, and forward passes over both."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from offload import Chunk, KVCache, KVStore, Staging, Tiering, staging_bytes
from pallas_kernels.runtime import Program, compile_together
from specstream_jax.executor.metadata import (
    Segment,
    Transfer,
    batch_chunks,
    cohorts,
    plan_coarse,
    plan_pass,
    plan_transfers,
)
from specstream_jax.executor.passes import CoarsePass, Pass, ResidentPass, StreamedPass
from specstream_jax.executor.programs import PassPrograms, pass_programs
from specstream_jax.executor.sampler import Logits
from specstream_jax.executor.shapes import FEWEST_PREFILL_ROWS, FEWEST_ROWS, RunnerShape, bucket
from specstream_jax.models import Weights


class Planned(NamedTuple):
    """On the device."""

    plan: Array
    transfers: Sequence[Transfer]


def fixed_kv_bytes(shape: RunnerShape) -> int:
    """What is on each device however few pages are in use: the frontier and staging."""
    return shape.frontier_pages * shape.layout.page_bytes + staging_bytes(shape.layout, shape.staging_slots)


def layers_per_program(shape: RunnerShape) -> int:
    # On a GPU launches are dear. On a CPU they are not, and one layer compiles many times sooner than all.
    return shape.layout.layers if shape.model.devices.platform == "gpu" else 1


class Runner:
    """`transfer_batches`, `streamed_pass` and `streamed_programs` decide how offloaded history is read."""

    def __init__(self, shape: RunnerShape, weights: Weights, tiering: Tiering) -> None:
        self.shape, self.weights = shape, weights
        self.store = KVStore(shape.layout, shape.pool_pages, shape.frontier_pages)
        self.staging = Staging(shape.layout, shape.staging_slots)
        self.cache = KVCache(self.store, tiering)
        self._streaming_ready: set[PassPrograms] = set()
        self._slot_seconds: float | None = None

    def rows_for(self, rows: int, prefill: bool = False) -> int:
        return min(self.shape.max_rows, bucket(rows, FEWEST_PREFILL_ROWS) if prefill else bucket(rows))

    def start(self, segments: Sequence[Segment], rows: int) -> Pass:
        """A pass of `rows` rows through all layers, which leaves the nodes' KV in the frontier."""
        planned, layers = self.plan(segments, rows), range(self.shape.layout.layers)
        return self.run(pass_programs(self.shape, rows), self.weights, planned, layers)

    def plan(self, segments: Sequence[Segment], rows: int) -> Planned:
        shape, batches = self.shape, self.transfer_batches(segments)
        transfers = plan_transfers(segments, batches, shape, rows) if batches else []
        plan, works = shape.model.devices.upload((plan_pass(segments, shape, rows), [t.work for t in transfers]))
        return Planned(plan, list(map(Transfer, batches, works)))

    def run(
        self, programs: PassPrograms, weights: Weights, planned: Planned, layers: range, hidden: Array | None = None
    ) -> Pass:
        """A pass through some layers. It starts from `hidden`, or else from the tokens."""
        if planned.transfers or self.cache.may_offload(history.max_length for history in self.cache.histories):
            self._prepare_streaming(programs)
        if hidden is None:
            hidden = programs.embed()(weights.shared, planned.plan)
        common = (programs, weights, self.store, planned.plan, layers, hidden)
        if not planned.transfers:
            return ResidentPass(*common, layers_per_program(self.shape))
        return self.streamed_pass()(*common, transfers=planned.transfers)

    def start_coarse(self, segments: Sequence[Segment], rows: int, beside: Pass | None = None) -> Pass:
        """As `start`, over the 4-bit copies. Its KV is not exact, and must never be committed."""
        shape, programs = self.shape, pass_programs(self.shape, rows)
        plan, coarse = shape.model.devices.upload([make(segments, shape, rows) for make in (plan_pass, plan_coarse)])
        hidden = programs.embed()(self.weights.shared, plan)
        return CoarsePass(programs, self.weights, self.store, plan, range(shape.layout.layers), hidden, coarse, beside)

    def fetch(self, chunk: Chunk) -> Iterator[Array]:
        """Brings each layer of a offloaded chunk into staging, where it lasts until the next is asked for."""
        for layer in range(self.shape.layout.layers):
            yield self._fetch([chunk], layer)[0]

    def transfer_batches(self, segments: Sequence[Segment]) -> list[list[Chunk]]:
        return cohorts(segments, self.shape.staging_slots)

    def streamed_pass(self) -> Callable[..., StreamedPass]:
        return partial(StreamedPass, staging=self.staging)

    def streamed_programs(self, programs: PassPrograms) -> list[Program]:
        return programs.streaming()

    def logits(self, hidden: Float[Array, "rows hidden"], rows: Sequence[int], vocab_size: int) -> Logits:
        """The logits of some rows, a tile at a time."""
        program, tile = pass_programs(self.shape, len(hidden)).logits(vocab_size), self.shape.logit_tile(len(hidden))
        for first in range(0, len(rows), tile):
            padded = np.fromiter(itertools.chain(rows[first : first + tile], itertools.repeat(0)), np.int32, tile)
            yield program(self.weights.shared, hidden, self.shape.model.devices.upload(padded))

    def programs(self, rows: int, vocab_size: int) -> list[Program]:
        """All that a round of so many rows can run while nothing is offloaded."""
        programs = pass_programs(self.shape, rows)
        resident = [programs.embed(), programs.resident(layers_per_program(self.shape)), programs.logits(vocab_size)]
        return [*resident, self.store.commit_program(rows)]

    def offloading_programs(self, programs: PassPrograms) -> list[Program]:
        """What offloaded history adds to those."""
        raw = [*programs.raw_streaming(), *self.store.moving_programs(raw=True)]
        return self._streaming_programs(programs) + raw * self.shape.layout.packs

    def transfer_seconds(self, chunks: Collection[Chunk]) -> float:
        """How long the link alone needs for every layer of these chunks. It is timed the first time there are any."""
        if chunks and self._slot_seconds is None:
            batch, times = batch_chunks(chunks, self.shape.staging_slots)[0], []
            streamed = self.staging.streamed_bytes
            for layer in range(4):
                start = time.perf_counter()
                jax.block_until_ready(self._fetch(batch, layer % len(self.store.pool)))
                times.append(time.perf_counter() - start)
            self._slot_seconds, self.staging.streamed_bytes = min(times) / len(batch), streamed
        return len(chunks) * self.shape.layout.layers * (self._slot_seconds or 0.0)

    @property
    def used_bytes(self) -> int:
        return fixed_kv_bytes(self.shape) + self.cache.pages.used * self.shape.layout.page_bytes

    def recover(self) -> None:
        """Starts again with no KV. An interrupted program may have taken donated arrays with it."""
        self.cache.clear()
        self.store.allocate()
        self.staging.allocate()

    def close(self) -> None:
        self.cache.clear()
        self.store.close()
        self.staging.close()
        self.weights.shared.clear()
        self.weights.layers.clear()

    def _fetch(self, chunks: Sequence[Chunk], layer: int) -> list[Array]:
        fetch = pass_programs(self.shape, FEWEST_ROWS).fetch(len(chunks), chunks[0].raw)
        self.staging.swap(fetch(*self.staging.issue(chunks, layer)))
        return self.staging.current

    def _streaming_programs(self, programs: PassPrograms) -> list[Program]:
        return self.streamed_programs(programs) + self.store.moving_programs() if self.shape.staging_slots else []

    def _prepare_streaming(self, programs: PassPrograms) -> None:
        """All forms at once, so that a growing history never meets the compiler."""
        if programs not in self._streaming_ready:
            list(compile_together(self._streaming_programs(programs)))
            self._streaming_ready.add(programs)
