"""The devices that share a model, and arrays on them."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

AXIS = "tensor"

Spec = jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Devices:
    mesh: Mesh | AbstractMesh  # abstract when compiling for a GPU that is not there
    platform: str  # "gpu" or "cpu"
    capability: int | None = None  # a GPU's compute capability, such as 90, where it is known

    @classmethod
    def first(cls, count: int) -> "Devices":
        chosen = jax.local_devices()[:count]
        mesh = Mesh(np.array(chosen), (AXIS,))
        if jax.default_backend() != "gpu":
            return cls(mesh, jax.default_backend())
        return cls(mesh, "gpu", int(chosen[0].compute_capability.replace(".", "")))

    @property
    def count(self) -> int:
        return self.mesh.size

    def spec(self, shape: tuple[int, ...], dtype: Any, split: int | None = None, host: bool = False) -> Spec:
        """An array of which each device holds `shape`: its own piece along axis `split`, or else a replica."""
        axes = jax.P() if split is None else jax.P(*[None] * split, AXIS)
        whole = tuple(size * self.count if axis == split else size for axis, size in enumerate(shape))
        sharding = jax.NamedSharding(self.mesh, axes, memory_kind="pinned_host" if host else "device")
        return Spec(whole, dtype, sharding=sharding)

    def upload(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._replicated)

    @functools.cached_property
    def _replicated(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(), memory_kind="device")


def zeros(spec: Spec) -> jax.Array:
    """Copied from the host, so that a small array needs no program."""
    return jax.device_put(np.zeros(spec.shape, spec.dtype), spec.sharding, may_alias=False)


def release(arrays: list[jax.Array]) -> None:
    """Frees their memory now, although an exception's traceback may still refer to them."""
    while arrays:
        array = arrays.pop()
        if not array.is_deleted():
            array.delete()
