"""A random problem for the kernels of a hybrid model's recurrent layers."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import Backend
from pallas_kernels.delta_net import Memory, Sizes
from pallas_kernels.delta_net.exercise import Exercise
from pallas_kernels.runtime import Devices
from specstream_jax.engine.kernels.problems import AgainstXla

_ROW_VALUES = 1024  # of the answer. Enough that some are large


class RecurrenceProblem(AgainstXla):
    def __init__(self, devices: Devices, sizes: Sizes, backend: Backend) -> None:
        exercise = Exercise(sizes)

        def solve(backend: Backend, memory: Memory, arrays: Any) -> Array:
            parts = exercise.solve(backend, memory, arrays)
            values = jnp.concatenate([part.ravel().astype(jnp.float32) for part in parts])
            return jnp.resize(values, (1, len(values) // _ROW_VALUES + 1, _ROW_VALUES))

        super().__init__("the DeltaNet recurrence", devices, backend, solve, exercise.arguments)
