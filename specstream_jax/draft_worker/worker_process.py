"""The draft worker as a child process: how it is started, and what it runs."""

import ctypes
import dataclasses
import json
import os
import signal
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path

from specstream_jax.core.options import Options
from specstream_jax.draft_worker.keeper import READY, Keeper
from specstream_jax.draft_worker.socket_folder import socket_folder

TPC_MASK_BITS = 64
_PR_SET_PDEATHSIG = 1


class WorkerProcess:
    def __init__(
        self, options: Options, environment: Mapping[str, str], mask: tuple[str, int] | None = None, snapshots: int = 0
    ) -> None:
        """`options` describe the draft as the worker's own model. `mask` is a libsmctrl and the TPCs to allow.

        A hybrid draft may keep so many `snapshots` of its state.
        """
        folder = socket_folder("specstream-")
        self.address = f"ipc://{folder}/draft"
        given = {"options": dataclasses.asdict(options), "folder": str(folder), "mask": mask, "snapshots": snapshots}
        orders = json.dumps(given)
        # The child finds these packages wherever a notebook or script did.
        environment = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._keeper = Keeper("child", folder, [sys.executable, "-m", __name__, orders], environment)
        self._finalize = weakref.finalize(self, self._keeper.stop)  # for an LLM that is dropped without being closed
        try:
            if not self._keeper.wait_until_ready():
                raise ValueError(
                    "The draft's process ended as it started, and has said why on stderr. "
                    "Mend that, or use draft_placement=inline."
                )
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._finalize()


def limit_tpcs(library: str, tpcs: int) -> None:
    """A set bit turns a TPC off."""
    ctypes.CDLL(library).libsmctrl_set_global_mask(ctypes.c_uint64(~((1 << tpcs) - 1) % 2**TPC_MASK_BITS))


def _serve(options: Options, folder: Path, mask: tuple[str, int] | None, snapshots: int) -> None:
    from specstream_jax.draft_worker.hosting import draft_worker
    from specstream_jax.engine.assembly import check_kernels, plan_for_this_machine
    from specstream_jax.engine.opening import open_models
    from specstream_jax.models import load_weights

    models = open_models(options)
    shape = plan_for_this_machine(options, models.target.config, None).target
    if mask:
        limit_tpcs(*mask)
    check_kernels(shape)
    weights = load_weights(shape.model, models.target, "the draft")
    worker = draft_worker(options, shape, weights, models.tokenizer, f"ipc://{folder}/draft", snapshots)
    worker.shares_devices = True
    stopped: list[object] = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    (folder / READY).touch()
    while not stopped:
        worker.receive(0 if worker.busy else 0.1)
        if worker.busy:
            worker.work()
    worker.close()


if __name__ == "__main__":
    if sys.platform == "linux":  # should the keeper itself be killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    given = json.loads(sys.argv[1])
    try:
        _serve(Options(**given["options"]), Path(given["folder"]), given["mask"], given["snapshots"])
    except (ValueError, OSError) as error:
        sys.exit(f"specstream's draft process: {error}")
