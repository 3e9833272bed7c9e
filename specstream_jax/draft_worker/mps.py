"""NVIDIA's Multi-Process Service, without which two processes on a GPU only take turns."""

import math
import os
import shutil
import subprocess
from collections.abc import Sequence

from specstream_jax.draft_worker.gpus import Gpu
from specstream_jax.draft_worker.keeper import Keeper
from specstream_jax.draft_worker.socket_folder import socket_folder

CONTROL = "nvidia-cuda-mps-control"
PAPER_SHARE = 34 / 54  # the TPCs that the paper's draft has, of an A800's

_daemons: list[Keeper] = []  # held until this process ends, since its CUDA context is the daemon's client


class NoMps(Exception):
    """Says why not."""


def join_mps(gpus: Sequence[Gpu], cuda_started: bool) -> str:
    """Sets this process, and so its children, up as clients. Returns which daemon serves them."""
    control = shutil.which(CONTROL)
    if control is None:
        raise NoMps(f"{CONTROL} is not on the PATH")
    if _daemons:
        return "a private MPS daemon"
    if _answers(control):
        return "the running MPS daemon"
    if cuda_started:
        raise NoMps("JAX had started before MPS could. Restart, and make the LLM before any other use of JAX")
    folder = socket_folder("specstream-mps-")
    # The daemon renumbers the GPUs that it is given, so only UUIDs mean the same to it and to its clients.
    shared = {
        "CUDA_MPS_PIPE_DIRECTORY": str(folder),
        "CUDA_MPS_LOG_DIRECTORY": str(folder),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
    }
    keeper = Keeper("daemon", folder, [control], os.environ | shared)
    if not keeper.wait_until_ready():
        keeper.stop()
        raise NoMps(f"`{CONTROL} -d` failed")
    _daemons.append(keeper)
    os.environ.update(shared)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")  # MPS lowers it, which may serialise copy and compute
    return "a private MPS daemon"


def draft_limits(tpcs: int, gpu: Gpu) -> dict[str, str]:
    """For the draft's environment alone: the target keeps all of the GPU."""
    return {
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(min(100, math.ceil(100 * tpcs / gpu.tpcs))),
        "CUDA_MPS_CLIENT_PRIORITY": "1",  # below normal
    }


def _answers(control: str) -> bool:
    try:
        return not subprocess.run([control], input=b"get_server_list\n", capture_output=True, timeout=10).returncode
    except subprocess.TimeoutExpired:
        return False
