"""The devices that JAX finds, and the host memory that history can have."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from pallas_kernels import choose_backend
from pallas_kernels.runtime import Devices
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.draft_worker.gpus import Gpu, visible_gpus
from specstream_jax.engine import runtime
from specstream_jax.engine.kernels import tuned

_OLDEST_CAPABILITY = (8, 0)  # of the Triton kernels


class Usage(NamedTuple):
    """Of a GPU, as nvidia-smi reports it."""

    name: str
    driver: str
    used_bytes: int


def first_device() -> Devices:
    """JAX starts as it does for an engine."""
    return runtime.start_jax(Options(model="none"))


def check_machine(**given: Any) -> Iterator[Finding]:
    """`given` are options of the engine that is to run here."""
    options, usage = Options(model="none", **given), _usage()  # before this process takes any memory
    devices = runtime.start_jax(options)
    yield _platform(devices)
    for index, gpu in enumerate(visible_gpus() if devices.platform == "gpu" else []):
        yield judge_gpu(f"GPU {index}", gpu, usage.get(gpu.uuid), options)
    yield judge_host_memory(options, devices, runtime.free_host_bytes())
    yield from judge_tuning(options, devices, runtime.costs_folder())
    yield judge_compilation_cache(runtime.compilation_folder())


def judge_gpu(name: str, gpu: Gpu, usage: Usage | None, options: Options) -> Finding:
    detail = f"{usage.name}, driver {usage.driver}, " if usage else ""
    detail += f"{format_bytes(gpu.memory_bytes)}, compute capability {gpu.capability[0]}.{gpu.capability[1]}"
    figures = gpu._asdict() | (usage._asdict() if usage else {})
    if gpu.capability < _OLDEST_CAPABILITY and options.attention_backend != "xla":
        remedy = "The kernels need 8.0 (Ampere) or later. Choose another GPU, or use attention_backend=xla."
        return Finding(name, "failed", detail, remedy, figures)
    if usage and usage.used_bytes > (1 - options.gpu_memory_utilization) * gpu.memory_bytes:
        remedy = "Stop the programs that nvidia-smi lists, or lower gpu_memory_utilization."
        return Finding(name, "warning", f"{detail}; others hold {format_bytes(usage.used_bytes)}", remedy, figures)
    return Finding(name, "ok", detail, figures=figures)


def judge_host_memory(options: Options, devices: Devices, free: int) -> Finding:
    name = "pinned memory" if devices.platform == "gpu" else "host memory"
    try:
        budget = runtime.host_kv_budget(options, devices, free)
    except ValueError as error:
        problem, _, remedy = str(error).partition(". ")
        return Finding(name, "failed", problem, remedy)
    detail = f"history can have {format_bytes(budget)} of the {format_bytes(free)} that is free"
    figures = {"host_kv_bytes": budget, "free_bytes": free}
    if options.host_kv_bytes is None and budget < free // 2:
        remedy = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB holds it below the default of one half. Unset it, or raise it."
        return Finding(name, "warning" if budget else "failed", detail, remedy, figures)
    return Finding(name, "ok", detail, figures=figures)


def judge_tuning(options: Options, devices: Devices, folder: Path) -> Iterator[Finding]:
    """The settings that `specstream tune` has stored for this card and backend."""
    backend = options.attention_backend
    if backend == "auto":
        backend = choose_backend(backend, devices.platform).name
    in_use = {}
    for path in sorted(folder.glob(tuned.PATTERN)):
        try:
            file = tuned.TunedFile.read(path)
        except ValueError as error:
            yield Finding("tuned settings", "warning", f"{error} The defaults serve instead.", tuned.REMEDY)
            continue
        if (file.subject["card"], file.subject["backend"]) == (tuned.card(devices), backend):
            note = "; the defaults won" if file.settings == tuned.DEFAULTS else ""
            in_use[str(path)] = f"{file.model} ({tuned.describe(file.subject)}{note})"
    if in_use:
        detail = f"tuned settings are in use for models of the shape of {', '.join(in_use.values())}"
    elif devices.platform == "gpu":
        detail = "no tuned settings are in use, so the defaults serve; `specstream tune MODEL` may find faster ones"
    else:
        detail = "no tuned settings are in use, and a CPU has nothing to tune"
    yield Finding("tuning", "ok", detail, figures={"tuned_files": list(in_use)})


def judge_compilation_cache(folder: Path) -> Finding:
    name = "compilation cache"
    figures = {"folder": str(folder)}
    # JAX makes the folder when it first compiles.
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding(name, "ok", f"{folder}; delete it if JAX warns of an entry that it cannot read", figures=figures)
    remedy = "Every start compiles anew. Set JAX_COMPILATION_CACHE_DIR to a writable folder."
    return Finding(name, "warning", f"{folder} cannot be written", remedy, figures)


def _platform(devices: Devices) -> Finding:
    kind, count = jax.local_devices()[0].device_kind, jax.local_device_count()
    figures = {"platform": devices.platform, "device": kind, "devices": count, "cpu_cores": os.cpu_count()}
    if devices.platform == "gpu":
        return Finding("devices", "ok", f"JAX runs on {count} x {kind}", figures=figures)
    if not (shutil.which("nvidia-smi") or visible_gpus()):
        return Finding("devices", "ok", "there is no NVIDIA driver, so JAX runs on the CPU", figures=figures)
    if chosen := os.environ.get("JAX_PLATFORMS"):
        detail = f"there is an NVIDIA driver, but JAX_PLATFORMS={chosen} keeps JAX on the CPU"
        return Finding("devices", "warning", detail, "Unset JAX_PLATFORMS to use the GPU.", figures)
    remedy = (
        "Install the cuda13 extra (for drivers from 580 on) or the cuda12 extra. "
        "Then see that nvidia-smi lists the GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
    )
    return Finding("devices", "failed", "there is an NVIDIA driver, but JAX finds no GPU", remedy, figures)


def _usage() -> dict[str, Usage]:
    """By UUID. It lacks a GPU whose memory nvidia-smi cannot read."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=uuid,name,driver_version,memory.used", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines()]
    return {row[0]: Usage(row[1], row[2], int(row[3]) << 20) for row in rows if len(row) == 4 and row[3].isdigit()}
