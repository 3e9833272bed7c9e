"""Exact speculative decoding with the KV history streamed from host memory."""

from specstream_jax.api.flax_model import load_model
from specstream_jax.api.llm import LLM
from specstream_jax.core.results import Delta, Result, Stats
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.core.trace import Round, Trace
from specstream_jax.core.version import __version__ as __version__
from specstream_jax.training.from_python import train_streams

__all__ = ["LLM", "Delta", "Result", "Round", "SamplingParams", "Stats", "Trace", "load_model", "train_streams"]
