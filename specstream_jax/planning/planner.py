"""Predicts what fits on a GPU from the engine's own memory plan, and bounds its speed from the data sheet."""

import bisect
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from offload.draft_copy.sizing import MEASURED_WIDTH, Division
from pallas_kernels.runtime import AXIS, Devices
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.engine.assembly import sharded_configs
from specstream_jax.engine.memory import MemoryPlan, plan_memory
from specstream_jax.engine.opening import read_configs
from specstream_jax.planning.hardware import DISK_BANDWIDTH, Gpu
from specstream_jax.planning.occupancy import Occupancy
from specstream_jax.planning.roofline import Roofline

# Assumed where the user says nothing. The report names each assumption.
HOST_KV_BYTES = 64 << 30
REQUEST_TOKENS = 32768
DRAFT_ACCEPT_LENGTH = 3.0
STREAM_ACCEPT_LENGTH = 2.0

REMEDIES = {  # for each limit of the context
    "max_context": "raise max_context, with rope_scaling if need be",
    "host_kv": "raise host_kv_bytes",
    "device_kv": "give KV more of the GPU with gpu_memory_utilization or device_kv_bytes, or lower chunk_tokens",
}


class AcceptLengths(NamedTuple):
    usual: float
    self_drafts: bool  # whether any round is taken to
    self_drafted: float | None = None  # by default, what was measured for a draft copy of that size


class Decoding(NamedTuple):
    """A round of so many requests, and the output tokens a second that it gives by the data sheet."""

    requests: int
    copy_share: float | None  # of the offloaded history's bytes. None if they do not draft for themselves
    accept_length: float
    streamed_bytes: int  # to each GPU
    link_bound: float | None  # if the link never idles; None if nothing crosses it
    gpu_bound: float  # if only nodes that are accepted are verified, and the GPU runs at its peak
    predicted: float  # if the whole proposal is drafted, and then verified while the link runs


