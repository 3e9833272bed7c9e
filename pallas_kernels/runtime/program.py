"""A function compiled ahead of time, for fixed shapes."""

import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.runtime.devices import Devices
from pallas_kernels.runtime.loaded import note_loaded

# XLA's scheduler starts a copy as late as its guess at the duration allows, or in the wait for an all-reduce, and the
# link idles until then. A barrier can only say where a copy ends. So this profile says that copies outlast everything.
_COPY_NAMES = ["copy-start", *(f"copy-start.{number}{clone}" for number in range(32) for clone in ("", ".0"))]
_ENDLESS_COPIES = " ".join(f'costs {{ name: "{name}" cost_us: 1e9 }}' for name in _COPY_NAMES).encode()

_GPU_COPY_OPTIONS = {
    # Off by default before Hopper, and without it no copy overlaps a kernel.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Lets every copy of a transfer batch start before the kernel does; the default is two.
    "xla_gpu_experimental_parallel_async_compute_limit": 16,
    "fdo_profile": _ENDLESS_COPIES,
    "xla_gpu_pgle_accuracy_checker": "PGLE_STRICTNESS_LEVEL_OFF",  # or it warns of all that the profile leaves out
}

_log = logging.getLogger("specstream.compile")
_uses = itertools.count(1)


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
        self.name = name
        self.arguments = arguments
        options = cpu_options
        if devices.platform == "gpu":
            options = _GPU_COPY_OPTIONS if _crosses_the_link((arguments, results)) else None
        in_axes, out_axes = jax.tree.map(lambda spec: spec.sharding.spec, (arguments, results))
        self.jitted = jax.jit(
            jax.shard_map(function, mesh=devices.mesh, in_specs=in_axes, out_specs=out_axes, check_vma=False),
            out_shardings=jax.tree.map(lambda spec: spec.sharding, results),
            donate_argnums=donate,
            keep_unused=True,  # a buffer that is donated only to be overwritten must stay an argument
            compiler_options=options,
        )
        self.last_use = 0
        self._executable: jax.stages.Compiled | None = None
        self._compiling = threading.Lock()

    @property
    def ready(self) -> bool:
        return self._executable is not None

    def compile(self) -> jax.stages.Compiled:
        with self._compiling:
            if executable := self._executable:
                return executable
            _log.info("Compiling %s", self.name)
            executable = self._executable = self.jitted.lower(*self.arguments).compile()
            self.touch()
            Program.compiled += 1
        note_loaded(self)
        return executable

    def touch(self) -> None:
        self.last_use = next(_uses)

    def unload(self) -> None:
        """Its next call compiles it again, usually from the cache on disk."""
        self._executable = None
        self.jitted.clear_cache()  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        self.touch()
        return (self._executable or self.compile())(*arguments)


def _crosses_the_link(specs: Any) -> bool:
    return any(spec.sharding.memory_kind == "pinned_host" for spec in jax.tree.leaves(specs))
