"""The few shapes for which programs exist. Everything else about a round is data."""

import functools
from dataclasses import dataclass

from offload import BY_LAYER, CopyShape, KVLayout, KVStore, Offloading, Refresh, StateShape, staging_bytes
from pallas_kernels import Backend, Heads, Tiling
from specstream_jax.executor.program_set import Buckets, ProgramSet, bucket_for
from specstream_jax.models import ShardedConfig


@dataclass(frozen=True)
class ExecutorShape:
    """All that is fixed when a model is loaded."""

    model: ShardedConfig
    backend: Backend
    layout: KVLayout
    program_set: ProgramSet
    pool_pages: int
    staging_slots: int  # zero where nothing is ever offloaded
    max_requests: int  # in one pass
    offloading: Offloading = BY_LAYER
    copy: CopyShape | None = None  # of the draft copy, where the model drafts for itself
    state: StateShape | None = None  # of a hybrid model's recurrent layers

    @property
    def max_tokens(self) -> int:
        """Of one pass, and so the rows of the frontier."""
        return self.program_set.max_tokens

    @property
    def draft_rows(self) -> int:
        """The most rows that may await a commit: those of a round's proposals, and any that are held beside them."""
        return self.state.rows if self.state else self.max_tokens

    @property
    def first_draft_row(self) -> int:
        """Held rows are among the frontier's last, which are the ones that the recurrence's frontier has too."""
        return self.max_tokens - self.draft_rows

    @property
    def state_bytes(self) -> int:
        """Of one request, on each device."""
        return self.state.layout.slot_bytes if self.state else 0

    @property
    def frontier_pages(self) -> int:
        return self.layout.pages_for(self.max_tokens)

    @functools.cached_property
    def fixed_kv_bytes(self) -> int:
        """What is on each device however few pages are in use: frontier, staging, a leaving chunk, tables, states."""
        leaving = self.layout.offloaded_bytes if self.offloading.behind else 0
        tables = self.copy.table_bytes if self.copy else 0
        frontier = self.frontier_pages * self.layout.page_bytes
        states = self.state.bytes if self.state else 0
        return frontier + staging_bytes(self.layout, self.staging_slots) + leaving + tables + states

    @property
    def kv_bytes(self) -> int:
        return self.fixed_kv_bytes + self.pool_pages * self.layout.page_bytes

    def split_layers(self) -> tuple[range, range]:
        """The lower layers, and the top ones, in which speculative streams run."""
        config = self.model.config
        assert config.streams
        first = config.layers - config.streams.layers
        return range(first), range(first, config.layers)

    def exact_buckets(self, streamed: bool) -> Buckets:
        return self.program_set.streamed_buckets if streamed else self.program_set.buckets

    def exact_pass(self, tokens: int, streamed: bool = False) -> "PassShape":
        return self._passes[bucket_for(tokens, self.exact_buckets(streamed))]

    def quantised_pass(self, tokens: int, carries: bool = False) -> "PassShape":
        buckets = self.program_set.carrying_buckets if carries else self.program_set.quantised_buckets
        return self._passes[bucket_for(tokens, buckets)]

    @property
    def small_batch(self) -> int:
        """The chunks of a transfer batch that other work than a fold carries."""
        return min(self.program_set.transfer_chunks, self.staging_slots)

    def refresh(self, slots: int) -> Refresh:
        assert self.copy
        return Refresh(self.copy, self.model.group, slots, self.program_set.free_branches)

    def new_store(self) -> KVStore:
        refresh = self.refresh(self.small_batch) if self.copy else None
        return KVStore(self.layout, self.pool_pages, self.frontier_pages, self.offloading, refresh, self.state)

    @property
    def heads(self) -> Heads:
        model = self.model
        return Heads(model.kv_heads, model.group, model.config.head_dim, model.dtype)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Every round looks its programs up by this."""
        return hash((self.model, self.backend, self.layout, self.program_set, self.pool_pages, self.staging_slots))

    @functools.cached_property
    def _passes(self) -> dict[int, "PassShape"]:
        program_set = self.program_set
        sizes = {*program_set.buckets, *program_set.streamed_buckets, *program_set.quantised_buckets}
        tilings = {size: self.backend.tiling(size, self.heads, min(size, self.max_requests)) for size in sizes}
        return {size: PassShape(self, size, tiling) for size, tiling in tilings.items()}


@dataclass(frozen=True)
class PassShape:
    executor: ExecutorShape
    num_tokens: int  # padding included
    tiling: Tiling

    @property
    def small_batch(self) -> int:
        return self.executor.small_batch

    @property
    def large_batch(self) -> int:
        """Only the smallest streamed bucket has a larger one. The others compute for long enough to hide any gap."""
        return self.executor.staging_slots if self.waits_for_the_link else self.small_batch

    @property
    def waits_for_the_link(self) -> bool:
        return self.num_tokens == self.executor.program_set.streamed_buckets[0]

    @property
    def refreshes_inside(self) -> bool:
        """Whether the draft copy's refresh is a part of the programs that copy, and so overlaps the link."""
        return self.executor.program_set.fused and self.waits_for_the_link

    @property
    def table_chunks(self) -> int:
        """That the requests of a drafting pass can have offloaded."""
        shape = self.executor
        assert shape.copy
        longest = min(shape.copy.most_chunks, shape.model.max_context // shape.layout.chunk_tokens)
        return min(self.num_tokens, shape.max_requests) * longest

    @property
    def table_pages(self) -> int:
        """Requests may share pages, so together they can list more of them than the pool has."""
        shape = self.executor
        longest = min(shape.pool_pages, shape.layout.pages_for(shape.model.max_context))
        return min(self.num_tokens, shape.max_requests) * longest
