"""Where the files lie. Ours are the regular files `specstream-kv/<fingerprint>/<key's first byte>/<key>.kv`."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offload.disk import format
from offload.disk.format import Name, Progress

MAX_NAME_BYTES = 64
FILE_WORK = 1 << 20  # as progress, listing or deleting a file counts for this many bytes
_HEX = f"(?:[0-9a-f]{{2}}){{1,{MAX_NAME_BYTES}}}"


class Entry(NamedTuple):
    name: Name
    size: int
    used_ns: int


class Tree:
    """A subfolder of the user's, whose own contents and permissions are left alone."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(path).expanduser().absolute() / "specstream-kv"
        self._unfinished = self.root / "unfinished"  # only the holder of the ledger's lock writes, so one name serves

    def path(self, name: Name) -> str:
        key = name.key.hex()
        return f"{self.root}/{name.fingerprint.hex()}/{key[:2]}/{key}.kv"

    def check(self) -> None:
        """Refuses a place that cannot be the user's alone."""
        for folder in (self.root, *self.root.parents):
            if folder.exists() and not folder.is_dir():
                raise ValueError(f"disk_kv_dir needs a folder, but {folder} is a file. Name a folder, or a new path.")
        if self.root.exists() and self.root.stat().st_uid != os.geteuid():
            raise ValueError(
                f"{self.root} belongs to another user. KV reveals its text, so users cannot share it. "
                "Set disk_kv_dir to a folder of your own."
            )

    def make(self) -> None:
        self.check()
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        if self.root.stat().st_mode & 0o077:
            self.root.chmod(0o700)

    def scan(self, progress: Progress) -> Iterator[Entry]:
        for model in _children(self.root, _HEX, stat.S_IFDIR):
            for group in _children(model.path, "[0-9a-f]{2}", stat.S_IFDIR):
                for file in _children(group.path, rf"(?={group.name}){_HEX}\.kv", stat.S_IFREG):
                    name = Name(bytes.fromhex(model.name), bytes.fromhex(file.name.removesuffix(".kv")))
                    status = file.stat(follow_symlinks=False)
                    progress(FILE_WORK)
                    yield Entry(name, status.st_size, status.st_mtime_ns)

    def size(self, name: Name) -> int:
        try:
            return os.lstat(self.path(name)).st_size
        except FileNotFoundError:
            return 0

    def read(self, name: Name, progress: Progress) -> format.Record:
        with open(self.path(name), "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise format.Unusable("belongs to another user")
            return format.read(file, name, progress)

    def publish(self, name: Name, pieces: Sequence[np.ndarray], progress: Progress) -> None:
        """There is no fsync: what a power cut tears fails its checksum."""
        path = Path(self.path(name))
        self.clear_unfinished()
        try:
            with open(self._unfinished, "xb", opener=open_private) as file:
                format.write(file, pieces, progress)
            path.parent.parent.mkdir(0o700, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            os.replace(self._unfinished, path)
        finally:
            self.clear_unfinished()

    def clear_unfinished(self) -> None:
        self._unfinished.unlink(missing_ok=True)

    def delete(self, name: Name) -> None:
        path = Path(self.path(name))
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # they go only when they are empty
            path.parent.rmdir()
            path.parent.parent.rmdir()


def unwatched(count: int) -> None:
    """The `Progress` of work that has no deadline."""


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _children(folder: str | Path, pattern: str, kind: int) -> Iterator[os.DirEntry[str]]:
    """Links are not followed, and what vanishes meanwhile or cannot be read is passed over."""
    with contextlib.suppress(OSError), os.scandir(folder) as children:
        for child in children:
            with contextlib.suppress(OSError):
                if re.fullmatch(pattern, child.name) and stat.S_IFMT(child.stat(follow_symlinks=False).st_mode) == kind:
                    yield child
