"""The device's arrays of recurrent state, and the moves of one slot to host memory and back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from offload.state.layout import State, StateShape
from pallas_kernels.delta_net import Memory
from pallas_kernels.runtime import Program, Spec, release

Snapshot = tuple[State, ...]  # of one slot, for each layer, in pinned memory


class StateStore:
    """The slots hold committed tokens alone. As with KV, donation puts each move in order with the passes."""

    def __init__(self, shape: StateShape) -> None:
        self.shape = shape
        self.memories: list[Memory] = []  # one for each recurrent layer

    @property
    def arrays(self) -> list[Array]:
        return jax.tree.leaves(self.memories)

    def allocate(self) -> None:
        self.close()
        allocate = _allocation_program(self.shape)
        for _ in range(self.shape.layout.layers):
            self.memories.append(allocate())

    def close(self) -> None:
        release(self.arrays)
        self.memories.clear()

    def save(self, slot: int) -> Snapshot:
        """The slot as the programs issued so far leave it. Waits for nothing."""
        save = _saving_program(self.shape)
        index = self._upload(slot)
        return tuple(save(memory, index) for memory in self.memories)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        restore = _restoring_program(self.shape)
        index = self._upload(slot)
        for layer, saved in enumerate(snapshot):
            self.memories[layer] = restore(self.memories[layer], index, saved)

    def _upload(self, slot: int) -> Int[Array, ""]:
        return self.shape.layout.devices.upload(np.int32(slot))


def state_programs(shape: StateShape) -> list[Program]:
    return [_allocation_program(shape), _saving_program(shape), _restoring_program(shape)]


@functools.cache
def _allocation_program(shape: StateShape) -> Program:
    specs = shape.memory_spec

    def allocate() -> Memory:
        return jax.tree.map(lambda spec: jnp.zeros(spec.sharding.shard_shape(spec.shape), spec.dtype), specs)

    return Program("state allocation", shape.layout.devices, allocate, (), specs)


@functools.cache
def _saving_program(shape: StateShape) -> Program:
    def save(memory: Memory, slot: Int[Array, ""]) -> State:
        return State(*(lax.dynamic_index_in_dim(array, slot) for array in (memory.state, memory.window)))

    arguments = (shape.memory_spec, _slot_spec(shape))
    return Program("saving a state", shape.layout.devices, save, arguments, shape.layout.snapshot_spec)


@functools.cache
def _restoring_program(shape: StateShape) -> Program:
    def restore(memory: Memory, slot: Int[Array, ""], saved: State) -> Memory:
        arrived = jax.device_put(saved, jax.memory.Space.Device)
        return memory._replace(
            state=lax.dynamic_update_index_in_dim(memory.state, arrived.matrix, slot, 0),
            window=lax.dynamic_update_index_in_dim(memory.window, arrived.window, slot, 0),
        )

    arguments = (shape.memory_spec, _slot_spec(shape), shape.layout.snapshot_spec)
    return Program("restoring a state", shape.layout.devices, restore, arguments, shape.memory_spec, donate=(0,))


def _slot_spec(shape: StateShape) -> Spec:
    return shape.layout.devices.spec((), jnp.int32)