@dataclass(frozen=True)
class Prediction:
    """For requests of equal length that share no prefix. Bytes and work are those of one GPU."""

    options: Options
    memory: MemoryPlan
    gpu: Gpu
    request_tokens: int
    accept_lengths: AcceptLengths
    disk_bandwidth: float = DISK_BANDWIDTH  # in GB/s, for all GPUs together

    @property
    def longest_context(self) -> int:
        return self.memory.longest_context

    @property
    def host_tokens(self) -> int:
        """If every chunk packs, as in all that is predicted here. The plan's own figure is for when none does."""
        layout = self.memory.target.layout
        return self.memory.tiering.packed_host_chunks(layout) * layout.chunk_tokens

    @property
    def most_requests(self) -> int:
        """That run at once; more wait in the queue."""
        several = range(2, self.memory.limits.max_requests + 1)
        return 1 + bisect.bisect(several, False, key=lambda requests: not self._occupancy(requests).admitted)

    @property
    def requests_limit(self) -> str:
        """What keeps one more from running."""
        most = self.most_requests
        if most == self.memory.limits.max_requests:
            return "max_num_seqs" if most == self.options.most_requests else "state"
        return "kv" if self._occupancy(most + 1).tails_fit else "tails"

    @property
    def first_offloading(self) -> int | None:
        """The fewest requests with which any history is in host memory."""
        counts = range(1, self.most_requests + 1)
        resident = bisect.bisect(counts, 0, key=self.host_bytes)
        return resident + 1 if resident < len(counts) else None

    @property
    def whole_drafts(self) -> int | None:
        """How many requests the draft model can see whole. It cannot offload, and sees the others through a window."""
        if (draft := self.memory.draft) is None:
            return None
        fits = self.request_tokens <= draft.model.max_context
        return fits * draft.pool_pages // draft.layout.pages_for(self.request_tokens)

    @functools.cached_property
    def self_drafting_tokens(self) -> int | None:
        """Up to which a lone request has room for a draft copy of all that it offloads. None if none is ever made."""
        if not self.memory.target.copy:
            return None
        # The room shrinks with each page and returns with each chunk that leaves, so the first failure is searched for.
        page_tokens = self.memory.target.layout.page_tokens
        for tokens in range(page_tokens, self.longest_context + page_tokens, page_tokens):
            if not Occupancy(self.memory, 1, min(tokens, self.longest_context)).holds_whole_copy:
                return tokens - page_tokens
        return self.longest_context

    @property
    def first_token_seconds(self) -> float:
        """At least, for one request alone. Every chunk of the prompt streams what is offloaded again."""
        seconds = 0.0
        step = self.memory.limits.prefill_chunk_tokens
        for start in range(0, self.request_tokens, step):
            rows = min(step, self.request_tokens - start)
            computing = self._target.seconds(1, rows, start + rows / 2)
            streamed = Occupancy(self.memory, 1, start).offloaded_chunks * self.memory.target.layout.offloaded_bytes
            seconds += max(computing, streamed / (self.gpu.link * 1e9))
        return seconds

    @property
    def disk_bytes(self) -> int:
        """Of one request, for all GPUs: its KV, a draft's or a head's, and one snapshot of each hybrid."""
        size = 0
        for shape in self.memory.shapes:
            layout = shape.layout
            tokens = min(self.request_tokens, shape.model.max_context)
            size += tokens * layout.offloaded_bytes // layout.chunk_tokens + shape.state_bytes
        return size * self.options.tensor_parallel

    @property
    def restore_seconds(self) -> float:
        """At least. The disk and the links work at the same time."""
        bandwidth = min(self.disk_bandwidth, self.gpu.link * self.options.tensor_parallel)
        return self.disk_bytes / (bandwidth * 1e9)

    def host_bytes(self, requests: int) -> int:
        """The history that is in host memory while there is no draft copy."""
        return self._occupancy(requests).offloaded_chunks * self.memory.target.layout.offloaded_bytes

    def decoding(self, requests: int) -> Decoding:
        """With the draft copy that fits, unless the engine may do without it and that is faster."""
        occupancy = self._occupancy(requests)
        usual = min(self.accept_lengths.usual, self._widest(requests))
        drafting = self._draft_model_seconds(requests, usual)
        plain = self._round(requests, occupancy.offloaded_chunks, usual, usual, drafting, drafting)
        division = occupancy.with_copy if self.accept_lengths.self_drafts else None
        if division is None or not self._self_drafted_widths(requests):
            return plain
        copied = self._self_drafted(requests, division)
        return copied if self.options.drafter == "self" or copied.predicted > plain.predicted else plain

    def _self_drafted(self, requests: int, division: Division) -> Decoding:
        """Each inner pass verifies the usual drafter's tokens, and reads the copy in place of what is offloaded."""
        layout = self.memory.target.layout
        usual, _, given = self.accept_lengths
        width = min(self._self_drafted_widths(requests), key=lambda width: abs(width - MEASURED_WIDTH))
        accepted = given or _at_width(division.accept_length, width)
        share = division.copy_pages / (division.streamed_chunks * layout.chunk_pages)
        offloaded = min(1, division.streamed_chunks * layout.chunk_tokens / (requests * self.request_tokens))
        inner = self._target.seconds(requests, usual, self.request_tokens, 1 - offloaded * (1 - share))
        per_token = (inner + self._draft_model_seconds(requests, usual)) / usual
        drafting = ((accepted - 1) * per_token, (width - 1) * per_token)
        return self._round(requests, division.streamed_chunks, accepted, width, *drafting)._replace(copy_share=share)

    def _self_drafted_widths(self, requests: int) -> list[int]:
        widths = self.memory.widths
        least = max(widths.self_drafted_from, self.accept_lengths.self_drafted or 0)
        return [width for width in widths.streamed if least <= width <= self._widest(requests)]

    def _widest(self, requests: int) -> int:
        """A hybrid model's proposals share the rows of the recurrence's frontier."""
        limits = self.memory.limits
        return max(1, limits.max_decoding_rows // requests) if limits.max_decoding_rows else limits.max_width

    def _round(
        self, requests: int, chunks: int, accepted: float, width: float, least_drafting: float, drafting: float
    ) -> Decoding:
        """Drafting is in seconds: for the accepted tokens alone, and for all."""
        tokens = requests * accepted
        streamed = chunks * self.memory.target.layout.offloaded_bytes
        link = streamed / (self.gpu.link * 1e9)
        commit = self._target.commit_seconds(requests, width)
        least = least_drafting + self._target.seconds(requests, accepted, self.request_tokens) + commit
        whole = drafting + max(link, self._target.seconds(requests, width, self.request_tokens)) + commit
        return Decoding(
            requests, None, accepted, streamed, tokens / link if link else None, tokens / least, tokens / whole
        )

    def _draft_model_seconds(self, requests: int, width: float) -> float:
        """To propose once for these requests, which share its pool."""
        if (draft := self.memory.draft) is None:
            return 0.0
        pool = draft.pool_pages * draft.layout.page_tokens
        seen = min(self.request_tokens, draft.model.max_context, pool // requests)
        return (width - 1) * Roofline(draft, self.gpu).seconds(requests, 1, seen)

    def _occupancy(self, requests: int) -> Occupancy:
        return Occupancy(self.memory, requests, self.request_tokens)

    @functools.cached_property
    def _target(self) -> Roofline:
        return Roofline(self.memory.target, self.gpu)


def predict(
    options: Options,
    gpu: Gpu,
    request_tokens: int | None = None,
    accept_length: float | None = None,
    disk_bandwidth: float = DISK_BANDWIDTH,
) -> Prediction:
    """Reads configs alone, and starts no device."""
    disk_bandwidth = checks.number("disk_bandwidth", disk_bandwidth, 0, above=True)
    target, draft = read_configs(options)
    devices = Devices(AbstractMesh((options.tensor_parallel,), (AXIS,)), "gpu", gpu.capability)
    host = HOST_KV_BYTES if options.host_kv_bytes is None else options.host_kv_bytes
    free = int(gpu.memory * options.gpu_memory_utilization)
    memory = plan_memory(options, *sharded_configs(options, target, draft, devices), free, host)
    tokens = _request_tokens(memory, request_tokens)
    return Prediction(options, memory, gpu, tokens, _accept_lengths(options, memory, accept_length), disk_bandwidth)


def _at_width(measured: float, width: int) -> float:
    """An accept length at another width than the measured one, if every draft has the same chance."""
    chances = np.linspace(0, 1, 1001)
    powers = chances[:, None] ** np.arange(max(width, MEASURED_WIDTH))
    return float(np.interp(measured, powers[:, :MEASURED_WIDTH].sum(1), powers[:, :width].sum(1)))


def context_limit(memory: MemoryPlan) -> str:
    """What sets the longest context. A pool that cannot hold a tail, a chunk and a prefill chunk never offloads."""
    if memory.longest_request >= memory.target.model.max_context:
        return "max_context"
    return "device_kv" if memory.host_tokens and memory.longest_request == memory.device_tokens else "host_kv"


def _request_tokens(memory: MemoryPlan, given: int | None) -> int:
    max_context = memory.target.model.max_context
    longest = memory.longest_context
    tokens = min(REQUEST_TOKENS, longest) if given is None else checks.integer("request_tokens", given, 1)
    if tokens > longest:
        limit = "max_context" if tokens > max_context else context_limit(memory)
        raise ValueError(
            f"request_tokens={tokens} is past the longest context, {longest}. Lower it, or {REMEDIES[limit]}."
        )
    return tokens


def _accept_lengths(options: Options, memory: MemoryPlan, given: float | None) -> AcceptLengths:
    """One that only self-drafting reaches holds only where that fits."""
    width = memory.limits.max_width
    self_drafts = memory.target.copy is not None
    drafts = memory.draft or options.placement != "inline"
    assumed = DRAFT_ACCEPT_LENGTH if drafts else STREAM_ACCEPT_LENGTH if memory.target.model.config.streams else 1
    if given is None:
        return AcceptLengths(min(assumed, width), self_drafts)
    if checks.number("accept_length", given, 1) > width:
        raise ValueError(
            f"accept_length={given:g} is more than the {width} that a round can commit. "
            f"Lower it, or {'choose a drafter' if options.drafter == 'none' else 'raise widths'}."
        )
    widths = memory.widths
    widest_usual = max((each for each in widths.all if each < widths.self_drafted_from), default=1)
    if self_drafts and given > widest_usual:
        return AcceptLengths(min(assumed, given), self_drafts, given)
    return AcceptLengths(given, self_drafts=False)
