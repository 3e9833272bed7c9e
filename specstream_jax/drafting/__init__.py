"""Drafters, which propose tokens for the target to verify, and the choice of how many."""

from specstream_jax.drafting.draft_model import DraftModel
from specstream_jax.drafting.drafter import Drafter, Proposer
from specstream_jax.drafting.function import FunctionDrafter
from specstream_jax.drafting.model_drafter import ModelDrafter
from specstream_jax.drafting.mtp_head import MtpHead
from specstream_jax.drafting.self_drafting import SelfDrafter
from specstream_jax.drafting.streams import StreamDrafter
from specstream_jax.drafting.suffix import SuffixDrafter

__all__ = [
    "DraftModel",
    "Drafter",
    "FunctionDrafter",
    "ModelDrafter",
    "MtpHead",
    "Proposer",
    "SelfDrafter",
    "StreamDrafter",
    "SuffixDrafter",
]
