"""The programs at the two ends of the decoder, which serve every bucket: the embedding and the head."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import CPU_SUM_OPTIONS
from pallas_kernels.runtime import Program, Spec
from specstream_jax.executor.halves import HiddenBuffer, Layer
from specstream_jax.executor.sampler_programs import Tokens, looked_up, sampled_spec
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.models import Vocabulary, shared_specs

PADDING_TOKEN = 1 << 30  # past any table, so that padding reads nothing of one in host memory


@functools.cache
def embedding_program(shape: ExecutorShape) -> Program:
    def embed(shared: Layer, tokens: Int[Array, "max_tokens"], sampled: Tokens) -> HiddenBuffer:
        return Vocabulary(shape.model, shared).embed(looked_up(tokens, sampled))

    devices = shape.model.devices
    tokens = devices.spec((shape.max_tokens,), jnp.int32)
    arguments = (shared_specs(shape.model), tokens, sampled_spec(devices, shape.program_set))
    return Program("embedding", devices, embed, arguments, hidden_spec(shape))


@functools.cache
def head_program(shape: ExecutorShape, rows: int, vocab_size: int) -> Program:
    """Gives the sampler's tiles. They are cut or padded to `vocab_size`, so that a draft's fit its target's sampler."""
    tile_rows = shape.program_set.sampler_rows

    def head(shared: Layer, hidden: HiddenBuffer, chosen: Int[Array, "rows"]) -> list[Float[Array, "tile vocab"]]:
        logits = Vocabulary(shape.model, shared).logits(hidden[chosen])[:, :vocab_size]
        padding = ((0, 0), (0, vocab_size - logits.shape[1]))
        return jnp.split(jnp.pad(logits, padding, constant_values=-jnp.inf), rows // tile_rows)

    devices = shape.model.devices
    arguments = (shared_specs(shape.model), hidden_spec(shape), devices.spec((rows,), jnp.int32))
    tiles = [devices.spec((tile_rows, vocab_size), jnp.float32)] * (rows // tile_rows)
    return Program(f"head for {rows} rows", devices, head, arguments, tiles, cpu_options=CPU_SUM_OPTIONS)


def hidden_spec(shape: ExecutorShape) -> Spec:
    return shape.model.devices.spec((shape.max_tokens, shape.model.config.hidden_size), jnp.float32)
