"""The few shapes for which programs exist. Everything else about a round is data."""

from dataclasses import dataclass

from offload import KVLayout, staging_bytes
from pallas_kernels import Backend, Tiling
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

    @property
    def max_tokens(self) -> int:
        """Of one pass, and so the rows of the frontier."""
        return self.program_set.max_tokens

    @property
    def frontier_pages(self) -> int:
        return self.layout.pages_for(self.max_tokens)

    @property
    def fixed_kv_bytes(self) -> int:
        """What is on each device however few pages are in use: the frontier and staging."""
        return self.frontier_pages * self.layout.page_bytes + staging_bytes(self.layout, self.staging_slots)

    @property
    def kv_bytes(self) -> int:
        return self.fixed_kv_bytes + self.pool_pages * self.layout.page_bytes

    def exact_buckets(self, streamed: bool) -> Buckets:
        return self.program_set.streamed_buckets if streamed else self.program_set.buckets

    def exact_pass(self, tokens: int, streamed: bool = False) -> "PassShape":
        return self._pass(tokens, self.exact_buckets(streamed))

    def quantised_pass(self, tokens: int) -> "PassShape":
        return self._pass(tokens, self.program_set.quantised_buckets)

    def _pass(self, tokens: int, buckets: Buckets) -> "PassShape":
        num_tokens = bucket_for(tokens, buckets)
        previous = max((size for size in buckets if size < num_tokens), default=0)
        # Keys are split for the smallest request that the bucket gets, as far as the softmax state stays small.
        fewest = max(previous, num_tokens // 8) + 1
        tiling = self.backend.tiling(num_tokens, self.model.group, min(num_tokens, self.max_requests), fewest)
        return PassShape(self, num_tokens, tiling)


@dataclass(frozen=True)
class PassShape:
    executor: ExecutorShape
    num_tokens: int  # padding included
    tiling: Tiling

    def table_pages(self, pages_in_one: int = 1) -> int:
        """Requests may share pages, so together they can list more of them than the pool has."""
        shape = self.executor
        longest = min(shape.pool_pages * pages_in_one, shape.layout.pages_for(shape.model.max_context))
        return min(self.num_tokens, shape.max_requests) * longest
