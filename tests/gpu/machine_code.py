"""What NVIDIA's assembler makes of the fold, in each of the forms in which the engine calls it."""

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

from pallas_kernels import Heads, Source, TreeMask, state_shapes, work_shape
from pallas_kernels.runtime import Program

FORMS = ("resident", "streamed", "4-bit")
OWN_KERNELS = ("fold_attention", "merge_splits", "grouped_matmul")
_TENSOR_INSTRUCTION = r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)"


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int
    tensor_instructions: int


def fold_program(card, backend, form, rows, group, dtype="bfloat16", head_dim=128, page_tokens=64, heads=4):
    devices, tiling = card.devices(1), backend.tiling(rows, Heads(heads, group, head_dim, dtype), segments=2)

    def integers(*shape):
        return devices.spec(shape, jnp.int32)

    queries = devices.spec((heads, rows, group, head_dim), dtype)
    # A pool is large enough to need 64-bit offsets.
    pool, chunk = (devices.spec((pages, 2, heads, page_tokens, head_dim), dtype) for pages in (1 << 16, 32))
    state = jax.tree.map(
        lambda part: devices.spec(part.shape, part.dtype), state_shapes(tiling.state_rows, queries.shape)
    )
    mask = TreeMask(integers(rows), *[integers(32 * page_tokens)] * 2)
    sources = {
        "resident": [Source(pool, integers(32)), Source(chunk, mask=mask)],
        "streamed": [Source(chunk, whole_pages=True)] * 4,
        "4-bit": [Source(pool, integers(32), scales=integers(32)), Source(pool)],
    }[form]
    arguments = (state, queries, sources, integers(*work_shape(tiling, len(sources))))
    if form == "resident":
        return Program("fold", devices, functools.partial(backend.first_fold, tiling.state_rows), arguments[1:], state)
    return Program("fold", devices, backend.fold, arguments, state, donate=(0,))


def usage(card, program, *assembler_flags):
    """Of the program's one Pallas or Triton kernel."""
    (found,) = usages(card, program, *assembler_flags).values()
    return found


def usages(card, program, *assembler_flags, everything=False):
    """By name: of the program's Pallas and Triton kernels, and with `everything` of XLA's own too."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        modules = _embedded_ptx(card, program)
        if everything or not modules:
            card.compile(program, xla_dump_to=folder, xla_dump_emitter_re="ptx")
            modules += [path.read_text() for path in Path(folder).glob("*.ptx")]
        for ptx in modules:
            found |= _assembled(ptx, Path(folder, "assembled"), assembler_flags)
    return {name: each for name, each in found.items() if everything or name.startswith(OWN_KERNELS)}


def _assembled(ptx, path, flags):
    path.write_text(ptx)
    command = [_ptxas(), "-v", "-arch", re.search(r"\.target (\w+)", ptx)[1], path, "-o", path.with_suffix(".o")]
    log = subprocess.run([*command, *flags], capture_output=True, text=True, check=True).stderr
    bodies = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", ptx, re.DOTALL))
    reports = re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?(\d+) registers", log, re.DOTALL)
    assert len(reports) == len(bodies), log
    return {
        name: Usage(int(registers), int(spilled), len(re.findall(_TENSOR_INSTRUCTION, bodies[name])))
        for name, spilled, registers in reports
    }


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
        modules.append(kernel[4].decode())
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
