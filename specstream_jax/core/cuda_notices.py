"""Keeps JAX's CUDA plugin from announcing, four times over, that a machine without a GPU has none."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NOTICES = (b"Could not find cuda drivers", b"before absl::InitializeLog()")
_STDERR = 2


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def import_jax_quietly() -> None:
    """Only where the plugin would speak up. Elsewhere JAX is left for whoever needs it to import."""
    if "jax" not in sys.modules and _plugin_is_idle():
        with without_cuda_notices():
            importlib.import_module("jax")


@contextlib.contextmanager
def without_cuda_notices() -> Iterator[None]:
    """Its libraries write these as they are loaded, before any setting is read. All other output follows at the end."""
    if not _plugin_is_idle() or sys.stderr is None:
        yield
        return
    with tempfile.TemporaryFile() as captured, open(os.dup(_STDERR), "wb") as original:
        os.dup2(captured.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
            captured.seek(0)
            original.writelines(line for line in captured if not any(notice in line for notice in _NOTICES))


def _plugin_is_idle() -> bool:
    return has_cuda_plugin() and not has_nvidia_driver()
