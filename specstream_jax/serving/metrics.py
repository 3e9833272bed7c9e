"""Prometheus metrics, under vLLM's names where it has one. The engine's thread writes them after each round."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specstream_jax.core.request import Request
from specstream_jax.core.results import Stats

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine

CONTENT_TYPE = "text/plain; version=0.0.4"

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000, 2500]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "request_queue_time_seconds": "From arrival to the first round.",
    "request_prefill_time_seconds": "From the first round to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between a request's rounds, each of which may give several tokens.",
    "request_time_per_output_token_seconds": "A request's decoding time for each token after the first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in an output.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, computed or reused.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
}
_ENDINGS = ("stop", "length", "abort", "error")
_TOTALS = {  # each with its field of Stats
    "vllm:generation_tokens": ("output_tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Requests sent back to the queue for lack of memory."),
    "vllm:spec_decode_num_drafts": ("drafts", "Proposals verified: one for each request and round with drafts."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens proposed."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Proposed tokens that were accepted."),
    "specstream:streamed_bytes": ("streamed_bytes", "KV moved from host to devices while decoding."),
    "specstream:prefill_streamed_bytes": ("prefill_streamed_bytes", "KV moved from host to devices in prefill."),
}
_DISK_GAUGES = {  # each with its field of DiskCounters
    "specstream:disk_kv_used_bytes": ("used_bytes", "KV in disk_kv_dir, of all models and processes."),
    "specstream:disk_kv_capacity_bytes": ("max_bytes", "Room for KV there."),
    "specstream:disk_queued_bytes": ("queued_bytes", "KV that waits to be written."),
}
_DISK_TOTALS = {
    "specstream:disk_read_bytes": ("read_bytes", "KV read from disk."),
    "specstream:disk_written_bytes": ("written_bytes", "KV written to disk."),
    "specstream:disk_failed_reads": ("failed_reads", "Files that were damaged, missing or slow."),
    "specstream:disk_dropped_writes": ("dropped_writes", "Files that were not stored, as on a full disk."),
    "specstream:disk_evictions": ("evictions", "Files deleted to stay under the cap."),
}


@dataclass
class Timeline:
    arrival: float
    first_round: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    tokens: int = 0


class Status(NamedTuple):
    """The server at one moment. Counts of tokens are since its start."""

    time: float
    stats: Stats
    running: int
    waiting: int
    device_share: float  # of the KV pages
    host_capacity: int
    prompt_tokens: int
    cached_tokens: int
    long_prompts: dict[int, tuple[int, int]]  # those being read, by the request's id(): tokens done, and in all


class Metrics:
    def __init__(self, llm_engine: "LLMEngine", model: str) -> None:
        self._engine = llm_engine.engine
        self._plan = llm_engine.plan
        self._model = model
        self.held_back = 0  # requests that wait outside the engine's queue
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._idle = self._stats = self._engine.stats()
        self._registry = CollectorRegistry()
        self._registry.register(self)  # type: ignore[arg-type]
        ProcessCollector(registry=self._registry)

        def define(kind: Any, name: str, description: str, *labels: str, **more: Any) -> Any:
            return kind(f"vllm:{name}", description, ["model_name", *labels], registry=self._registry, **more)

        self._histograms = {
            name: define(Histogram, name, text, buckets=_TOKENS if name.endswith("tokens") else _SECONDS).labels(model)
            for name, text in _HISTOGRAMS.items()
        }
        self._counters = {name: define(Counter, name, text).labels(model) for name, text in _COUNTERS.items()}
        self._ended = define(Counter, "request_success", "Requests that have ended, by reason.", "finished_reason")
        for reason in _ENDINGS:  # a series that first appears at 1 shows no increase
            self._ended.labels(model, reason)
        refused = define(Counter, "admission_rejections", "Calls answered with 429.", "reason")
        self._refused = refused.labels(model, "queue_full")
        by_depth = define(Counter, "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by depth.", "position")
        self._by_depth = [by_depth.labels(model, depth) for depth in range(self._plan.limits.max_width - 1)]

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def ended(self, reason: str) -> None:
        self._ended.labels(self._model, reason).inc()

    def refused(self) -> None:
        self._refused.inc()

    def record(self, start: float, requests: Sequence[tuple[Request, Timeline]]) -> None:
        """Takes in the round that began at `start`."""
        self._stats = self._engine.stats()
        now = time.perf_counter()
        for request, timeline in requests:
            timeline.first_round = timeline.first_round or start
            new = request.output_length - timeline.tokens
            if new or request.finish_reason:  # one that only scores its prompt ends with no token
                if timeline.tokens:
                    self._histograms["inter_token_latency_seconds"].observe(now - timeline.last_token)
                else:
                    timeline.first_token = now
                    self._prefilled(request, timeline)
                timeline.last_token = now
                timeline.tokens = request.output_length
            for counter in self._by_depth[: max(new - 1, 0)]:
                counter.inc()
            if request.done:
                self._finished(request, timeline)

    def status(self) -> Status:
        """Any thread may ask."""
        scheduler = self._engine.scheduler
        running = scheduler.running.copy()
        fixed = self._idle.device_kv_used_bytes
        return Status(
            time=time.perf_counter(),
            stats=self._stats,
            running=len(running),
            waiting=len(scheduler.waiting) + self.held_back,
            device_share=(self._stats.device_kv_used_bytes - fixed) / (self._plan.device_kv_bytes - fixed),
            host_capacity=self._plan.host_kv_bytes + self._plan.host_snapshot_bytes,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            long_prompts={
                id(request): (state.history.length, len(request.tokens))
                for request, state in running.items()
                if state.prefilling and len(request.tokens) > scheduler.limits.prefill_chunk_tokens
            },
        )

    def collect(self) -> Iterator[Metric]:
        """What is read off the engine at each scrape. Prometheus's registry calls this."""
        now = self.status()
        stats = now.stats
        state_capacity = self._plan.limits.max_requests * self._plan.target.state_bytes
        gauges = {
            "vllm:num_requests_running": (now.running, "Requests that hold KV."),
            "vllm:num_requests_waiting": (now.waiting, "Requests in the queue."),
            "vllm:kv_cache_usage_perc": (now.device_share, "Share of the device's KV pages in use; 1 is all."),
            "specstream:device_kv_used_bytes": (stats.device_kv_used_bytes, "KV on each device, with its buffers."),
            "specstream:device_kv_capacity_bytes": (self._plan.device_kv_bytes, "Room for KV on each device."),
            "specstream:host_kv_used_bytes": (stats.host_kv_used_bytes, "Running requests' KV in host memory."),
            "specstream:host_kv_cached_bytes": (stats.host_kv_cached_bytes, "Host KV kept for later requests."),
            "specstream:host_kv_capacity_bytes": (now.host_capacity, "Room for KV and snapshots in host memory."),
            "specstream:state_used_bytes": (stats.state_bytes, "Running requests' recurrent state on each device."),
            "specstream:state_capacity_bytes": (state_capacity, "Room for recurrent state on each device."),
            "specstream:snapshot_bytes": (stats.snapshot_bytes, "Of the cached host KV, snapshots of that state."),
            "specstream:width": (self._engine.widths.width, "Tokens verified for each request and round."),
        }
        totals = {name: (getattr(stats, field), text) for name, (field, text) in _TOTALS.items()}
        if self._engine.disk and (tier := self._engine.executor.tier):
            disk = self._engine.disk.counters()  # now, since writes go on after the last round
            disk = disk._replace(dropped_writes=disk.dropped_writes + tier.lost_records)
            totals["specstream:disk_restored_tokens"] = (tier.restored_tokens, "Prompt tokens whose KV came from disk.")
            gauges |= {name: (getattr(disk, field), text) for name, (field, text) in _DISK_GAUGES.items()}
            totals |= {name: (getattr(disk, field), text) for name, (field, text) in _DISK_TOTALS.items()}
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, totals)):
            for name, (value, text) in values.items():
                family: Any = kind(name, text, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family

    def _prefilled(self, request: Request, timeline: Timeline) -> None:
        self._prompt_tokens += request.prompt_length
        self._cached_tokens += request.cached_tokens
        self._counters["prompt_tokens"].inc(request.prompt_length)
        self._counters["prefix_cache_queries"].inc(request.prompt_length)
        self._counters["prefix_cache_hits"].inc(request.cached_tokens)
        self._observe(
            request_queue_time_seconds=timeline.first_round - timeline.arrival,
            request_prefill_time_seconds=timeline.first_token - timeline.first_round,
            time_to_first_token_seconds=timeline.first_token - timeline.arrival,
        )

    def _finished(self, request: Request, timeline: Timeline) -> None:
        self.ended(request.finish_reason or "error")
        if request.finish_reason:
            decoding = timeline.last_token - timeline.first_token
            self._observe(
                request_decode_time_seconds=decoding,
                request_time_per_output_token_seconds=decoding / max(timeline.tokens - 1, 1),
                e2e_request_latency_seconds=timeline.last_token - timeline.arrival,
                request_prompt_tokens=request.prompt_length,
                request_generation_tokens=timeline.tokens,
            )

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
