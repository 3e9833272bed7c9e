"""How much of a GPU the fold keeps busy."""

import numpy as np

from pallas_kernels import plan_work

KINDS = ("resident", "streamed", "quantised")
# The smallest streamed bucket is wide, and splitting its keys for fewer tokens would multiply the softmax state.
MOST_UNDERFILLED_STREAMED_TOKENS = 32


def busy_blocks(shape, kind, tokens, keys=8192):
    """The thread blocks that have keys to fold, when one request of so many tokens reads a transfer batch's worth."""
    bucket = shape.quantised_pass(tokens) if kind == "quantised" else shape.exact_pass(tokens, kind == "streamed")
    tiling = bucket.tiling
    starts = np.arange(0, tokens, tiling.query_rows)
    blocks = np.column_stack([starts, np.minimum(tiling.query_rows, tokens - starts)])
    spans = np.tile([0, keys], (len(blocks), 1, 1))
    work = plan_work(blocks, spans, tiling, shape.layout.page_tokens)
    return shape.model.kv_heads * int((work[:, -1] > work[:, -2]).sum())


def most_tokens(shape, kind):
    return shape.program_set.quantised_buckets[-1] if kind == "quantised" else shape.max_tokens
