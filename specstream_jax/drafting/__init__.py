"""Drafters: whatever proposes tokens for the target to verify."""

from specstream_jax.drafting.draft_model import ModelDrafter
from specstream_jax.drafting.drafter import Drafter, Outcome, Proposer
from specstream_jax.drafting.function import FunctionDrafter
from specstream_jax.drafting.self_drafting import SelfDrafter
from specstream_jax.drafting.small_model import DraftModel
from specstream_jax.drafting.streams import StreamDrafter
from specstream_jax.drafting.suffix import SuffixDrafter

__all__ = [
    "DraftModel",
    "Drafter",
    "FunctionDrafter",
    "ModelDrafter",
    "Outcome",
    "Proposer",
    "SelfDrafter",
    "StreamDrafter",
    "SuffixDrafter",
]
