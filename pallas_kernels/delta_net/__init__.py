"""Gated DeltaNet's convolution and recurrence, over a ragged pass of several requests."""

from pallas_kernels.delta_net.commit import Commit
from pallas_kernels.delta_net.contract import Memory, Sizes, memory_shapes
from pallas_kernels.delta_net.planning import Segments
from pallas_kernels.delta_net.recurrence import Recurrence
from pallas_kernels.delta_net.sequence import whole_sequence

__all__ = ["Commit", "Memory", "Recurrence", "Segments", "Sizes", "memory_shapes", "whole_sequence"]
