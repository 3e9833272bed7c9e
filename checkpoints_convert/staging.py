"""Makes a folder appear whole or not at all."""

import errno
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from checkpoints_convert.errors import CheckpointError

_BAD_PATH = (errno.EACCES, errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR, errno.EPERM, errno.EROFS)


def check_stageable(output: Path) -> None:
    """To be called before the work, since `staged` would fail only at its end."""
    if os.path.ismount(output) or output == Path.cwd():
        raise CheckpointError(f"{output} cannot be replaced in one step. Choose a new folder inside it as the output.")
    if os.path.exists(_workspace(output) / "old"):
        with _locked_workspace(output):
            pass  # Leaving it puts back the output that a killed run had moved aside.


@contextmanager
def staged(output: Path, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block succeeds.

    If `output` holds anything, `replaces` must list the files in it that go. All else there is kept.
    """
    try:
        with _locked_workspace(output) as workspace:
            new = workspace / "new"
            for leftover in (new, workspace / "old"):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                _sync(path)
            if replaces and output.exists():
                _keep_other_files(output, new, {output / name for name in replaces})
                output.rename(workspace / "old")
            new.rename(output)  # Fails rather than replace a folder that holds anything.
            _sync(output.parent)
    except CheckpointError:
        raise
    except (OSError, ValueError) as error:  # Orbax's storage layer reports a full disk as a ValueError.
        cause = str(error).partition(" [source locations")[0]
        kind = CheckpointError if getattr(error, "errno", None) in _BAD_PATH else OSError
        raise kind(f"Cannot write {output}: {cause}. Check its disk's space and permissions.") from error


def _workspace(output: Path) -> Path:
    # The name is fixed, so that the next run clears away what a killed one left.
    return output.with_name(f".{output.name}.partial")


@contextmanager
def _locked_workspace(output: Path) -> Iterator[Path]:
    workspace = _workspace(output)
    workspace.mkdir(parents=True, exist_ok=True)
    with (workspace / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another process is writing {output}. Wait, or choose another output.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        try:
            yield workspace
        finally:
            old = workspace / "old"
            # With both there, the swap was cut short, and the user's files may be nowhere else.
            if old.exists() and (workspace / "new").exists():
                old.rename(output)
            shutil.rmtree(workspace, ignore_errors=True)


def _keep_other_files(output: Path, new: Path, replaced: set[Path]) -> None:
    """They stay where they are until the swap, so that a kill loses none."""
    folders = {folder for file in replaced for folder in file.parents}

    def goes(path: Path) -> bool:
        return path in replaced or (path in folders and all(map(goes, path.iterdir())))

    def going(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if goes(Path(folder, name))]

    shutil.copytree(output, new, symlinks=True, ignore=going, copy_function=_link, dirs_exist_ok=True)
    for folder, _, _ in os.walk(new):
        _sync(Path(folder))


def _link(source: str, target: str) -> None:
    """A link takes no space, and a program that has the file open goes on writing to it."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target)
        _sync(Path(target))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
