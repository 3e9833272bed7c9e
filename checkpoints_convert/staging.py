"""Makes a folder appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from checkpoints_convert.errors import CheckpointError


def check_stageable(output: Path) -> None:
    """To be called before the work, since `staged` would fail only at its end."""
    if os.path.ismount(output) or output == Path.cwd():
        raise CheckpointError(f"{output} cannot be replaced in one step. Choose a new folder inside it as the output.")


@contextmanager
def staged(output: Path, *, replace: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block succeeds."""
    try:
        with _staged(output, replace) as folder:
            yield folder
    except CheckpointError:
        raise
    except (OSError, ValueError) as error:  # Orbax's storage layer reports a full disk as a ValueError.
        cause = str(error).partition(" [source locations")[0]
        raise CheckpointError(f"Cannot write {output}: {cause}. Check its disk's space and permissions.") from error


@contextmanager
def _staged(output: Path, replace: bool) -> Iterator[Path]:
    # The name is fixed, so that the next run clears away what a killed one left.
    workspace = output.with_name(f".{output.name}.partial")
    workspace.mkdir(parents=True, exist_ok=True)
    new, old = workspace / "new", workspace / "old"
    with (workspace / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another process is writing {output}. Wait, or choose another output.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        try:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                _sync(path)
            if replace and output.exists():
                output.rename(old)
            new.rename(output)  # Fails rather than replace a folder that holds anything.
            _sync(output.parent)
        finally:
            if old.exists() and not output.exists():
                old.rename(output)
            shutil.rmtree(workspace, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
