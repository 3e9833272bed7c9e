"""The programs that the checks run where there is no GPU."""

import dataclasses

from pallas_kernels.blocks import PREFILL_ROWS
from specstream_jax.executor.program_set import GPU

# A GPU's path through the engine, in one bucket that a CPU can afford.
SMALL = dataclasses.replace(GPU.ending_at(32), buckets=(32,), quantised_buckets=(32,), timed_buckets=(32,))

# The same, and the smallest bucket of a prefill.
WITH_PREFILL = dataclasses.replace(SMALL, buckets=(32, PREFILL_ROWS), streamed_buckets=(32, PREFILL_ROWS))
