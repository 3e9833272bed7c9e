"""MPS, the driver and libsmctrl as stand-ins, in real processes."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from specstream_jax.draft_worker.gpus import visible_gpus
from specstream_jax.draft_worker.keeper import Keeper
from specstream_jax.draft_worker.socket_folder import socket_folder
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.draft_worker.worker_process import limit_tpcs
from tests import tiny

CONTROL = """#!/bin/sh
pipes="${CUDA_MPS_PIPE_DIRECTORY:-$STAND_IN/default}"
if [ "$1" = -d ]; then
    echo "start $CUDA_VISIBLE_DEVICES" >> "$STAND_IN/log"
    [ -z "$FAIL" ] && touch "$pipes/control"
else
    [ -e "$pipes/control" ] || exit 1
    read command
    if [ "$command" = quit ]; then echo quit >> "$STAND_IN/log"; fi
fi
"""
LIBRARY = """
#include <stdlib.h>
#include <string.h>
unsigned long long mask;
void libsmctrl_set_global_mask(unsigned long long given) { mask = given; }
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11 * device, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, getenv("MIG") ? 0xAB : 0x11 * device, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80ULL << 30; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { *value = name == 16 ? 108 : name == 75 ? 8 : 0; return 0; }
"""
# Places a draft as on a GPU, but with a sleeper for a worker. It says what each side was given, then waits.
PARENT = """
import json, logging, os, sys, tempfile
from pathlib import Path
from unittest import mock
from specstream_jax.engine import runtime
from specstream_jax.draft_worker import placement
from specstream_jax.draft_worker.keeper import Keeper
from specstream_jax.core.options import Options
from specstream_jax.engine.opening import open_models

logging.basicConfig(level="INFO")
runtime.may_use_gpu = lambda: True
options = Options(model=sys.argv[1], draft_model=sys.argv[1], draft_placement="process", tensor_parallel=2)
placed = placement.place_draft(options, open_models(options))
with mock.patch.object(placement, "WorkerProcess") as worker, mock.patch.object(placement, "_connect"):
    placed.drafter()
draft, environment, *_ = worker.call_args.args
folder = Path(tempfile.mkdtemp())
keeper = Keeper("child", folder, ["sh", "-c", f"touch {folder}/ready; kill -STOP $$"], environment)
keeper.wait_until_ready()
cuda = [{name: value for name, value in each.items() if name.startswith("CUDA_")} for each in (os.environ, environment)]
shares = [placed.target_options.gpu_memory_utilization, draft.gpu_memory_utilization]
print(json.dumps([*cuda, shares]), flush=True)
input()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for the CUDA driver needs a C compiler")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=LIBRARY, text=True, check=True)
    return path


def run_and_kill(library, folder, **variables):
    """What the parent said before its SIGKILL, once all that it started has gone."""
    for name in ("bin", "tmp"):
        (folder / name).mkdir()
    (folder / "bin" / "nvidia-cuda-mps-control").write_text(CONTROL)
    (folder / "bin" / "nvidia-cuda-mps-control").chmod(0o755)
    (folder / "log").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "XLA_CLIENT"))}
    environment |= {"PATH": f"{folder}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(library.parent)}
    environment |= {"STAND_IN": str(folder), "TMPDIR": f"{folder}/tmp"} | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tiny.TINY / "qwen3"], env=environment, text=True, **pipes
    ) as parent:
        said = parent.stdout.readline()
        assert said, parent.stderr.read()
        started = psutil.Process(parent.pid).children(recursive=True)
        assert len(started) >= 2
        parent.kill()
        notices = parent.stderr.read()  # ends once no process holds the pipe
    deadline = time.monotonic() + 30
    while any(map(is_alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list((folder / "tmp").iterdir())
    target, draft, shares = json.loads(said)
    assert not Path(target.get("CUDA_MPS_PIPE_DIRECTORY", folder / "none")).exists()
    return target, draft, shares, notices, (folder / "log").read_text().splitlines()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_private_daemon_caps_the_draft_alone_and_nothing_outlives_sigkill(library, tmp_path):
    target, draft, shares, notices, log = run_and_kill(library, tmp_path)
    gpus = "GPU-00000000-0000-0000-0000-000000000000,GPU-11111111-1111-1111-1111-111111111111"
    assert log == [f"start {gpus}", "quit"]
    assert target["CUDA_VISIBLE_DEVICES"] == gpus
    assert draft == target | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "63", "CUDA_MPS_CLIENT_PRIORITY": "1"} != target
    assert 0 < shares[1] < shares[0] < sum(shares) < 0.9
    assert "private MPS daemon, capped at the threads of 34 of 54 TPCs" in notices


def test_a_running_daemon_is_joined_and_left_running(library, tmp_path):
    (tmp_path / "default").mkdir()
    (tmp_path / "default" / "control").touch()
    target, _, _, notices, log = run_and_kill(library, tmp_path)
    assert (target, log) == ({}, [])
    assert "running MPS daemon" in notices


def test_without_mps_it_says_that_the_two_take_turns(library, tmp_path):
    target, draft, _, notices, _ = run_and_kill(library, tmp_path, FAIL="1")
    assert target == draft == {}
    assert "only take turns" in notices


def test_a_mig_instance_is_named_by_its_own_uuid(library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.setenv("MIG", "1")
    assert visible_gpus()[0].uuid == "MIG-abababab-abab-abab-abab-abababababab"


@pytest.mark.parametrize("depth", [0, 1, 30])
def test_a_socket_fits_its_private_folder_however_long_tmpdir_is(monkeypatch, depth):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        parent = Path(root, *["a-scheduled-job"] * depth)
        parent.mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(parent))
        folder = socket_folder("specstream-")
        Endpoint(f"ipc://{folder}/draft", None, listen=True).close()
        assert folder.stat().st_mode & 0o777 == 0o700
        assert folder.is_relative_to(parent) == (depth < 30)
        shutil.rmtree(folder)


def test_the_mask_turns_off_every_tpc_past_the_allocation(library):
    limit_tpcs(str(library), 34)
    assert ctypes.c_uint64.in_dll(ctypes.CDLL(library), "mask").value == 0xFFFF_FFFC_0000_0000


def test_a_keeper_that_is_told_to_end_takes_its_child_along(tmp_path):
    keeper = Keeper("child", tmp_path, ["sh", "-c", f"touch {tmp_path}/ready; exec sleep 60"], os.environ)
    assert keeper.wait_until_ready()
    [child] = psutil.Process(keeper._process.pid).children()
    keeper._process.terminate()
    keeper._process.wait(30)
    assert not is_alive(child) and not tmp_path.exists()
