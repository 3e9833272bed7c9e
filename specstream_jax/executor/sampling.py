"""The arithmetic of choosing a token. Every setting is data, and nothing sorts the vocabulary."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from specstream_jax.core.proposal import NO_TOKEN
from specstream_jax.core.sampling_params import MAX_LOGPROBS

BRANCHES = 4  # most children of a node that a draft model proposes
_SHARPNESS = 1.5  # two models agree on the best token more often than its probability says

Logits = Float[Array, "rows vocab"]


class Settings(NamedTuple):
    """One column for each setting; on the host, one number."""

    temperature: Float[Array, "rows 1"]
    top_k: Float[Array, "rows 1"]  # infinite for no limit, as is top_p
    top_p: Float[Array, "rows 1"]
    min_p: Float[Array, "rows 1"]
    seed_low: UInt32[Array, "rows 1"]
    seed_high: UInt32[Array, "rows 1"]
    position: UInt32[Array, "rows 1"]


class Search(NamedTuple):
    """How the thresholds of top-k and top-p are found."""

    bits: int  # that one step settles
    branches: bool  # skip a search that no row needs. On a GPU a branch or a loop makes the host wait


def gumbel_noise(settings: Settings, vocab_size: int) -> Logits:
    """A function of seed, position and token id alone, so that every model, row and batch draws the same."""
    ids = jnp.arange(vocab_size, dtype=jnp.uint32)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(settings.seed_low, settings.seed_high, settings.position, ids))
    # Large noise comes from small numbers, where float32 is dense. `jax.random.gumbel` makes it from numbers
    # near one, stops at 16, and so starves the tail of a large vocabulary.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def greedy(logits: Logits) -> Int[Array, "rows"]:
    return jnp.where(_usable(logits), jnp.argmax(logits, -1), NO_TOKEN)


def draw(logits: Logits, settings: Settings, search: Search) -> Int[Array, "rows"]:
    """A row whose temperature is zero is greedy."""
    tokens = jnp.argmax(_scores(logits, settings, search), -1)
    return jnp.where(_usable(logits), tokens, NO_TOKEN)


def rank(logits: Logits, settings: Settings, search: Search) -> tuple[Int[Array, "rows top"], Float[Array, "rows top"]]:
    """A draft's token and its runners-up, each with an estimate of the chance that it is the target's token."""
    scores = _if_wanted(settings.temperature > 0, lambda: _scores(logits, settings, search), logits, search)
    chances = jax.nn.softmax(scores * jnp.where(settings.temperature > 0, settings.temperature, 1) * _SHARPNESS)
    tokens = []
    ids = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    for _ in range(BRANCHES):
        tokens.append(jnp.argmax(scores, -1, keepdims=True))
        scores = jnp.where(ids == tokens[-1], -jnp.inf, scores)
    best = jnp.concatenate(tokens, -1)
    return jnp.where(_usable(logits)[:, None], best, NO_TOKEN), jnp.take_along_axis(chances, best, -1)


def _usable(logits: Logits) -> Bool[Array, "rows"]:
    return jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)


def _if_wanted(wanted: Bool[Array, "rows 1"], compute: Callable[[], Logits], plain: Logits, search: Search) -> Logits:
    """`compute` gives the same as `plain` for the rows that do not want it."""
    return lax.cond(wanted.any(), compute, lambda: plain) if search.branches else compute()


def _scores(logits: Logits, settings: Settings, search: Search) -> Logits:
    """Temperature, then min-p, top-k and top-p, in vLLM's order, then noise. Tokens that tie at a cut are all kept."""
    sampled = settings.temperature > 0

    def cut(gap: Logits, weight: Array, amount: Array, wanted: Array) -> Logits:
        return _if_wanted(wanted, lambda: _keep_first(gap, weight, amount, search), gap, search)

    gap = (logits.max(-1, keepdims=True) - logits) / jnp.where(sampled, settings.temperature, 1)
    gap = jnp.where(gap <= -jnp.log(settings.min_p), gap, jnp.inf)
    gap = cut(gap, jnp.ones(()), settings.top_k, sampled & jnp.isfinite(settings.top_k))
    mass = jnp.exp(-gap)
    gap = cut(gap, mass, settings.top_p * mass.sum(-1, keepdims=True), sampled & jnp.isfinite(settings.top_p))
    return jnp.where(sampled, gumbel_noise(settings, logits.shape[-1]) - gap, logits)


def _keep_first(gap: Logits, weight: Array, amount: Float[Array, "rows 1"], search: Search) -> Logits:
    """Keeps the fewest tokens of least gap whose weights reach `amount`.

    Floats that are not negative order as their bits do, so the threshold is found a few bits at a time.
    """
    keys = lax.bitcast_convert_type(jnp.abs(gap), jnp.uint32)
    digits = jnp.arange(1, 1 << search.bits, dtype=jnp.uint32)

    def refine(step: Array, threshold: UInt32[Array, "rows 1"]) -> Array:
        shift = (32 - search.bits * (step + 1)).astype(jnp.uint32)
        below = keys[:, None, :] < (threshold + (digits << shift))[..., None]
        too_few = jnp.where(below, jnp.broadcast_to(weight, gap.shape)[:, None, :], 0).sum(-1) < amount
        return threshold + (too_few.sum(-1, keepdims=True, dtype=jnp.uint32) << shift)

    start = jnp.zeros((len(gap), 1), jnp.uint32)
    threshold = lax.fori_loop(0, 32 // search.bits, refine, start, unroll=not search.branches)
    return jnp.where(keys <= threshold, gap, jnp.inf)


def process(
    logits: Logits,
    entries: Int[Array, "entries 4"],
    penalties: Float[Array, "rows 3"],
    repeated: UInt8[Array, "rows bytes"],
    forbidden: UInt8[Array, "rows bytes"],
) -> Logits:
    """An entry is a row, then the fields of `LogitsEdit.entries`. One whose row is past the last is padding."""
    rows, ids, uses, bias = entries.T
    repetition, frequency, presence = penalties.at[rows].get(mode="clip").T
    found = logits.at[rows, ids].get(mode="clip") + lax.bitcast_convert_type(bias, jnp.float32)
    found = jnp.where(uses > 0, _penalised(found, repetition), found)
    found -= frequency * jnp.maximum(uses - 1, 0) + presence * (uses > 1)
    logits = logits.at[rows, ids].set(found, mode="drop")
    logits = jnp.where(jnp.unpackbits(repeated, -1, logits.shape[-1]), _penalised(logits, penalties[:, :1]), logits)
    return jnp.where(jnp.unpackbits(forbidden, -1, logits.shape[-1]), -jnp.inf, logits)


def _penalised(logits: Array, repetition_penalty: Array) -> Array:
    return jnp.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)


def log_probabilities(
    logits: Logits, tokens: Int[Array, "rows"], count: Int[Array, ""] | int
) -> tuple[Float[Array, "rows"], Int[Array, "rows top"], Float[Array, "rows top"]]:
    """Of the sampled tokens, and of the `count` likeliest."""
    logprobs = jax.nn.log_softmax(logits)
    rows = jnp.arange(len(logits))

    def take_best(rank: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, ids = carry
        best = jnp.argmax(rest, -1)
        return rest.at[rows, best].set(-jnp.inf), ids.at[:, rank].set(best)

    start = (logprobs, jnp.zeros((len(logits), MAX_LOGPROBS), jnp.int32))
    _, ids = lax.fori_loop(0, count, take_best, start, unroll=isinstance(count, int))
    return logprobs[rows, tokens], ids, jnp.take_along_axis(logprobs, ids, -1)
