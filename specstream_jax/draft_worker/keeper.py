"""A small process that outlives its parent just long enough to clean up after it, even after SIGKILL.

It watches its standard input, a pipe that closes when the parent ends. It imports only the standard library.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

READY = "ready"  # a file in the keeper's folder
_LONGEST_PAUSE = 30.0  # seconds
_GRACE = 3.0


class Keeper:
    """Runs `command` in one of the roles below. At the end it stops what it started, and removes `folder`."""

    def __init__(self, role: str, folder: Path, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.folder = folder
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, role, str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is meant for the parent
        )

    def wait_until_ready(self) -> bool:
        """False if the command failed to start."""
        while not (self.folder / READY).exists():
            if self._process.poll() is not None:
                return False
            time.sleep(0.02)
        return True

    def stop(self) -> None:
        # A byte as well as the end, since a forked process may hold the pipe open.
        self._process.communicate(b"\n" if self._process.returncode is None else None)


def _parent_has_gone(timeout: float | None) -> bool:
    return bool(select.select([sys.stdin], [], [], timeout)[0])


def _keep_child(folder: Path, command: list[str]) -> None:
    """The child writes READY. If it dies after that, it is started again."""
    pause = 0.1
    while True:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        started = time.monotonic()
        while child.poll() is None:
            if _parent_has_gone(0.1):
                return _stop(child)
        pause = 0.1 if time.monotonic() - started > 10 * _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
        if not (folder / READY).exists() or _parent_has_gone(pause):
            return


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Gently first: an MPS client that is killed with work in flight can harm the other clients."""
    child.terminate()
    child.send_signal(signal.SIGCONT)
    try:
        child.wait(_GRACE)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def _keep_daemon(folder: Path, command: list[str]) -> None:
    """`command` is MPS's control program."""
    if subprocess.run([*command, "-d"], stdin=subprocess.DEVNULL).returncode == 0:
        (folder / READY).touch()
        _parent_has_gone(None)
        subprocess.run(command, input=b"quit\n")  # returns once the last client has left


if __name__ == "__main__":
    role, folder, *command = sys.argv[1:]
    # From then on the input reads as ended, as if the parent had gone.
    signal.signal(signal.SIGTERM, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno()))
    try:
        {"child": _keep_child, "daemon": _keep_daemon}[role](Path(folder), command)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
