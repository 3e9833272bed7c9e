"""The results of a file of requests, written so that the same command can finish an interrupted run."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specstream_jax.files.journal import LineFile, another_run, first_difference, naming, write_line
from specstream_jax.files.requests import RequestFile, RequestLine

VERSION = 1
_KIND = "specstream_generate"


class Results:
    """For a pipe or a device, which cannot be read back. Also counts what is written."""

    resumable = False

    def __init__(self, path: Path, requests: RequestFile) -> None:
        self.path, self._requests = path, requests
        ids = Counter(json.dumps(line.id) for line in requests) if os.path.isfile(requests.path) else None
        self.total = None if ids is None else ids.total()
        self.written, self.failed, self.first_error = 0, 0, ""
        self._repeated = {key for key, count in (ids or {}).items() if count > 1}
        self._done: set[tuple[str, int | None]] = set()
        if self.total == 0 or not os.path.exists(requests.path):
            next(self.missing())  # says why it cannot be read
        self._open()

    def begin(self, run: Mapping[str, Any]) -> None:
        """`run` is all that decides the results."""

    def missing(self) -> Iterator[RequestLine]:
        line = None
        for line in self._requests:
            if _key(self._label(line)) not in self._done:
                yield line
        if line is None:
            raise ValueError(f"{self._requests.path} holds no requests. Write one JSON object on each line.")

    def add(self, line: RequestLine, fields: Mapping[str, Any]) -> None:
        record = {**self._label(line), **fields}
        self._write(record)
        self._count(record)

    def close(self) -> None:
        self._stream.close()

    def _open(self) -> None:
        self._stream = self.path.open("ab", buffering=0)

    def _write(self, record: Mapping[str, Any]) -> None:
        with naming(self.path):
            write_line(self._stream, record)

    def _label(self, line: RequestLine) -> dict[str, Any]:
        return {"id": line.id} | ({"line": line.number} if json.dumps(line.id) in self._repeated else {})

    def _count(self, record: Mapping[str, Any]) -> None:
        self.written, self.failed = self.written + 1, self.failed + ("error" in record)
        self.first_error = self.first_error or record.get("error", "")


class ResumableResults(Results):
    """The file holds results alone. What they came from is noted in another beside it."""

    resumable = True

    def begin(self, run: Mapping[str, Any]) -> None:
        if not self.written:
            with naming(self._note):
                self._note.write_text(json.dumps({_KIND: VERSION, "run": run}, indent=1) + "\n")
        elif difference := first_difference(self._run, run):
            raise another_run(self.path, difference)

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        self._file, self._note = LineFile(self.path, durable=False), self.path.with_name(f"{self.path.name}.run")
        try:
            if self.path.stat().st_size:
                self._run = self._read_note()
                self._read_results()
        except BaseException:
            self.close()
            raise

    def _write(self, record: Mapping[str, Any]) -> None:
        self._file.add(record)

    def _read_note(self) -> Mapping[str, Any]:
        try:
            note = json.loads(self._note.read_bytes())
            if note[_KIND] == VERSION:
                return dict(note["run"])
        except (OSError, ValueError, TypeError, KeyError):
            raise ValueError(
                f"{self.path} exists, and no {self._note.name} says of which run. Choose another output, or delete it."
            ) from None
        raise ValueError(f"{self._note} has format {note[_KIND]}. Upgrade SpecStream, or choose another output.")

    def _read_results(self) -> None:
        for number, line in self._file.lines():
            try:
                if line.strip():
                    self._done.add(_key(record := json.loads(line)))
                    self._count(record)
            except (ValueError, TypeError, KeyError):
                raise ValueError(
                    f"{self.path}, line {number} is damaged. Delete the line, and its request is answered again."
                ) from None


def open_results(path: Path, requests: RequestFile) -> Results:
    """Only files can be resumed. /dev/stdout is none, even where it leads to one."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Set output to a file, such as results.jsonl.")
    if path.is_file() and os.path.isfile(requests.path) and path.samefile(requests.path):
        raise ValueError(f"{path} is the input. Set output to another file.")
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file()):
        return Results(path, requests)
    if os.path.isfile(requests.path):
        return ResumableResults(path, requests)
    if path.exists() and path.stat().st_size:
        raise ValueError(f"{path} exists, and only requests from a regular file can resume. Choose another output.")
    return Results(path, requests)


def _key(record: Mapping[str, Any]) -> tuple[str, int | None]:
    return json.dumps(record["id"]), record.get("line")
