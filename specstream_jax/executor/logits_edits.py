"""Takes what the requests' logits processors change to the device, a tile at a time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from pallas_kernels.runtime import Devices, Program, Spec
from specstream_jax.core.proposal import NO_TOKEN, Node

_ENTRIES_PER_ROW = 256  # on average, in one call; more take further calls

Bits = Any  # eight tokens to a byte, in any buffer


def edit_specs(devices: Devices, vocab_size: int, rows: int) -> tuple[Spec, ...]:
    """The arguments of `sampling.process` that follow the logits."""
    bits = devices.spec((rows, -(-vocab_size // 8)), jnp.uint8)
    return devices.spec((rows * _ENTRIES_PER_ROW, 4), jnp.int32), devices.spec((rows, 3), jnp.float32), bits, bits


class LogitsEditor:
    """A table that no row of a tile needs is not uploaded: the device keeps a neutral one."""

    def __init__(self, devices: Devices, vocab_size: int, rows: int, program: Program) -> None:
        self._program = program
        self._rows = rows
        self._bytes = -(-vocab_size // 8)
        neutral = (self._padded([])[0], self._bit_table({}))
        self._no_entries, self._no_bits = devices.upload(neutral)

    def edited(self, logits: Float[Array, "rows vocab"], nodes: Sequence[Node]) -> Float[Array, "rows vocab"]:
        if not any(node.request.logits_processors for node in nodes):
            return logits
        penalties = [1.0] * (3 * self._rows)
        entries = []
        repeated: dict[int, Bits] = {}
        forbidden: dict[int, Bits] = {}
        for row, (request, path) in enumerate(nodes):
            params = request.params
            own = (params.repetition_penalty or 1, params.frequency_penalty, params.presence_penalty)
            penalties[3 * row : 3 * row + 3] = own
            known = [token for token in path if token != NO_TOKEN] if NO_TOKEN in path else path
            for processor in request.logits_processors:
                edit = processor.edit(request.tokens, known)
                if edit.entries is not None:
                    entries.append((row, edit.entries))
                if edit.repeated is not None:
                    repeated[row] = edit.repeated
                if edit.allowed is not None and len(known) == len(path):
                    forbidden[row] = ~np.packbits(edit.allowed) | forbidden.get(row, np.uint8(0))

        factors = np.array(penalties, np.float32).reshape(-1, 3)
        masks = [self._bit_table(bits) if bits else self._no_bits for bits in (repeated, forbidden)]
        for part in self._padded(entries) if entries else [self._no_entries]:
            logits = self._program(logits, part, factors, *masks)
            masks = [self._no_bits] * 2  # a penalty must not be applied twice
        return logits

    def _bit_table(self, bits: dict[int, Bits]) -> UInt8[np.ndarray, "rows bytes"]:
        table = np.zeros((self._rows, self._bytes), np.uint8)
        flat = table.data.cast("B")
        for row, own in bits.items():
            size = min(len(own), self._bytes)
            flat[row * self._bytes : row * self._bytes + size] = own[:size]
        return table

    def _padded(self, entries: Sequence[tuple[int, Int[np.ndarray, "entries 3"]]]) -> list[np.ndarray]:
        """The entries of each call, led by their rows."""
        call_size = self._rows * _ENTRIES_PER_ROW
        calls = max(1, -(-sum(len(own) for _, own in entries) // call_size))
        table = np.full((calls * call_size, 4), self._rows, np.int32)
        end = 0
        for row, own in entries:
            table[end : end + len(own), 0] = row
            table[end : end + len(own), 1:] = own
            end += len(own)
        return list(table.reshape(calls, call_size, 4))
