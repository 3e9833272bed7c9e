"""The shapes and sizes of recurrent state. Heads and bytes are those of one device."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.runtime import Devices, Spec


class State(NamedTuple):
    """What one recurrent layer has made of the committed tokens of each slot."""

    matrix: Any  # [slots, value_heads, key_dim, value_dim]
    window: Any  # [slots, conv_size - 1, channels]: the last inputs to the convolution, oldest first


class StateRows(NamedTuple):
    """One recurrent layer's frontier: what it takes to continue from a draft token, or to commit it."""

    inputs: Any  # [rows, channels], to the convolution
    keys: Any  # [rows, key_heads, key_dim]
    updates: Any  # [rows, value_heads, value_dim]
    decays: Any  # [rows, value_heads]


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
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @functools.cached_property
    def slot_bytes(self) -> int:
        """Of a request's state in all layers, and so of a snapshot."""
        return self._bytes(self.state_spec(1))

    @functools.cached_property
    def row_bytes(self) -> int:
        """Of a row of the frontier, in all layers."""
        return self._bytes(self.rows_spec(1))

    def state_spec(self, slots: int, host: bool = False) -> State:
        spec = functools.partial(self.devices.spec, host=host)
        return State(
            matrix=spec((slots, self.value_heads, self.key_dim, self.value_dim), jnp.float32, split=1),
            window=spec((slots, self.conv_size - 1, self.channels), self.dtype, split=2),
        )

    def rows_spec(self, rows: int) -> StateRows:
        spec = functools.partial(self.devices.spec, split=1)
        return StateRows(
            inputs=spec((rows, self.channels), self.dtype),
            keys=spec((rows, self.key_heads, self.key_dim), jnp.float32),
            updates=spec((rows, self.value_heads, self.value_dim), jnp.float32),
            decays=spec((rows, self.value_heads), jnp.float32),
        )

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
    def state_spec(self) -> State:
        return self.layout.state_spec(self.slots)

    @property
    def rows_spec(self) -> StateRows:
        return self.layout.rows_spec(self.rows)
