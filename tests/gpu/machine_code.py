"""What NVIDIA's assembler makes of the kernels, in each of the forms in which the engine calls them."""

import functools
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir

from pallas_kernels import MERGE_FIELDS, Source, TreeMask, delta_net, quantised, state_shapes, work_shape
from pallas_kernels.runtime import Program
from tests.gpu.schedule import device_bytes

FORMS = ("resident", "streamed", "4-bit")
_OWN_KERNEL = r"\.entry (?:fold_attention|merge_splits|grouped_matmul|quantised_matmul|delta_rule|delta_commit)"
_TENSOR_INSTRUCTION = r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)"
_ASYNC_COPY = r"\bcp\.async\.cg"


class Module(NamedTuple):
    ptx: str
    shared_bytes: int


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int
    tensor_instructions: int
    async_copies: int  # instructions that bring a page into shared memory while an earlier one is folded
    shared_bytes: int  # that a launch asks for


def fold_program(card, backend, form, rows, heads, page_tokens=64, slots=4, pool_pages=None):
    """By default the pool is large enough to need 64-bit offsets."""
    devices = card.devices(1)
    tiling = backend.tiling(rows, heads, segments=2)

    def integers(*shape):
        return devices.spec(shape, jnp.int32)

    def pages(count):
        return devices.spec((count, 2, heads.kv_heads, page_tokens, heads.head_dim), heads.dtype)

    queries = devices.spec((heads.kv_heads, rows, heads.group, heads.head_dim), heads.dtype)
    pool = pages(pool_pages or (10 << 30) // device_bytes(pages(1)))
    chunk = pages(32)
    state = jax.tree.map(
        lambda part: devices.spec(part.shape, part.dtype), state_shapes(tiling.state_rows, queries.shape)
    )
    mask = TreeMask(integers(rows), *[integers(32 * page_tokens)] * 2)
    sources = {
        "resident": [Source(pool, integers(32)), Source(chunk, mask=mask)],
        "streamed": [Source(chunk, whole_pages=True)] * slots,
        "4-bit": [Source(pool, cells=integers(heads.kv_heads, 32)), Source(pool)],
        "exact cells": [Source(pool, cells=integers(heads.kv_heads, 32), cell_bits=16), Source(pool)],
    }[form]
    arguments = (state, queries, sources, integers(*work_shape(tiling, len(sources))))
    if form == "resident":
        return Program("fold", devices, functools.partial(backend.first_fold, tiling.state_rows), arguments[1:], state)
    return Program("fold", devices, backend.fold, arguments, state, donate=(0,))


def merge_program(card, backend, rows, heads):
    devices = card.devices(1)
    kv_heads, group, head_dim, dtype = heads
    parts = state_shapes(backend.tiling(rows, heads, segments=2).state_rows, (kv_heads, rows, group, head_dim))
    state = jax.tree.map(lambda part: devices.spec(part.shape, part.dtype), parts)
    arguments = (state, devices.spec((rows, MERGE_FIELDS), jnp.int32))
    output = devices.spec((rows, kv_heads, group, head_dim), dtype)
    return Program("merge", devices, functools.partial(backend.finish, dtype=dtype), arguments, output)


def matmul_program(card, form, shape, rows, dtype="bfloat16"):
    """With experts in `shape`, each of four tiles has the rows."""
    devices = card.devices(1)
    layout = quantised.Layout(form, shape, dtype, quantised.choose_target("auto", "gpu", card.capability))
    weight = jax.tree.map(lambda part: devices.spec(part.shape, part.dtype), quantised.packed_shapes(layout))
    products = devices.spec((rows, layout.outputs), jnp.float32)
    if len(shape) == 2:
        return Program("matmul", devices, quantised.matmul, (devices.spec((rows, shape[1]), dtype), weight), products)
    arguments = (devices.spec((4, rows, layout.inputs), dtype), weight, devices.spec((4,), jnp.int32))
    return Program("matmul", devices, quantised.grouped_matmul, arguments, products)


def delta_programs(card, backend, sizes, tokens=16, requests=16, slots=64, rows=128):
    """One layer's recurrence, with runs and without, and its commit."""
    devices = card.devices(1)
    memory = jax.tree.map(
        lambda part: devices.spec(part.shape, part.dtype), delta_net.memory_shapes(sizes, slots, rows)
    )
    recurrence = delta_net.Recurrence(sizes, tokens, requests, rows, backend)
    gate = (tokens, sizes.value_heads)
    shapes = ((sizes.taps, sizes.channels), (tokens, sizes.channels), gate, gate)
    inputs = [devices.spec(shape, jnp.float32) for shape in shapes]
    arguments = (memory, devices.spec((recurrence.plan_size,), jnp.int32), *inputs)
    results = (devices.spec((*gate, sizes.value_dim), jnp.float32), memory)
    programs = {}
    for name, runs in (("runs and trees", True), ("trees", False)):
        apply = functools.partial(recurrence.apply, runs=runs)
        programs[name] = Program(name, devices, apply, arguments, results, donate=(0,))
    commit = delta_net.Commit(sizes, requests, rows, backend)
    arguments = (memory, devices.spec((commit.plan_size,), jnp.int32), devices.spec((rows,), jnp.bool_))
    return programs | {"commit": Program("commit", devices, commit.apply, arguments, memory, donate=(0,))}


def attention_programs(card, backend, shape):
    """One for each kernel of attention that an executor of this shape can launch, by its form and launch.

    Buckets that share a launch differ only in strides, so the largest stands for them all.
    """
    heads = shape.heads
    program_set = shape.program_set
    forms = zip(FORMS, (program_set.buckets, program_set.streamed_buckets, program_set.quantised_buckets), strict=True)
    sizes = {"page_tokens": shape.layout.page_tokens, "pool_pages": shape.pool_pages}
    programs = {}
    for form, buckets in forms:
        for rows in buckets:
            launch = backend.launch(rows, heads, quantised=form == "4-bit")
            programs[form, "{} queries, {} warps, {} stages".format(*launch)] = fold_program(
                card, backend, form, rows, heads, **sizes
            )
    if backend.name == "pallas":  # the other backend merges with the same kernel
        programs["merge", "decode"] = merge_program(card, backend, program_set.buckets[0], heads)
        programs["merge", "prefill"] = merge_program(card, backend, program_set.max_tokens, heads)
    return programs


def usage(card, program, *assembler_flags):
    """Of the program's one Pallas or Triton kernel."""
    modules = _embedded_ptx(card, program) or _emitted_ptx(card, program)
    own = [module for module in modules if re.search(_OWN_KERNEL, module.ptx)]
    (found,) = {each for module in own for each in _assembled(module, assembler_flags)}
    return found


def _emitted_ptx(card, program):
    """What XLA hands to the assembler. It refuses a kernel that overflows shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        card.compile(program, xla_dump_to=folder, xla_dump_emitter_re="ptx")
        launches = min(Path(folder).glob("*.thunk_sequence*.txt")).read_text()
        shared = re.findall(r"(\w+) grid: .*? shared_memory: (\d+)", launches)
        modules = []
        for path in sorted(Path(folder).glob("*.ptx")):
            ptx = path.read_text()
            sizes = [int(size) for name, size in shared if f".entry {name}(" in ptx]
            modules.append(Module(ptx, max(sizes, default=0)))
    return modules


def _assembled(module, flags):
    architecture = re.search(r"\.target (\w+)", module.ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.ptx")
        path.write_text(module.ptx)
        command = [_ptxas(), "-v", "-arch", architecture, path, "-o", path.with_suffix(".o"), *flags]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    bodies = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", module.ptx, re.DOTALL))
    reports = re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?(\d+) registers", log, re.DOTALL)
    assert len(reports) == len(bodies), log
    kernels = []
    for name, spilled, registers in reports:
        counts = (len(re.findall(pattern, bodies[name])) for pattern in (_TENSOR_INSTRUCTION, _ASYNC_COPY))
        kernels.append(Usage(int(registers), int(spilled), *counts, module.shared_bytes))
    return kernels


def _embedded_ptx(card, program):
    """jax-triton, and Pallas after jax 0.10, compile while they lower. XLA passes the result on, and checks nothing."""
    calls = {}

    def collect(operation):
        attributes = operation.attributes
        if "call_target_name" in attributes and "triton_kernel_call" in attributes["call_target_name"].value:
            config = attributes["mhlo.backend_config" if "mhlo.backend_config" in attributes else "backend_config"]
            calls[(config["opaque"] if isinstance(config, ir.DictAttr) else config).value_bytes] = None
        return ir.WalkResult.ADVANCE

    card.lower(program).compiler_ir().operation.walk(collect)
    modules = []
    for call in calls:
        kernel = _fields(_fields(_fields(zlib.decompress(call))[1])[1])  # jaxlib's TritonKernel
        if (shared_bytes := kernel.get(3, 0)) > card.shared_bytes:
            raise ValueError(
                f"A kernel takes {shared_bytes} bytes of shared memory, and {card} has {card.shared_bytes}."
            )
        modules.append(Module(kernel[4].decode(), shared_bytes))
    return modules


def _fields(message):
    """The integers and strings of a protocol buffer, by number."""
    stream, fields = iter(message), {}

    def integer(byte):
        return byte if byte < 128 else byte - 128 + 128 * integer(next(stream))

    for byte in stream:
        key, value = integer(byte), integer(next(stream))
        fields[key >> 3] = bytes(next(stream) for _ in range(value)) if key & 7 == 2 else value
    return fields


def _ptxas():
    """The one that JAX uses."""
    import nvidia

    return next((path for root in nvidia.__path__ for path in Path(root).glob("*/bin/ptxas")), shutil.which("ptxas"))
