"""Whether two processes can share a GPU through MPS."""

import subprocess
from collections.abc import Iterator

import jax.numpy as jnp

from specstream_jax.diagnostics.findings import Finding, Skip
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.draft_worker import mps
from specstream_jax.draft_worker.gpus import Gpu, visible_gpus
from specstream_jax.engine import runtime

REMEDY = (
    f"Only draft_placement=process needs MPS. Install the driver's compute utilities, which hold {mps.CONTROL}, "
    "and see that no other user's MPS server has the GPU."
)


def check_mps() -> Iterator[Finding]:
    try:
        _, daemon = join()
    except mps.NoMps as reason:
        yield Finding("MPS", "warning", str(reason), REMEDY)
        return
    try:
        first_device()
        jnp.ones(1).block_until_ready()
    except RuntimeError as error:  # as on a virtual GPU, where the daemon starts but its server cannot
        yield Finding("MPS", "warning", f"JAX cannot start under {daemon}: {error}", REMEDY)
        return
    if count_clients():
        yield Finding("MPS", "ok", f"JAX runs as a client of {daemon}")
    else:
        yield Finding("MPS", "warning", f"JAX did not become a client of {daemon}", REMEDY)


def join() -> tuple[Gpu, str]:
    """The first GPU and the daemon that serves it. JAX must not have started."""
    if not (runtime.may_use_gpu() and (gpus := visible_gpus())):
        raise Skip("no GPU is in use")
    return gpus[0], mps.join_mps(gpus[:1], cuda_started=False)


def count_clients() -> int:
    return sum(len(_ask(f"get_client_list {server}")) for server in _ask("get_server_list"))


def _ask(question: str) -> list[str]:
    """The process ids in the daemon's answer."""
    answer = subprocess.run([mps.CONTROL], input=question + "\n", capture_output=True, text=True).stdout
    return [line for line in map(str.strip, answer.splitlines()) if line.isdigit()]
