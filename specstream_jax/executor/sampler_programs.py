"""The sampler's programs. Each serves one tile of logits, whose rows start at an offset in a round's nodes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt32

from pallas_kernels.runtime import Devices, Program, Spec
from specstream_jax.core.sampling_params import MAX_LOGPROBS
from specstream_jax.executor import sampling
from specstream_jax.executor.logits_edits import edit_specs
from specstream_jax.executor.program_set import ProgramSet

FIELDS = len(sampling.Settings._fields) + 1  # of a node's settings. The last is a scripted token plus one, or zero
FLOAT_FIELDS = 4  # the leading ones

Table = UInt32[Array, "rows fields"]
Tokens = Int[Array, "capacity"]


class SamplerPrograms(NamedTuple):
    greedy: Program
    draw: Program
    process: Program
    log_probabilities: Program
    rank: Program

    @property
    def for_target(self) -> list[Program]:
        return [self.greedy, self.draw, self.process, self.log_probabilities]


def sampled_spec(devices: Devices, program_set: ProgramSet) -> Spec:
    """A round's sampled tokens, with room for a whole tile at any offset."""
    return devices.spec((program_set.max_tokens + program_set.sampler_rows,), jnp.int32)


def looked_up(tokens: Int[Array, "count"], sampled: Tokens) -> Int[Array, "count"]:
    """With each deferred token (see `core.proposal.deferred`) taken from those that were sampled."""
    return jnp.where(tokens < -1, sampled.at[-2 - tokens].get(mode="clip", wrap_negative_indices=False), tokens)


def sampler_programs(devices: Devices, vocab_size: int, program_set: ProgramSet) -> SamplerPrograms:
    search = sampling.Search(program_set.search_bits, program_set.free_branches)
    return _programs(devices, vocab_size, program_set.sampler_rows, search, sampled_spec(devices, program_set))


@functools.cache
def _programs(devices: Devices, vocab_size: int, rows: int, search: sampling.Search, tokens: Spec) -> SamplerPrograms:
    def unpacked(table: Table) -> tuple[sampling.Settings, Int[Array, "rows"]]:
        *columns, scripted = jnp.split(table, FIELDS, 1)
        floats = [lax.bitcast_convert_type(column, jnp.float32) for column in columns[:FLOAT_FIELDS]]
        return sampling.Settings(*floats, *columns[FLOAT_FIELDS:]), scripted[:, 0].astype(jnp.int32) - 1

    def choosing(choose: Callable[[sampling.Logits, sampling.Settings], Array]) -> Callable[..., Tokens]:
        def sample(logits: sampling.Logits, table: Table, offset: Array, earlier: Tokens) -> Tokens:
            settings, scripted = unpacked(table)
            chosen = choose(logits, settings)
            chosen = jnp.where((scripted >= 0) & (chosen >= 0), scripted, chosen)
            return lax.dynamic_update_slice_in_dim(earlier, chosen, offset, 0)

        return sample

    def rank(logits: sampling.Logits, table: Table) -> Any:
        return sampling.rank(logits, unpacked(table)[0], search)

    def log_probabilities(logits: sampling.Logits, sampled: Tokens, offset: Array, count: Array) -> Any:
        chosen = lax.dynamic_slice_in_dim(sampled, offset, rows)
        return sampling.log_probabilities(logits, chosen, count if search.branches else MAX_LOGPROBS)

    def spec(dtype: Any, *columns: int) -> Spec:
        return devices.spec((rows, *columns), dtype)

    logits = spec(jnp.float32, vocab_size)
    number = devices.spec((), jnp.int32)
    tile = (logits, spec(jnp.uint32, FIELDS))
    top = (spec(jnp.float32), spec(jnp.int32, MAX_LOGPROBS), spec(jnp.float32, MAX_LOGPROBS))
    ranked = (spec(jnp.int32, sampling.BRANCHES), spec(jnp.float32, sampling.BRANCHES))
    greedy = choosing(lambda logits, _: sampling.greedy(logits))
    draw = choosing(functools.partial(sampling.draw, search=search))
    return SamplerPrograms(
        Program("greedy sampling", devices, greedy, (*tile, number, tokens), tokens),
        Program("sampling", devices, draw, (*tile, number, tokens), tokens),
        Program("penalties", devices, sampling.process, (logits, *edit_specs(devices, vocab_size, rows)), logits),
        Program("logprobs", devices, log_probabilities, (logits, tokens, number, number), top),
        Program("ranking", devices, rank, tile, ranked),
    )
