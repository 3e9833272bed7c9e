"""Gated DeltaNet's convolution and recurrence, over a ragged pass of several requests."""

from pallas_kernels.delta_net.commit import Commit
from pallas_kernels.delta_net.contract import Memory, Sizes, memory_shapes
from pallas_kernels.delta_net.planning import Segments
from pallas_kernels.delta_net.recurrence import Recurrence

__all__ = ["Commit", "Memory", "Recurrence", "Segments", "Sizes", "memory_shapes"]
