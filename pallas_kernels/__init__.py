"""Attention as a fold over blocks of keys and values, expert and quantised matmuls, and DeltaNet's recurrence."""

from pallas_kernels.backends import choose_backend
from pallas_kernels.contract import MERGE_FIELDS, Backend, Heads, Source, Tiling, TreeMask
from pallas_kernels.cpu_sums import CPU_SUM_OPTIONS, MOST_SUMS, joint_sums, multiplies_bfloat16
from pallas_kernels.groups import sort_into_tiles
from pallas_kernels.precision import exact_precision
from pallas_kernels.state import SoftmaxState, state_shapes
from pallas_kernels.work_list import Splits, tree_intervals, work_shape

__all__ = [
    "CPU_SUM_OPTIONS",
    "MERGE_FIELDS",
    "MOST_SUMS",
    "Backend",
    "Heads",
    "SoftmaxState",
    "Source",
    "Splits",
    "Tiling",
    "TreeMask",
    "choose_backend",
    "exact_precision",
    "joint_sums",
    "multiplies_bfloat16",
    "sort_into_tiles",
    "state_shapes",
    "tree_intervals",
    "work_shape",
]
