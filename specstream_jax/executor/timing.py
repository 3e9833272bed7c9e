"""Measures the cost table, and charges each pass to the clock by it."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax
from jaxtyping import Array

from offload import Chunk, Copy, History, PrefixKeys, Staging, fetch, offloaded_chunks
from pallas_kernels.runtime import zeros
from specstream_jax.core.batch import Batch, Entry
from specstream_jax.core.progress import report_progress
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.executor.clock import Clock
from specstream_jax.executor.costs import BucketCost, LinkCost, PassCosts, best_seconds, remembered
from specstream_jax.executor.metadata import Segments
from specstream_jax.executor.shapes import ExecutorShape

_CONTEXT_PASSES = 8  # the history over which attention is timed, in passes of the largest bucket
_LINK_COPIES = 8  # in a row, so that the link is timed and not the launch
_CHAINED_PASSES = 4

Verify = Callable[[Entry, Proposal], Array]  # issues a pass and gives the sampled tokens, and commits nothing


class Timing:
    def __init__(self, shape: ExecutorShape, staging: Staging, clock: Clock, folder: Path | None) -> None:
        self._shape = shape
        self._staging = staging
        self._clock = clock
        self._folder = folder
        self._passes: PassCosts | None = None
        self._link: LinkCost | None = None

    def load(self, verify: Verify) -> None:
        """Until this is called, passes cost nothing. An engine with one width has no use for it."""
        if self._passes is None:
            self._passes = remembered(self._folder, self._shape, PassCosts, lambda: self._measure_passes(verify))

    def charge(self, num_tokens: int, segments: Segments, streams: bool, waits: bool = True) -> None:
        """For a pass of this bucket."""
        if self._passes is None or not self._clock.follows_table:
            return
        compute = self._passes.seconds(num_tokens, segments.counts, [history.length for history in segments.histories])
        compute -= 0 if waits else self._passes.wait_seconds
        streaming = segments.histories if streams and segments.streamed else ()
        transfer = self.transfer_seconds(offloaded_chunks(streaming))
        # On a CPU the cores make the copies.
        overlaps = self._shape.model.devices.platform == "gpu" or self._staging.link.bytes_per_second
        self._clock.charge(max(compute, transfer) if overlaps else compute + transfer)

    def pass_seconds(self, counts: Sequence[int], contexts: Sequence[int]) -> float:
        return self._passes.seconds(sum(counts), counts, contexts) if self._passes else 0.0

    def decoding_share(self, batch: Batch) -> float:
        """By the table, or without one by rows."""

        def cost(entries: Sequence[Entry]) -> float:
            counts = [entry.max_tokens for entry in entries]
            rows = sum(counts)
            if self._passes is None:
                return rows
            compute = self._passes.seconds(rows, counts, [entry.history.length for entry in entries])
            chunks = offloaded_chunks([entry.history for entry in entries])
            return max(compute, self.transfer_seconds(chunks))

        decoding = batch.decoding
        return 1.0 if len(decoding) == len(batch.entries) else cost(decoding) / cost(batch.entries)

    def transfer_seconds(self, chunks: Collection[Chunk]) -> float:
        """How long the link alone needs for every layer of these chunks."""
        layout = self._shape.layout
        if not chunks:
            return 0.0
        if rate := self._staging.link.bytes_per_second:
            return len(chunks) * layout.offloaded_bytes * layout.devices.count / rate
        if self._link is None:
            self._link = remembered(self._folder, self._shape, LinkCost, self._measure_link)
        return len(chunks) * layout.layers * self._link.seconds

    def _measure_passes(self, verify: Verify) -> PassCosts:
        shape = self._shape
        pool_tokens = shape.pool_pages * shape.layout.page_tokens
        context = min(_CONTEXT_PASSES * shape.max_tokens, pool_tokens, shape.model.max_context)
        largest = shape.exact_pass(shape.draft_rows).num_tokens  # that a proposal can reach
        sizes = [size for size in shape.program_set.timed_buckets if size <= largest]
        costs = []
        for done, size in enumerate(sizes):
            report_progress("Timing the model", done, len(sizes), "size")
            alone = self._time(verify, size, context=0)
            attention = max(0.0, self._time(verify, size, context) - alone)
            costs.append(BucketCost(size, alone, attention / context))
        report_progress("Timing the model", len(sizes), len(sizes), "size")
        if not shape.program_set.runs_ahead:
            return PassCosts(costs, wait_seconds=0.0)
        chained = self._time(verify, sizes[0], context=0, passes=_CHAINED_PASSES)
        return PassCosts(costs, max(0.0, costs[0].seconds - chained))

    def _time(self, verify: Verify, num_tokens: int, context: int, passes: int = 1) -> float:
        """Of a made-up request, which only reads the pool's first pages, whoever holds them."""
        layout = self._shape.layout
        request = Request([0], SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0, seed=0), max_length=2)
        history = History(PrefixKeys([], layout.page_tokens, shared=False), length=context)
        history.pages = list(range(layout.pages_for(context)))
        nodes = max(1, min(num_tokens, self._shape.draft_rows) // self._shape.model.rows_per_node)
        entry = Entry(request, history, request.tokens, max_drafts=nodes - 1)

        def run() -> None:
            jax.device_get([verify(entry, Proposal.chain([0] * nodes)) for _ in range(passes)])

        return best_seconds(run, repeats=2 if context else 3) / passes

    def _measure_link(self) -> LinkCost:
        layout = self._shape.layout
        sources = [zeros(layout.host_spec()) for _ in range(_LINK_COPIES)]
        slots = [zeros(layout.spec(layout.chunk_pages))]

        def copy() -> None:
            for source in sources:
                slots[:] = fetch(layout, Copy([source], slots))
            jax.block_until_ready(slots)

        return LinkCost(best_seconds(copy, repeats=3) / _LINK_COPIES)
