"""A private folder for Unix sockets."""

import os
import tempfile
from pathlib import Path

_LONGEST_PARENT = 56  # bytes. A socket's whole path may have 103 on macOS, and 107 on Linux


def socket_folder(prefix: str) -> Path:
    """Only this user may enter it. Batch schedulers set a TMPDIR under which no socket's path would fit."""
    parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) <= _LONGEST_PARENT
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent if fits else "/tmp"))
