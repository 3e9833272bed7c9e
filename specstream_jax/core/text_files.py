"""Reads text as people's editors save it."""

import codecs
import hashlib
import io
import os
from collections.abc import Iterable, Iterator

FilePath = str | os.PathLike[str]

NOT_TEXT = "this is not UTF-8. Save the file as UTF-8."
_MARKS = {  # UTF-32's start with UTF-16's, and so come first
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def text_lines(path: FilePath) -> Iterator[str]:
    """In UTF-8, or what a byte-order mark says, with any line ends. Bad bytes come as lone surrogates."""
    try:
        with open(os.path.expanduser(path), "rb") as raw:
            start = raw.peek(4)[:4]
            encoding = next((name for marks, name in _MARKS.items() if start.startswith(marks)), "utf-8-sig")
            if encoding == "utf-8-sig" and b"\0" in start:
                raise UnicodeError("NUL bytes, as in UTF-16 with no byte-order mark")
            yield from io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in a known encoding ({error}). Save it as UTF-8.") from None


def read_text(path: FilePath) -> str:
    lines = list(text_lines(path))
    for number, line in enumerate(lines, 1):
        if not is_text(line):
            raise ValueError(f"{path}, line {number}: {NOT_TEXT}")
    return "".join(lines)


def is_text(line: str) -> bool:
    return line.isascii() or line.encode(errors="ignore").decode() == line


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
