"""What the engine counts, and the `Stats` that it reports."""

from collections.abc import Sequence

from offload.disk import DiskFolder
from specstream_jax.core.batch import Batch
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.results import Stats
from specstream_jax.drafting import Drafter
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.executor import Executor


class Counters:
    """Since it was made."""

    def __init__(self, executor: Executor, scheduler: Scheduler, disk: DiskFolder | None = None) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._disk = disk
        self._earlier_disk = self._disk_totals()
        self._earlier_preemptions = scheduler.preemptions
        self._bytes_counted = executor.streamed_bytes
        self._rounds = 0
        self._request_rounds = 0
        self._output_tokens = 0
        self._decoded_tokens = 0
        self._prefill_tokens = 0
        self._drafts = 0
        self._draft_tokens = 0
        self._accepted_tokens = 0
        self._streamed_bytes = 0
        self._prefill_streamed_bytes = 0
        self._peak_bytes = 0

    def record(self, batch: Batch, proposals: Sequence[Proposal], taken: Sequence[int]) -> None:
        """`taken` are the tokens that each request added to its output."""
        streamed = self._executor.streamed_bytes - self._bytes_counted
        self._bytes_counted += streamed
        prefills = [(len(entry.known), own) for entry, own in zip(batch.entries, taken, strict=True) if entry.prefill]
        decoding = len(batch.entries) - len(prefills)
        if decoding:
            self._rounds += 1
            self._streamed_bytes += streamed
        else:
            self._prefill_streamed_bytes += streamed
        self._output_tokens += sum(taken)
        self._prefill_tokens += sum(known for known, _ in prefills)
        self._request_rounds += decoding
        self._decoded_tokens += sum(taken) - sum(own for _, own in prefills)
        self._drafts += sum([len(proposal.tokens) > 1 for proposal in proposals])
        self._draft_tokens += sum([len(proposal.tokens) for proposal in proposals]) - len(proposals)
        self._accepted_tokens += sum(taken) - (len(taken) - taken.count(0))

    def note_memory(self, drafter: Drafter) -> None:
        self._peak_bytes = max(self._peak_bytes, self._device_bytes(drafter))

    def stats(self, drafter: Drafter) -> Stats:
        cache = self._executor.cache
        chunks = cache.chunks
        draft_copy = cache.draft_copy
        layout = self._executor.shape.layout
        snapshots = sum(each.cache.snapshots.host_bytes for each in (self._executor, *drafter.executors))
        return Stats(
            output_tokens=self._output_tokens,
            rounds=self._rounds,
            accept_length=self._decoded_tokens / max(self._request_rounds, 1),
            drafts=self._drafts,
            draft_tokens=self._draft_tokens,
            accepted_tokens=self._accepted_tokens,
            streamed_bytes=self._streamed_bytes,
            prefill_streamed_bytes=self._prefill_streamed_bytes,
            prefill_tokens=self._prefill_tokens,
            preemptions=self._scheduler.preemptions - self._earlier_preemptions,
            draft_outages=drafter.counts().get("outages", 0),
            draft_messages_dropped=drafter.counts().get("dropped", 0),
            device_kv_used_bytes=self._device_bytes(drafter),
            peak_device_kv_bytes=self._peak_bytes,
            host_kv_used_bytes=(chunks.host_bytes - chunks.unused_host_bytes) * layout.devices.count,
            host_kv_cached_bytes=(chunks.unused_host_bytes + snapshots) * layout.devices.count,
            draft_copy_bytes=draft_copy.tokens * layout.token_bytes if draft_copy else 0,
            state_bytes=cache.slots.used * self._executor.shape.state_bytes,
            snapshot_bytes=snapshots * layout.devices.count,
            **self._disk_stats(),
        )

    def _disk_stats(self) -> dict[str, int]:
        if self._disk is None:
            return {}
        now = self._disk.counters()
        totals = {name: total - self._earlier_disk[name] for name, total in self._disk_totals().items()}
        return totals | {"disk_kv_used_bytes": now.used_bytes, "disk_kv_capacity_bytes": now.max_bytes}

    def _disk_totals(self) -> dict[str, int]:
        """Since the engine started."""
        tier = self._executor.tier
        if self._disk is None or tier is None:
            return {}
        counters = self._disk.counters()
        return {
            "disk_restored_tokens": tier.restored_tokens,
            "disk_read_bytes": counters.read_bytes,
            "disk_written_bytes": counters.written_bytes,
            "disk_failed_reads": counters.failed_reads,
            "disk_dropped_writes": counters.dropped_writes + tier.lost_records,
        }

    def _device_bytes(self, drafter: Drafter) -> int:
        return self._executor.used_bytes + drafter.device_kv_bytes
