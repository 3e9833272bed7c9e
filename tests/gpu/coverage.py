"""How much of a GPU the fold keeps busy."""

import numpy as np

from pallas_kernels import plan_work
from specstream_jax.executor.shapes import bucket


def busy_blocks(backend, rows, group, kv_heads, tokens=8192):
    """The thread blocks that have keys to fold, when one request of so many rows reads a transfer batch."""
    tiling = backend.tiling(bucket(rows), group, segments=1)
    starts = np.arange(0, rows, tiling.query_rows)
    blocks = np.column_stack([starts, np.minimum(tiling.query_rows, rows - starts)])
    work = plan_work(blocks, np.tile([0, tokens], (len(blocks), 1, 1)), tiling, page_tokens=64)
    return kv_heads * int((work[:, -1] > work[:, -2]).sum())
