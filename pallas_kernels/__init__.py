"""Attention as a fold over blocks of keys and values, and the grouped matmul of experts. Arrays in, arrays out."""

from pallas_kernels.backends import choose_backend
from pallas_kernels.contract import Backend, Source, Tiling, TreeMask
from pallas_kernels.cpu_sums import CPU_SUM_OPTIONS, MOST_SUMS, joint_sums
from pallas_kernels.groups import sort_into_tiles
from pallas_kernels.state import SoftmaxState, empty_state, finish, merge
from pallas_kernels.work_list import plan_work, tree_intervals, work_shape

__all__ = [
    "CPU_SUM_OPTIONS",
    "MOST_SUMS",
    "Backend",
    "SoftmaxState",
    "Source",
    "Tiling",
    "TreeMask",
    "choose_backend",
    "empty_state",
    "finish",
    "joint_sums",
    "merge",
    "plan_work",
    "sort_into_tiles",
    "tree_intervals",
    "work_shape",
]
