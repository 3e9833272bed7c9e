"""The programs that a multi-token-prediction head has beside those of a one-layer model."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from offload import write_tokens
from pallas_kernels import CPU_SUM_OPTIONS
from pallas_kernels.runtime import Program, Spec
from specstream_jax.executor.ends import hidden_spec
from specstream_jax.executor.halves import HiddenBuffer, Layer
from specstream_jax.executor.sampler_programs import Tokens, looked_up, sampled_spec
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.models import DecoderLayer, MtpInput, layer_specs, shared_specs

# The hidden states from which nodes start: the head's own for each row of its frontier, and then the target's tips.
Kept = Float[Array, "max_tokens+tips hidden"]
WRITE_FIELDS = 5


def tip_count(shape: ExecutorShape) -> int:
    """A request has one for its last token, and one for the last that the target has drafted for itself."""
    return 2 * shape.max_requests


def kept_spec(shape: ExecutorShape) -> Spec:
    return shape.model.devices.spec((shape.max_tokens + tip_count(shape), shape.model.config.hidden_size), jnp.float32)


def all_programs(shape: ExecutorShape) -> list[Program]:
    writes = [write_program(shape, rows) for rows in shape.program_set.commit_buckets]
    inputs = [input_program(shape, rows) for rows in shape.program_set.buckets]
    return [*writes, *inputs, keep_program(shape)]


@functools.cache
def write_program(shape: ExecutorShape, rows: int) -> Program:
    """From the target's hidden states straight to the pool. The KV of a lone layer needs no attention and no MLP."""
    model = shape.model

    def write(
        pool: Array, kept: Kept, shared: Layer, layer: Layer, target: HiddenBuffer, plan: Int[Array, "fields rows"]
    ) -> tuple[Array, Kept]:
        sources, tokens, positions, slots, tips = plan
        hidden = target[sources]
        mixed = MtpInput(model, shared)(tokens, hidden, jnp.ones(rows, jnp.bool_))
        _, kv = DecoderLayer(model, layer, shape.backend.grouped_matmul).before_attention(mixed, positions)
        return write_tokens(pool, slots, kv), _with_rows(kept, tips, hidden)

    written = (shape.layout.spec(shape.pool_pages), kept_spec(shape))
    plan = model.devices.spec((WRITE_FIELDS, rows), jnp.int32)
    arguments = (*written, shared_specs(model), layer_specs(model), hidden_spec(shape), plan)
    return Program(f"MTP KV of {rows} tokens", model.devices, write, arguments, written, (0, 1), CPU_SUM_OPTIONS)


@functools.cache
def input_program(shape: ExecutorShape, rows: int) -> Program:
    """Takes the embedding's place in a drafting pass."""
    model = shape.model

    def mix(shared: Layer, kept: Kept, plan: Int[Array, "2 rows"], sampled: Tokens) -> HiddenBuffer:
        sources, tokens = plan
        mixed = MtpInput(model, shared)(looked_up(tokens, sampled), kept[sources], sources >= shape.max_tokens)
        return jnp.pad(mixed, ((0, shape.max_tokens - rows), (0, 0)))

    plan = model.devices.spec((2, rows), jnp.int32)
    arguments = (shared_specs(model), kept_spec(shape), plan, sampled_spec(model.devices, shape.program_set))
    name = f"MTP input of {rows} tokens"
    return Program(name, model.devices, mix, arguments, hidden_spec(shape), cpu_options=CPU_SUM_OPTIONS)


@functools.cache
def keep_program(shape: ExecutorShape) -> Program:
    """Keeps a drafting pass's output for the children of its nodes."""
    devices = shape.model.devices
    arguments = (kept_spec(shape), devices.spec((shape.max_tokens,), jnp.int32), hidden_spec(shape))
    return Program("MTP hidden states", devices, _with_rows, arguments, kept_spec(shape), donate=(0,))


def _with_rows(kept: Kept, places: Int[Array, "rows"], hidden: Float[Array, "rows hidden"]) -> Kept:
    """A row whose place is negative is dropped."""
    return kept.at[places].set(hidden, mode="drop", wrap_negative_indices=False)
