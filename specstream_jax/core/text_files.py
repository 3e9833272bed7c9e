"""Reads text as people's editors save it."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator

FilePath = str | os.PathLike[str]

_NULS = "this holds NUL bytes, as UTF-16 with no byte-order mark does. Save the file as UTF-8."
_NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8."


def text_lines(path: FilePath) -> Iterator[str]:
    """In UTF-8, or what a byte-order mark says, with any line ends. Put each through `text_fault`."""
    with open_bytes(path) as raw:
        yield from as_text(path, raw)


def as_text(path: FilePath, raw: io.BufferedReader) -> io.TextIOWrapper:
    encoding = json.detect_encoding(raw.peek(4)[:4])
    if encoding.endswith(("-le", "-be")):  # no mark says so: it is a guess from NUL bytes
        raise ValueError(f"{path}, line 1: {_NULS}")
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


@contextlib.contextmanager
def open_bytes(path: FilePath) -> Iterator[io.BufferedReader]:
    """A failure to open, read or decode it becomes a ValueError that names it."""
    try:
        with open(os.path.expanduser(path), "rb") as raw:
            yield raw
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in a known encoding ({error}). Save it as UTF-8.") from None


def read_text(path: FilePath) -> str:
    lines = []
    for number, line in enumerate(text_lines(path), 1):
        if fault := text_fault(line):
            raise ValueError(f"{path}, line {number}: {fault}")
        lines.append(line)
    return "".join(lines)


def text_fault(line: str) -> str | None:
    """Why a line is no text, with the remedy."""
    if "\0" in line:
        return _NULS
    if not line.isascii() and line.encode(errors="ignore").decode() != line:  # bad bytes came as lone surrogates
        return _NOT_UTF8
    return None


def checksum(paths: Iterable[FilePath]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise _unreadable(path, error) from None
    return digest.hexdigest()[:16]


def _unreadable(path: FilePath, error: OSError) -> ValueError:
    return ValueError(f"Cannot read {path}: {error.strerror}. Check the path.")
