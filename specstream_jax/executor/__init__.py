"""Runs a model's passes, and owns all of its device state."""

from specstream_jax.executor.clock import Clock
from specstream_jax.executor.draft_executor import DraftExecutor
from specstream_jax.executor.executor import Drafted, DraftStep, Executor, Hooks, KVView
from specstream_jax.executor.mtp_executor import MtpExecutor
from specstream_jax.executor.pending import Pending
from specstream_jax.executor.program_set import ProgramSet
from specstream_jax.executor.shapes import ExecutorShape

__all__ = [
    "Clock",
    "DraftExecutor",
    "DraftStep",
    "Drafted",
    "Executor",
    "ExecutorShape",
    "Hooks",
    "KVView",
    "MtpExecutor",
    "Pending",
    "ProgramSet",
]
