"""Codes one layer of a chunk without loss, at 12.2 bits for each bfloat16 value.

Nearly all values of one head in one page have exponents within 16 of the largest. So a value keeps its sign and
mantissa, and 4 bits say how far its exponent is above a base. The few that lie below the base are listed whole.
A float32 is a bfloat16 and 16 more bits, which are kept as they are.

The result is one flat array of 16-bit words, so that it crosses the link as one copy.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Shaped, UInt16

PACKABLE = ("bfloat16", "float32")  # a float16 has only 5 bits of exponent to begin with
VALUES_PER_EXCEPTION = 256

_MANTISSA_BITS = 7
_WINDOW = 16


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, ...]  # of a layer of a chunk, on one device
    dtype: Any

    @property
    def words(self) -> int:
        return sum(map(math.prod, self._parts))

    def pack(self, chunk: Shaped[Array, "..."]) -> tuple[UInt16[Array, "words"], Bool[Array, "1"]]:
        """Also tells whether all exceptions found a place. If not, the words are of no use."""
        (planes, _, quarter), _, (_, most), _ = self._parts
        bits = lax.bitcast_convert_type(chunk, jnp.uint32 if self._wide else jnp.uint16).reshape(planes, 4, quarter)
        values = (bits >> 16 * self._wide).astype(jnp.uint16)
        exponents = values >> _MANTISSA_BITS & 0xFF
        base = jnp.maximum(exponents.max((1, 2), keepdims=True), _WINDOW - 1) - (_WINDOW - 1)
        offsets = jnp.maximum(exponents, base) - base
        rest = values >> 8 & 0x80 | values & 0x7F
        nibbles = offsets[:, 0] | offsets[:, 1] << 4 | offsets[:, 2] << 8 | offsets[:, 3] << 12
        body = jnp.stack([rest[:, 0] | rest[:, 1] << 8, rest[:, 2] | rest[:, 3] << 8, nibbles], 1)

        # Unused entries repeat the last value, which is harmless.
        seen = (exponents < base).ravel().cumsum(dtype=jnp.int32)
        # A GPU's host would issue each turn of a loop.
        unrolled = functools.partial(jnp.searchsorted, method="scan_unrolled")
        index = lax.platform_dependent(seen, jnp.arange(1, most + 1), cpu=jnp.searchsorted, default=unrolled)
        index = jnp.minimum(index, values.size - 1)
        exceptions = jnp.stack([index & 0xFFFF, index >> 16, values.ravel()[index]])
        parts = [body, base, exceptions, *[bits & 0xFFFF] * self._wide]
        return jnp.concatenate([part.astype(jnp.uint16).ravel() for part in parts]), seen[-1:] <= most

    def unpack(self, words: UInt16[Array, "words"]) -> Shaped[Array, "..."]:
        ends = list(itertools.accumulate(map(math.prod, self._parts)))
        body, base, exceptions, low = map(jnp.reshape, jnp.split(words, ends[:-1]), self._parts)
        shifts = jnp.arange(4, dtype=jnp.uint16)[:, None]
        rest = jnp.where(shifts < 2, body[:, :1], body[:, 1:2]) >> 8 * (shifts & 1)
        exponents = base + (body[:, 2:] >> 4 * shifts & _WINDOW - 1)
        values = ((rest & 0x80) << 8 | exponents << _MANTISSA_BITS | rest & 0x7F).ravel()
        index = exceptions[0].astype(jnp.int32) | exceptions[1].astype(jnp.int32) << 16
        values = values.at[index].set(exceptions[2], mode="promise_in_bounds", wrap_negative_indices=False)
        bits = values.astype(jnp.uint32) << 16 | low if self._wide else values
        return lax.bitcast_convert_type(bits, self.dtype).reshape(self.shape)

    @property
    def _wide(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 4

    @property
    def _parts(self) -> list[tuple[int, ...]]:
        """Three words for four values; the bases; each exception's index, in two words, and value; the low halves."""
        values = math.prod(self.shape)
        planes = math.prod(self.shape[:-2])
        most = -(-values // VALUES_PER_EXCEPTION) + 8
        return [(planes, 3, values // planes // 4), (planes, 1, 1), (3, most), (values * self._wide,)]
