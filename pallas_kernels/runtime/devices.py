"""The devices that share a model, and programs compiled for them ahead of time."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from pallas_kernels.runtime.compile_cache import compile_mending_cache

AXIS = "tensor"

Spec = jax.ShapeDtypeStruct

# XLA's scheduler starts a copy as late as its guess at the duration allows, or in the wait for an all-reduce, and the
# link idles until then. A barrier can only say where a copy ends. So this profile says that copies outlast everything.
_COPY_NAMES = ["copy-start", *(f"copy-start.{number}{clone}" for number in range(32) for clone in ("", ".0"))]
_ENDLESS_COPIES = " ".join(f'costs {{ name: "{name}" cost_us: 1e9 }}' for name in _COPY_NAMES).encode()

_GPU_OPTIONS = {
    # Off by default before Hopper, and without it no copy overlaps a kernel.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Lets every copy of a transfer batch start before the kernel does; the default is two.
    "xla_gpu_experimental_parallel_async_compute_limit": 8,
    "fdo_profile": _ENDLESS_COPIES,
    "xla_gpu_pgle_accuracy_checker": "PGLE_STRICTNESS_LEVEL_OFF",  # or it warns of all that the profile leaves out
}

_log = logging.getLogger("specstream.compile")


@dataclass(frozen=True)
class Devices:
    mesh: Mesh | AbstractMesh  # abstract when compiling for a GPU that is not there
    platform: str  # "gpu" or "cpu"

    @classmethod
    def first(cls, count: int) -> "Devices":
        return cls(Mesh(np.array(jax.local_devices()[:count]), (AXIS,)), jax.default_backend())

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

    def zeros(self, spec: Spec) -> jax.Array:
        return self._zeros(spec)()

    @functools.cache  # noqa: B019 (there is one Devices for each mesh, and it is small)
    def _zeros(self, spec: Spec) -> "Program":
        piece = spec.sharding.shard_shape(spec.shape)
        return Program("memory allocation", self, lambda: jnp.zeros(piece, spec.dtype), (), spec)


def release(arrays: list[jax.Array]) -> None:
    """Frees their memory now, although an exception's traceback may still refer to them."""
    while arrays:
        if not (array := arrays.pop()).is_deleted():
            array.delete()


class Program:
    """A function of each device's own pieces, compiled once for fixed shapes: other shapes are an error."""

    compiled = 0  # in this process; a timing that spans a change of it measured the compiler

    def __init__(
        self,
        name: str,
        devices: Devices,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        results: Any,
        donate: tuple[int, ...] = (),
        cpu_options: dict[str, Any] | None = None,
    ) -> None:
        in_axes, out_axes = jax.tree.map(lambda spec: spec.sharding.spec, (arguments, results))
        self.name, self.arguments = name, arguments
        self.jitted = jax.jit(
            jax.shard_map(function, mesh=devices.mesh, in_specs=in_axes, out_specs=out_axes, check_vma=False),
            out_shardings=jax.tree.map(lambda spec: spec.sharding, results),
            donate_argnums=donate,
            keep_unused=True,  # a buffer that is donated only to be overwritten must stay an argument
            compiler_options=_GPU_OPTIONS if devices.platform == "gpu" else cpu_options,
        )
        self._compiled: jax.stages.Compiled | None = None

    def compile(self) -> jax.stages.Compiled:
        if self._compiled is None:
            _log.info("Compiling %s", self.name)
            self._compiled = compile_mending_cache(self.jitted.lower(*self.arguments))
            Program.compiled += 1
        return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        return self.compile()(*arguments)


def compile_together(programs: Iterable[Program]) -> Iterator[jax.stages.Compiled]:
    """On several threads, since the compiler leaves most cores idle."""
    threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        yield from threads.map(Program.compile, dict.fromkeys(programs))
    finally:
        threads.shutdown(cancel_futures=True)
