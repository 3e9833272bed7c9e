"""A clone made without Git LFS holds a small text file in the place of each large one."""

from pathlib import Path

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> bytes:
    """Returns the first bytes of any other file. The ValueError is a cause, to which the caller adds the path."""
    with path.open("rb") as file:
        start = file.read(len(_POINTER))
    if start == _POINTER:
        raise ValueError("it is a Git LFS pointer, which `git lfs pull` replaces with the file itself")
    return start
