"""The few shapes for which programs exist. Everything else about a round is data."""

from dataclasses import dataclass

from offload import KVLayout
from pallas_kernels import Backend, Tiling
from specstream_jax.models import ShardedConfig

FEWEST_ROWS = 2  # XLA's CPU backend multiplies a single row many times slower than two
FEWEST_PREFILL_ROWS = 32  # spares the compiler the small buckets, which are no faster
LOGIT_TILE = 32  # most rows of logits that exist at once


def bucket(rows: int, fewest: int = FEWEST_ROWS) -> int:
    return max(fewest, 1 << (rows - 1).bit_length())


def buckets(most_rows: int) -> list[int]:
    return [1 << power for power in range(FEWEST_ROWS.bit_length() - 1, most_rows.bit_length())]


@dataclass(frozen=True)
class RunnerShape:
    """All that is fixed when a model is loaded."""

    model: ShardedConfig
    backend: Backend
    layout: KVLayout
    pool_pages: int
    staging_slots: int  # zero where nothing is ever offloaded
    max_rows: int  # of one pass, and so of the frontier
    max_segments: int  # requests in one pass

    @property
    def frontier_pages(self) -> int:
        return self.layout.pages_for(self.max_rows)

    def logit_tile(self, rows: int) -> int:
        """Rows of logits in one call. Of all the streams in a pass, only those of an accepted node need any."""
        per_node = self.model.rows_per_node
        return min(rows, LOGIT_TILE, bucket(max(rows // per_node, per_node - 1)))

    def tiling(self, rows: int) -> Tiling:
        return self.backend.tiling(rows, self.model.group, min(rows, self.max_segments))

    def table_pages(self, rows: int, pages_in_one: int = 1) -> int:
        """Requests may share pages, so together they can list more of them than the pool has."""
        most = min(self.pool_pages * pages_in_one, self.layout.pages_for(self.model.max_context))
        return min(rows, self.max_segments) * most
