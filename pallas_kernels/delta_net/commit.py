"""Folds the accepted rows of one layer's frontier into their requests' slots."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pallas_kernels.delta_net.contract import Accepted, DeltaKernels, Line, Memory, Sizes
from pallas_kernels.delta_net.planning import lay_out


@dataclass(frozen=True)
class Commit:
    sizes: Sizes
    requests: int  # the most in a commit
    rows: int  # of the frontier
    backend: DeltaKernels

    @property
    def plan_size(self) -> int:
        return self.rows + self.requests * len(Line._fields)

    def plan(
        self,
        slots: Int[np.ndarray, "requests"],
        fresh: Bool[np.ndarray, "requests"],
        owners: Int[np.ndarray, "candidates"],
        rows: Int[np.ndarray, "candidates"],
    ) -> Int[np.ndarray, "plan_size"]:
        """On the host. A request's candidates are neighbours in the list, and their rows rise within its own region."""
        flat = np.zeros(self.plan_size, np.int32)
        candidates, lines = self._unpack(flat)
        candidates[rows] = 1
        listed, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        sizes = rows[firsts + counts - 1] + 1 - rows[firsts]
        lay_out(lines, Line(slots[listed], fresh[listed], rows[firsts], sizes))
        return flat

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # traced once for all layers
    def apply(self, memory: Memory, plan: Int[Array, "plan_size"], accepted: Bool[Array, "rows"]) -> Memory:
        """A request's accepted candidates must be a path that starts at its state."""
        candidates, lines = self._unpack(plan)
        accepted &= candidates > 0
        return self.backend.delta_commit(memory, Accepted(lines, accepted, self._window_rows(lines, accepted)))

    def _window_rows(self, lines: Array, accepted: Bool[Array, "rows"]) -> Int[Array, "requests taps-1"]:
        line = Line(*lines.T)
        rows = jnp.arange(self.rows)
        own = accepted & (rows >= line.first_row[:, None]) & (rows < (line.first_row + line.size)[:, None])
        counts = own.cumsum(1)
        places = counts[:, -1:] + jnp.arange(1 - self.sizes.taps, 0)  # on the path
        return jnp.where(places < 0, places, (counts[:, None] <= places[..., None]).sum(-1))

    def _unpack(self, flat: Any) -> tuple[Any, Any]:
        return flat[: self.rows], flat[self.rows :].reshape(self.requests, -1)
