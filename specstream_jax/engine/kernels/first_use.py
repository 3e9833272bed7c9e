"""Trust on first use: no kernel serves a request on a kind of card before it has agreed with XLA there."""

import contextlib
import ctypes
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pallas_kernels
from pallas_kernels.runtime import Devices
from specstream_jax.core.cache_files import digest, write_json
from specstream_jax.core.progress import clear_progress, report_progress
from specstream_jax.engine.kernels import tuned
from specstream_jax.engine.kernels.comparing import KernelError, Use, attention_problems, compare, uses
from specstream_jax.engine.kernels.problems import ExpertsMatmul, cell_bits, expert_tiles
from specstream_jax.engine.kernels.recurrence import RecurrenceProblem
from specstream_jax.engine.kernels.weights import MatmulUse, host_rows_problem, matmul_problem, matmul_uses
from specstream_jax.executor import ExecutorShape

VERSION = 1  # a part of each file's name, so a file of another version is never read

_LIBRARIES = (
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "jax-triton",
    "triton",
    "nvidia-cuda-nvcc-cu12",  # these two hold ptxas
    "nvidia-cuda-nvcc",
)
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")  # WSL and some containers lack it
_HOST_REMEDY = "Use host_embedding=False, and report this with the output of `specstream doctor`."

_log = logging.getLogger("specstream")


def require_trust(shape: ExecutorShape, self_drafts: bool, folder: Path) -> None:
    """Raises a KernelError unless every kernel that this executor can launch passes, now or as the folder remembers."""
    chosen = uses(shape, self_drafts)
    matmuls = matmul_uses(shape)
    reads_host_rows = shape.model.host_embedding and (chosen or shape.model.devices.platform == "gpu")
    if not (chosen or reads_host_rows):
        return
    subject = _subject(shape, chosen, matmuls)
    path = folder / f"KernelCheck-v{VERSION}-{digest(subject)}.json"
    if _has_passed(path, subject):
        return
    report_progress("Checking the kernels", 0, 1, "model")
    try:
        problems = attention_problems(shape, chosen)
        if chosen and shape.model.config.experts:
            problems.append(ExpertsMatmul(shape))
        problems += [matmul_problem(shape.model.devices, use) for use in matmuls]
        host_rows = [host_rows_problem(shape.model)] if reads_host_rows else []
        problems += host_rows
        outcomes = compare(problems, shape.model.dtype)
        if chosen and shape.state:  # it computes in float32, whatever the model's dtype
            problems.append(RecurrenceProblem(shape.model.devices, shape.state.layout.sizes, shape.backend))
            outcomes += compare(problems[-1:], "float32")
    finally:
        clear_progress()
    errors = {}
    for problem, outcome in zip(problems, outcomes, strict=True):
        if outcome.fault:
            where = f"On this {tuned.card(shape.model.devices)}, the {shape.backend.name} kernel for {problem.name}"
            remedy = _HOST_REMEDY if problem in host_rows else _remedy(shape, folder)
            raise KernelError(f"{where} {outcome.fault}. {remedy}")
        errors[problem.name] = outcome.error
    report_progress("Checking the kernels", 1, 1, "model")
    try:
        write_json(path, {"version": VERSION, "subject": subject, "errors": errors})
    except OSError as error:
        _log.warning(
            "Every start will check the kernels anew (%s). Set JAX_COMPILATION_CACHE_DIR to a writable folder.", error
        )


def _has_passed(path: Path, subject: dict[str, Any]) -> bool:
    try:
        stored = json.loads(path.read_bytes())
        return stored["version"] == VERSION and stored["subject"] == subject
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return False


def _remedy(shape: ExecutorShape, folder: Path) -> str:
    remedy = "Use attention_backend=xla, which is slower, and report this with the output of `specstream doctor`."
    if not getattr(shape.backend, "tuned", None):
        return remedy
    path = tuned.path_for(folder, tuned.subject_of(shape))
    return f"Its launch settings are tuned ones: delete {path}, or run `specstream tune` again. If it stays: {remedy}"


def _subject(shape: ExecutorShape, chosen: Sequence[Use], matmuls: Sequence[MatmulUse]) -> dict[str, Any]:
    """All that a pass holds for, in JSON's types."""
    model = shape.model
    tiles = expert_tiles(shape)
    experts = {"hidden": model.config.hidden_size, "inner": model.intermediate_size, "tiles": tiles}
    launches = [{"form": use.form.value, "rows": use.rows, "slots": use.slots} | use.launch._asdict() for use in chosen]
    return tuned.subject_of(shape) | {
        "cards": sorted({device.device_kind for device in model.devices.mesh.devices}),
        "driver": _driver(model.devices),
        "libraries": _library_versions(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "source": _source_digest(),
        "launches": launches,
        "cell_bits": cell_bits(shape),
        "experts": experts if tiles else None,
        "delta_net": repr(shape.state.layout.sizes) if shape.state else None,
        "quantised": sorted(map(repr, matmuls)),
        "host_rows": model.config.hidden_size if model.host_embedding else None,
    }


def _driver(devices: Devices) -> str | None:
    if devices.platform != "gpu":
        return None
    cuda = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    module = ""
    with contextlib.suppress(OSError):
        module = _KERNEL_MODULE.read_text().partition("\n")[0]
    return f"CUDA {cuda.value} {module}".strip()


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _source_digest() -> str:
    files = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
