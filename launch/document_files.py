"""Reads a document's text, or says how to make text of it."""

import os
import shlex
import stat
from pathlib import PurePath
from typing import NamedTuple

from specstream_jax.core.text_files import as_text, open_bytes, text_fault

MAX_CHARACTERS = 2**25  # about 8 million tokens of English. No more is read of a file

_LIBREOFFICE = "soffice --headless --convert-to"
_PANDOC = "pandoc {file} -t plain --wrap=none -o {text}"
_OCR = "tesseract {file} stdout > {text}"
# By a file's first bytes: what it is, and the command that makes text of it.
_FORMATS = {
    b"%PDF-": ("a PDF", "pdftotext -layout {file} {text}"),
    b"{\\rtf": ("an RTF file", _PANDOC),
    b"\xd0\xcf\x11\xe0": ("an Office file", f"{_LIBREOFFICE} txt {{file}}"),
    b"PK\x03\x04": ("a ZIP archive", "unzip {file}"),
    b"\x1f\x8b": ("compressed", "gzip -dc {file} > {text}"),
    b"\x89PNG": ("an image", _OCR),
    b"\xff\xd8\xff": ("an image", _OCR),
}
# Office's formats share two containers, so only the name tells them apart.
_BY_SUFFIX = {
    ".docx": ("a Word file", _PANDOC),
    ".odt": ("an OpenDocument file", _PANDOC),
    ".epub": ("an e-book", _PANDOC),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), ("a spreadsheet", f"{_LIBREOFFICE} csv {{file}}")),
    **dict.fromkeys((".pptx", ".ppt", ".odp"), ("a presentation", f"{_LIBREOFFICE} pdf {{file}}, then pdftotext")),
}
_IF_BINARY = "If it is a binary file, export it as plain text from the program that made it."


class Document(NamedTuple):
    path: str
    text: str
    is_file: bool  # and not a pipe
    whole: bool  # if not, `text` is only its start
    characters: int  # of all of it, estimated from a file's size where it is not whole

    @property
    def size_known(self) -> bool:
        return self.whole or self.is_file


def read_document(path: str) -> Document:
    if os.path.isdir(os.path.expanduser(path)):
        raise ValueError(f"{path} is a folder. Give each of its files its own --document.")
    with open_bytes(path) as raw:
        _refuse_known_format(path, raw.peek(8))
        status = os.fstat(raw.fileno())
        is_file = stat.S_ISREG(status.st_mode)
        try:
            reader = as_text(path, raw)
        except ValueError as error:
            raise ValueError(f"{error} {_IF_BINARY}") from None
        text = reader.read(MAX_CHARACTERS + 1)
        whole = len(text) <= MAX_CHARACTERS
        characters = len(text) if whole or not is_file else len(text) * status.st_size // raw.tell()
    if text_fault(text):
        raise _not_text(path, text)
    text = text.removesuffix("\x1a").rstrip()  # editors differ in how they end a file
    if whole and not text:
        raise ValueError(f"{path} holds no text. If it was made from a scanned PDF, run ocrmypdf on that first.")
    return Document(path, text, is_file, whole, characters)


def _refuse_known_format(path: str, start: bytes) -> None:
    for signature, known in _FORMATS.items():
        if start.startswith(signature):
            kind, command = _BY_SUFFIX.get(PurePath(path).suffix.lower(), known)
            raise ValueError(f"{path} is {kind}, not plain text. Make text of it: {_filled(command, path)}")


def _not_text(path: str, text: str) -> ValueError:
    number, line = next((number, line) for number, line in enumerate(text.split("\n"), 1) if text_fault(line))
    iconv = _filled("From Windows' Western encoding, for one: iconv -f cp1252 -t utf-8 {file} > {text}", path)
    return ValueError(f"{path}, line {number}: {text_fault(line)} {_IF_BINARY if chr(0) in text else iconv}")


def _filled(command: str, path: str) -> str:
    stem, suffix = os.path.splitext(path)
    text = f"{stem}.utf8.txt" if suffix.lower() == ".txt" else f"{stem}.txt"  # never the file itself
    return command.format(file=shlex.quote(path), text=shlex.quote(text))
