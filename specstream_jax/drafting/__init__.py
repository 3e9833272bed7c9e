"""Drafters: whatever proposes tokens for the target to verify."""

from specstream_jax.drafting.draft_model import ModelDrafter
from specstream_jax.drafting.drafter import Drafter, Guesser, Outcome
from specstream_jax.drafting.function import FunctionDrafter
from specstream_jax.drafting.self_drafting import SelfDrafter
from specstream_jax.drafting.small_model import SmallModel
from specstream_jax.drafting.streams import StreamDrafter
from specstream_jax.drafting.suffix import SuffixDrafter

__all__ = [
    "Drafter",
    "FunctionDrafter",
    "Guesser",
    "ModelDrafter",
    "Outcome",
    "SelfDrafter",
    "SmallModel",
    "StreamDrafter",
    "SuffixDrafter",
]
