"""A random problem for the kernels of a hybrid model's recurrent layers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import Backend
from pallas_kernels.delta_net import Memory, Sizes
from pallas_kernels.delta_net.exercise import Exercise
from pallas_kernels.runtime import Devices
from pallas_kernels.xla_fold import XlaBackend
from specstream_jax.engine.kernels.problems import by_row, program_of

_ROW_VALUES = 1024  # of the answer. Enough that some are large


class RecurrenceProblem:
    name = "the DeltaNet recurrence"

    def __init__(self, devices: Devices, sizes: Sizes, backend: Backend) -> None:
        exercise = Exercise(sizes)

        def solve(backend: Backend, memory: Memory, arrays: Any) -> Array:
            parts = exercise.solve(backend, memory, arrays)
            values = jnp.concatenate([part.ravel().astype(jnp.float32) for part in parts])
            return jnp.resize(values, (1, len(values) // _ROW_VALUES + 1, _ROW_VALUES))

        self._arguments = devices.upload(exercise.arguments)
        self.program, self.reference = (
            program_of(f"{self.name} ({each.name})", devices, functools.partial(solve, each), self._arguments)
            for each in (backend, XlaBackend())
        )

    def run(self) -> Array:
        return self.program(*self._arguments)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        return by_row(np.asarray(self.run())), by_row(np.asarray(self.reference(*self._arguments)))
