"""Writes and counts the results of a file of requests."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specstream_jax.files.journal import naming, write_line
from specstream_jax.files.lines import Line, batch_lines
from specstream_jax.files.requests import RequestFile


class Results:
    """For a pipe or a device, which cannot be read back."""

    resumable = False

    def __init__(self, path: Path, requests: RequestFile) -> None:
        self.path, self._requests = path, requests
        labels = (json.dumps(line.label) for line in batch_lines(requests))
        ids = Counter(labels) if os.path.isfile(requests.path) else None
        self.total = None if ids is None else ids.total()
        self.written, self.failed, self.first_error = 0, 0, ""
        self._repeated = {key for key, count in (ids or {}).items() if count > 1}
        if self.total == 0 or not os.path.exists(requests.path):
            next(self._lines())  # says why it cannot be read
        self._open()

    def begin(self, run: Mapping[str, Any]) -> None:
        """`run` is all that decides the results."""

    def missing(self) -> Iterator[Line]:
        return self._lines()

    def add(self, line: Line, fields: Mapping[str, Any]) -> None:
        record = {**self._label(line), **fields}
        self._write(record)
        self._count(record)

    def close(self) -> None:
        self._stream.close()

    def _lines(self) -> Iterator[Line]:
        line = None
        for line in batch_lines(self._requests):
            yield line
        if line is None:
            raise ValueError(f"{self._requests.path} holds no requests. Write one JSON object on each line.")

    def _open(self) -> None:
        self._stream = self.path.open("ab", buffering=0)

    def _write(self, record: Mapping[str, Any]) -> None:
        with naming(self.path):
            write_line(self._stream, record)

    def _label(self, line: Line) -> dict[str, Any]:
        return line.label | ({"line": line.number} if json.dumps(line.label) in self._repeated else {})

    def _count(self, record: Mapping[str, Any]) -> None:
        self.written += 1
        if (error := error_of(record)) is not None:
            self.failed += 1
            self.first_error = self.first_error or error


def error_of(record: Mapping[str, Any]) -> str | None:
    """The message, in either shape."""
    error = record.get("error")
    return error.get("message", "") if isinstance(error, dict) else error
