"""What NVIDIA's assembler makes of the fold, in each of the forms in which the engine calls it."""

import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
from jaxlib.mlir import ir

from pallas_kernels import SoftmaxState, Source, TreeMask, work_shape
from pallas_kernels.runtime import Program

FORMS = ("resident", "streamed", "4-bit")


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int
    tensor_instructions: int


def fold_program(card, backend, form, rows, group, dtype="bfloat16", head_dim=128, page_tokens=64, heads=4):
    devices, tiling = card.devices(1), backend.tiling(rows, group, segments=2)

    def integers(*shape):
        return devices.spec(shape, jnp.int32)

    queries = devices.spec((heads, rows, group, head_dim), dtype)
    # A pool is large enough to need 64-bit offsets.
    pool, chunk = (devices.spec((pages, 2, heads, page_tokens, head_dim), dtype) for pages in (1 << 16, 32))
    sums, vectors = (
        devices.spec((tiling.kv_splits, *part), jnp.float32) for part in (queries.shape[:-1], queries.shape)
    )
    state, mask = SoftmaxState(sums, sums, vectors), TreeMask(integers(rows), *[integers(32 * page_tokens)] * 2)
    sources = {
        "resident": [Source(pool, integers(32)), Source(chunk, mask=mask)],
        "streamed": [Source(chunk)] * 4,
        "4-bit": [Source(pool, integers(32), scales=integers(32)), Source(pool)],
    }[form]
    arguments = (state, queries, sources, integers(*work_shape(tiling, len(sources))))
    return Program("fold", devices, backend.fold, arguments, state, donate=(0,))


def usage(card, program, *assembler_flags):
    """Of the program's one attention kernel."""
    with tempfile.TemporaryDirectory() as folder:
        ptx, path = _embedded_ptx(card, program) or _dumped_ptx(card, program, folder), Path(folder, "kernel.ptx")
        path.write_text(ptx)
        command = [_ptxas(), "-v", "-arch", re.search(r"\.target (\w+)", ptx)[1], path, "-o", path.with_suffix(".o")]
        log = subprocess.run([*command, *assembler_flags], capture_output=True, text=True, check=False).stderr
    assert "registers" in log, log
    registers, spilled = (int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill stores"))
    return Usage(registers, spilled, len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", ptx)))


def _embedded_ptx(card, program):
    """jax-triton, and Pallas after jax 0.10, compile while they lower. XLA passes the result on, and checks nothing."""
    calls = []

    def collect(operation):
        attributes = operation.attributes
        if "call_target_name" in attributes and "triton_kernel_call" in attributes["call_target_name"].value:
            config = attributes["mhlo.backend_config" if "mhlo.backend_config" in attributes else "backend_config"]
            calls.append((config["opaque"] if isinstance(config, ir.DictAttr) else config).value_bytes)
        return ir.WalkResult.ADVANCE

    card.lower(program).compiler_ir().operation.walk(collect)
    if not calls:
        return None
    (call,) = calls
    kernel = _fields(_fields(_fields(zlib.decompress(call))[1])[1])  # jaxlib's TritonKernel
    if (shared_bytes := kernel.get(3, 0)) > card.shared_bytes:
        raise ValueError(f"The kernel takes {shared_bytes} bytes of shared memory, and {card} has {card.shared_bytes}.")
    return kernel[4].decode()


def _dumped_ptx(card, program, folder):
    card.compile(program, xla_dump_to=folder, xla_dump_emitter_re="ptx")
    (ptx,) = (text for path in Path(folder).glob("*.ptx") if ".entry fold_attention" in (text := path.read_text()))
    return ptx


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
