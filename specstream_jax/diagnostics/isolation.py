"""Runs a check in a process of its own: a kernel that faults leaves CUDA unusable, and one that hangs never returns."""

import dataclasses
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specstream_jax.diagnostics.findings import Finding, Skip

_GRACE_SECONDS, _LOG_CHARACTERS = 1.0, 6000


def run_isolated(name: str, check: str, arguments: Mapping[str, Any], seconds: float) -> list[Finding]:
    """`check` is "module:function", a generator of findings. Those that it gave before a crash are kept."""
    with tempfile.TemporaryDirectory(prefix="specstream-check-") as folder:
        output, log = Path(folder, "findings"), Path(folder, "log")
        output.touch()
        command = [sys.executable, "-m", __name__, name, check, json.dumps(arguments), str(output)]
        with log.open("wb") as sink:
            status = _wait(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, env=child_environment()),
                seconds,
            )
        *lines, _ = output.read_text().split("\n")  # a process that was killed may leave half a line
        findings, said = [Finding(**json.loads(line)) for line in lines], log.read_text(errors="replace").strip()
    if status == 0:
        return findings
    if status is None:
        detail, remedy = f"did not end within {seconds:.0f} s", "Stop other work on this machine, and try again."
    else:
        detail = f"ended by signal {-status}" if status < 0 else f"ended with status {status}"
        remedy = "Its last output:\n" + "\n".join(said.splitlines()[-8:]) if said else "Look for a lack of memory."
    return [*findings, Finding(name, "failed", detail, remedy, {"log": said[-_LOG_CHARACTERS:]})]


def child_environment() -> dict[str, str]:
    """A child imports what this process would, and takes only the GPU memory that it needs."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit status, or None if the time ran out."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()  # and no wait, since a process that is stuck in the driver may never end


def _run_here(name: str, check: str, arguments: str, output: str) -> None:
    def write(finding: Finding) -> None:
        with open(output, "a") as file:
            print(json.dumps(dataclasses.asdict(finding)), file=file)

    try:
        for finding in pkgutil.resolve_name(check)(**json.loads(arguments)):
            write(finding)
    except Skip as reason:
        write(Finding(name, "skipped", str(reason)))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
