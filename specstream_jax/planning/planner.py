"""Predicts what fits on a GPU from the engine's own memory plan, and bounds its speed from the data sheet."""

import bisect
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from pallas_kernels.runtime import AXIS, Devices
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.engine.assembly import sharded_configs
from specstream_jax.engine.memory import MemoryPlan, plan_memory
from specstream_jax.engine.opening import read_configs
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.planning.hardware import Gpu

# Assumed where the user says nothing. The report names each assumption.
HOST_KV_BYTES, REQUEST_TOKENS, DRAFT_ACCEPT_LENGTH, STREAM_ACCEPT_LENGTH = 64 << 30, 32768, 3.0, 2.0


@dataclass(frozen=True)
class Prediction:
    """For requests of equal length that share no prefix. Bytes and work are those of one GPU."""

    memory: MemoryPlan
    gpu: Gpu
    request_tokens: int
    accept_length: float

    @property
    def longest_context(self) -> int:
        return min(self.memory.longest_request, self.memory.target.model.max_context)

    @property
    def most_requests(self) -> int:
        """That run at once; more wait in the queue."""
        several = range(2, self.memory.limits.max_requests + 1)
        return 1 + bisect.bisect(several, False, key=lambda requests: not self._admits(requests))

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

    def host_bytes(self, requests: int, tokens: int | None = None) -> int:
        """The history that is in host memory, and so crosses each GPU's link in every round."""
        tokens, target = self.request_tokens if tokens is None else tokens, self.memory.target
        layout = target.layout
        chunks = min(requests * self._offloadable(tokens), self.memory.tiering.packed_host_chunks(layout))
        if not self.memory.tiering.eager:
            excess_pages = max(0, requests * layout.pages_for(tokens) - target.pool_pages)
            chunks = min(chunks, -(-excess_pages // layout.chunk_pages))
        return chunks * layout.offloaded_bytes

    def link_bound(self, requests: int) -> float | None:
        """Output tokens a second if the link never idles; None if nothing crosses it."""
        moved = self.host_bytes(requests)
        return requests * self.accept_length * self.gpu.link * 1e9 / moved if moved else None

    def gpu_bound(self, requests: int) -> float:
        """Output tokens a second if a round verifies only nodes that it accepts, and the GPU runs at its peak."""
        seconds = self._pass_seconds(self.memory.target, requests, self.accept_length, self.request_tokens)
        if draft := self.memory.draft:
            pool = draft.pool_pages * draft.layout.page_tokens
            seen = min(self.request_tokens, draft.model.max_context, pool // requests)
            seconds += (self.accept_length - 1) * self._pass_seconds(draft, requests, 1, seen)
        return requests * self.accept_length / seconds

    @property
    def first_token_seconds(self) -> float:
        """At least, for one request alone. Every chunk of the prompt streams what is offloaded again."""
        seconds, step = 0.0, self.memory.limits.prefill_chunk_tokens
        for start in range(0, self.request_tokens, step):
            rows = min(step, self.request_tokens - start)
            computing = self._pass_seconds(self.memory.target, 1, rows, start + rows / 2)
            seconds += max(computing, self.host_bytes(1, start) / (self.gpu.link * 1e9))
        return seconds

    def _offloadable(self, tokens: int) -> int:
        return max(0, tokens - 1 - self.memory.tiering.tail_tokens) // self.memory.target.layout.chunk_tokens

    def _admits(self, requests: int) -> bool:
        """The scheduler's rule of admission, for equal requests."""
        layout = self.memory.target.layout
        tiering = self.memory.tiering
        limits = self.memory.limits
        tokens = self.request_tokens
        pages = requests * layout.pages_for(tokens)
        offloaded_chunks = min(requests * self._offloadable(tokens), tiering.packed_host_chunks(layout))
        resident_pages = pages - offloaded_chunks * layout.chunk_pages
        tail = tiering.tail_tokens + layout.chunk_tokens + limits.max_width
        tail_pages = requests * layout.pages_for(min(tokens, tail))
        if tokens > tail:
            tail_pages += layout.pages_for(limits.prefill_chunk_tokens)
        return min(pages, max(resident_pages, tail_pages)) <= self.memory.target.pool_pages

    def _pass_seconds(self, shape: ExecutorShape, requests: int, rows: float, context: float) -> float:
        """The roofline of the layers, for `rows` new tokens of each request, which attend to `context` tokens."""
        model, config = shape.model, shape.model.config
        attention = 2 * config.hidden_size * config.head_dim * model.kv_heads * (model.group + 1)
        mlp = 3 * config.hidden_size * model.intermediate_size
        experts, used = (config.experts.count, config.experts.per_token) if config.experts else (1, 1)
        touched = experts * (1 - (1 - used / experts) ** (requests * rows))  # if rows pick their experts at random
        weights_read = config.layers * (attention + touched * mlp) * jnp.dtype(model.dtype).itemsize
        read = weights_read + requests * context * shape.layout.token_bytes
        scores = 2 * context * model.kv_heads * model.group * config.head_dim
        flops = 2 * requests * rows * config.layers * (attention + used * mlp + scores)
        return max(read / (self.gpu.bandwidth * 1e9), flops / (self.gpu.tflops * 1e12))


def predict(
    options: Options, gpu: Gpu, request_tokens: int | None = None, accept_length: float | None = None
) -> Prediction:
    """Reads configs alone, and starts no device."""
    target, draft = read_configs(options)
    devices = Devices(AbstractMesh((options.tensor_parallel,), (AXIS,)), "gpu", gpu.capability)
    host = HOST_KV_BYTES if options.host_kv_bytes is None else options.host_kv_bytes
    free = int(gpu.memory * options.gpu_memory_utilization)
    memory = plan_memory(options, *sharded_configs(options, target, draft, devices), free, host)

    max_context, width = memory.target.model.max_context, memory.limits.max_width
    longest = min(max_context, memory.longest_request)
    tokens = (
        min(REQUEST_TOKENS, longest) if request_tokens is None else checks.integer("request_tokens", request_tokens, 1)
    )
    if tokens > longest:
        remedy = "max_context, with rope_scaling if need be" if tokens > max_context else "host_kv_bytes"
        raise ValueError(
            f"request_tokens={tokens} is past the longest context, {longest}. Lower it, or raise {remedy}."
        )
    if accept_length is None:
        drafts = draft or options.placement != "inline"
        accept_length = min(DRAFT_ACCEPT_LENGTH if drafts else STREAM_ACCEPT_LENGTH if target.streams else 1, width)
    elif checks.number("accept_length", accept_length, 1) > width:
        raise ValueError(
            f"accept_length={accept_length:g} is more than the {width} that a round can commit. "
            f"Lower it, or {'choose a drafter' if options.drafter == 'none' else 'raise widths'}."
        )
    return Prediction(memory, gpu, tokens, accept_length)
