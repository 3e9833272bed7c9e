"""Exact speculative decoding with the KV history streamed from host memory."""

from specstream_jax.api.llm import LLM
from specstream_jax.core.results import Delta, Result, Stats
from specstream_jax.core.sampling_params import SamplingParams

__version__ = "0.1.0"

__all__ = ["LLM", "Delta", "Result", "SamplingParams", "Stats"]
