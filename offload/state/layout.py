"""The shapes and sizes of recurrent state. Heads and bytes are those of one device."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pallas_kernels.delta_net import Memory, Sizes, memory_shapes
from pallas_kernels.runtime import Devices, Spec

_SPLITS = Memory(state=1, window=2, mixed=1, keys=1, updates=1, log_decay=1)  # the axis that devices share out


class State(NamedTuple):
    """The part of a layer's memory that belongs to one slot: what it has made of the committed tokens."""

    matrix: Any  # [1, value_heads, key_dim, value_dim]
    window: Any  # [1, conv_size - 1, channels]


@dataclass(frozen=True)
class StateLayout:
    devices: Devices
    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    dtype: str  # of the convolution's inputs. All else is float32

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.conv_size, self.dtype)

    @functools.cached_property
    def slot_bytes(self) -> int:
        """Of a request's state in all layers, and so of a snapshot."""
        return self._bytes(self.memory_spec(slots=1, rows=0))

    @functools.cached_property
    def row_bytes(self) -> int:
        """Of a row of the frontier, in all layers."""
        return self._bytes(self.memory_spec(slots=0, rows=1))

    def memory_spec(self, slots: int, rows: int, host: bool = False) -> Memory:
        """Of one layer."""
        parts = zip(memory_shapes(self.sizes, slots, rows), _SPLITS, strict=True)
        return Memory(*(self.devices.spec(part.shape, part.dtype, split=split, host=host) for part, split in parts))

    @property
    def snapshot_spec(self) -> State:
        """Of one layer."""
        memory = self.memory_spec(slots=1, rows=0, host=True)
        return State(memory.state, memory.window)

    def _bytes(self, specs: Iterable[Spec]) -> int:
        one_layer = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        return self.layers * one_layer // self.devices.count


@dataclass(frozen=True)
class StateShape:
    layout: StateLayout
    slots: int  # one for each open history
    rows: int  # of the frontier

    @property
    def bytes(self) -> int:
        return self.slots * self.layout.slot_bytes + self.rows * self.layout.row_bytes

    @property
    def memory_spec(self) -> Memory:
        return self.layout.memory_spec(self.slots, self.rows)
