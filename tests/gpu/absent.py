"""Compiles programs for NVIDIA GPUs that are not there. XLA needs only a description of the card."""

import functools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pallas_kernels import choose_backend
from pallas_kernels.runtime import AXIS, Devices
from specstream_jax.engine.assembly import sharded_configs
from specstream_jax.engine.memory import plan_memory
from tests.gpu.schedule import Schedule


@dataclass(frozen=True)
class Card:
    name: str  # as the driver gives it, since Pallas looks it up
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that a thread block can ask for
    memory_bytes: int

    def __str__(self):
        return self.name

    def devices(self, count):
        platform = {"platform": "gpu"} if "platform" in AbstractDevice.__dataclass_fields__ else {}
        device = AbstractDevice(f"NVIDIA {self.name}", None, **platform)
        # Abstract, because a mesh of the compile-only devices drops pinned_host silently, and the copies with it.
        mesh = AbstractMesh((count,), (AXIS,), (AxisType.Auto,), abstract_device=device)
        return Devices(mesh, "gpu", self.capability)

    def backend(self, name="auto"):
        return choose_backend(name, "gpu", self.capability)

    def plan(self, options, target, draft=None, host_bytes=64 << 30):
        """What the engine would allocate on these cards."""
        models = sharded_configs(options, target, draft, self.devices(options.tensor_parallel))
        free = int(self.memory_bytes * options.gpu_memory_utilization)
        return plan_memory(options, *models, free, options.host_kv_bytes or host_bytes)

    def lower(self, program):
        with jax.sharding.use_abstract_mesh(_mesh(program)):
            return program.jitted.trace(*program.arguments).lower(lowering_platforms=("cuda",))

    def compile(self, program, **xla_options):
        lowered = self.lower(program)
        devices = _compile_only_devices(self, _mesh(program).size)
        lowered._lowering.compile_args["backend"] = devices[0].client  # nothing public keeps it from the CPU's client
        # The suite turns optimisation off for its CPU programs. These are to be what a user gets, as far as the PTX.
        # XLA's machine code is never looked at: machine_code.py runs the assembler itself.
        options = {"xla_backend_optimization_level": 3, "xla_gpu_disable_gpuasm_optimizations": True, **xla_options}
        with mock.patch("jax._src.compilation_cache.is_cache_used", return_value=False):  # it cannot store these
            return Schedule(lowered.compile(options, device_assignment=devices))

    def compile_with_launches(self, program, **xla_options):
        """Also the kinds of things that the host launches for it, of which a CommandBuffer is one CUDA graph."""
        with tempfile.TemporaryDirectory() as folder:
            schedule = self.compile(program, xla_dump_to=folder, xla_dump_emitter_re="none", **xla_options)
            # The second of the two files is there only if graphs were formed.
            thunks = max(Path(folder).glob("*.thunk_sequence*.txt")).read_text()
        return schedule, re.findall(r"^(?:\d+: )?k(\w+)", thunks, re.MULTILINE)


A100 = Card("A100", 80, 108, 163 << 10, 81920 << 20)
H100 = Card("H100", 90, 132, 227 << 10, 81559 << 20)
RTX_4090 = Card("GeForce RTX 4090", 89, 128, 99 << 10, 24564 << 20)
RTX_3090 = Card("GeForce RTX 3090", 86, 82, 99 << 10, 24576 << 20)
B200 = Card("B200", 100, 148, 227 << 10, 183359 << 20)
RTX_5090 = Card("GeForce RTX 5090", 120, 170, 99 << 10, 32607 << 20)
CARDS = {"A100": A100, "RTX3090": RTX_3090, "RTX4090": RTX_4090, "H100": H100, "B200": B200, "RTX5090": RTX_5090}


def _mesh(program):
    specs = program.arguments or program.jitted.eval_shape()
    return jax.tree.leaves(specs)[0].sharding.mesh


@functools.cache
def _compile_only_devices(card, count):
    # On a real card, XLA plans within the allocator's 90% of the memory. On a described one, it takes 80%.
    memory_bytes = card.memory_bytes * 90 // 80
    major, minor = divmod(card.capability, 10)
    extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    # Without versions, XLA assumes a CUDA too old to capture library calls in graphs.
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
          driver_version: "12.9.0" runtime_version: "12.9.0"
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.4
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {card.shared_bytes}
          shared_memory_per_core: {card.shared_bytes + 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          device_memory_size: {memory_bytes} memory_bandwidth: 2000000000000 l2_cache_size: 41943040
        }}"""
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}")
    return tuple(topology.devices)
