"""Results in a regular file, which the same command brings up to date with its requests as they now are."""

import hashlib
import itertools
import json
import logging
import os
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specstream_jax.files.journal import LineFile, encode_line, is_stream, replacing
from specstream_jax.files.lines import Line, batch_lines
from specstream_jax.files.requests import RequestFile
from specstream_jax.files.results import Results, error_of
from specstream_jax.files.run_note import RunNote

_CHECKSUM = "request_checksum"
_LABEL = ("id", "custom_id", "line")

_log = logging.getLogger("specstream")


class _Stored(NamedTuple):
    """A line of results, without its text."""

    label: str
    checksum: str | None
    failed: bool


class _Claim(NamedTuple):
    """Of a request to a stored answer."""

    line: int
    label: str
    checksum: str


class ResumableResults(Results):
    """Each answer carries a checksum of its request and of the run, by which it is found wherever its line has moved.

    An answer whose line is gone moves to OUTPUT.superseded, and from there back if the line returns.
    """

    resumable = True
    _file: LineFile
    _stored: list[_Stored]
    _done: dict[int, str]  # checksums by line number

    def begin(self, run: Mapping[str, Any]) -> None:
        if any(not stored.failed for stored in self._stored):  # errors alone bind nobody to their settings
            self._note.check(run)
        self._run_text = json.dumps(json.loads(json.dumps(run)), sort_keys=True)
        claims = self._claims([*self._stored, *_index(self._superseded)])
        kept = claims[: len(self._stored)]
        returned = claims[len(self._stored) :]
        gone = {place for place, stored in enumerate(self._stored) if not stored.failed and not kept[place]}
        # In this order, a kill between any two steps loses no answer.
        if gone:
            self._set_aside(gone)
        if any(returned) or not self._is_current(kept):
            self._file.replace(itertools.chain(_claimed(self.path, kept), _claimed(self._superseded, returned)))
        if any(returned):
            self._forget({place for place, claim in enumerate(returned) if claim})
        self._note.write(run)
        self._done = {claim.line: claim.checksum for claim in claims if claim}
        self.written = len(self._done)
        self._stored = []

    def missing(self) -> Iterator[Line]:
        for line in super().missing():
            # The checksum again, since the file may have been edited while the model loaded.
            if line.number not in self._done or self._done[line.number] != self._checksum(line):
                yield line

    def add(self, line: Line, fields: Mapping[str, Any]) -> None:
        super().add(line, {**fields, _CHECKSUM: self._checksum(line)} if error_of(fields) is None else fields)

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        self._note = RunNote(self.path)
        self._superseded = self.path.with_name(f"{self.path.name}.superseded")
        self._done = {}
        self._file = LineFile(self.path, durable=False)
        try:
            if self.path.stat().st_size and not self._note.exists:
                raise ValueError(
                    f"{self.path} exists, and no {self._note.path.name} says of which run. "
                    "Choose another output, or delete it."
                )
            self._stored = _index(self.path)
        except BaseException:
            self.close()
            raise

    def _write(self, record: Mapping[str, Any]) -> None:
        self._file.add(record)

    def _checksum(self, line: Line) -> str | None:
        content = line.content()
        return content and hashlib.sha256(f"{self._run_text}{content}".encode()).hexdigest()[:16]

    def _claims(self, stored: list[_Stored]) -> list[_Claim | None]:
        """One for each. Equal requests have an answer each, and one that is still in its place keeps its own."""
        claims: list[_Claim | None] = [None] * len(stored)
        if not stored:
            return claims
        unanswered: dict[str, _Claim] = {}
        for line in batch_lines(self._requests):
            if checksum := self._checksum(line):
                label = json.dumps(self._label(line))
                unanswered[label] = _Claim(line.number, label, checksum)
        unmarked = {place for place, answer in enumerate(self._stored) if not answer.failed and not answer.checksum}
        unchanged_lines = self._note.unchanged_lines(self._requests.path) if unmarked else 0
        for place, answer in enumerate(stored):
            claim = unanswered.get(answer.label)
            if claim and (answer.checksum == claim.checksum or (place in unmarked and claim.line <= unchanged_lines)):
                claims[place] = unanswered.pop(answer.label)
        moved: dict[str | None, list[_Claim]] = defaultdict(list)
        for claim in reversed(unanswered.values()):
            moved[claim.checksum].append(claim)
        for place, answer in enumerate(stored):
            if not claims[place] and moved.get(answer.checksum):
                claims[place] = moved[answer.checksum].pop()
        return claims

    def _is_current(self, kept: Sequence[_Claim | None]) -> bool:
        for stored, claim in zip(self._stored, kept, strict=True):
            if not claim or (claim.label, claim.checksum) != (stored.label, stored.checksum):
                return False
        return self._file.keep_if_whole()

    def _set_aside(self, places: Collection[int]) -> None:
        with replacing(self._superseded) as file:
            file.writelines(encode_line(record) for _, record in _records(self._superseded))
            file.writelines(encode_line(record) for place, record in _records(self.path) if place in places)
        _log.info("Answers to lines that have changed or gone: %d. They are now in %s.", len(places), self._superseded)

    def _forget(self, places: Collection[int]) -> None:
        with replacing(self._superseded) as file:
            file.writelines(encode_line(record) for place, record in _records(self._superseded) if place not in places)
        if not self._superseded.stat().st_size:
            self._superseded.unlink()


def open_results(path: Path, requests: RequestFile) -> Results:
    """Only files can be resumed."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Set output to a file, such as results.jsonl.")
    if path.is_file() and os.path.isfile(requests.path) and path.samefile(requests.path):
        raise ValueError(f"{path} is the input. Set output to another file.")
    if is_stream(path):
        return Results(path, requests)
    if os.path.isfile(requests.path):
        return ResumableResults(path, requests)
    if path.exists() and path.stat().st_size:
        raise ValueError(f"{path} exists, and only requests from a regular file can resume. Choose another output.")
    return Results(path, requests)


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """By their places, which blank lines do not change."""
    if not path.exists():
        return
    with path.open("rb") as file:
        filled = ((number, line) for number, line in enumerate(file, 1) if line.removeprefix(BOM_UTF8).strip())
        for place, (number, line) in enumerate(filled):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n"):  # torn by a kill
                    return
                record = None
            if not isinstance(record, dict) or "id" not in record:
                raise ValueError(f"{path}, line {number} is damaged. Delete the line; its request is answered again.")
            yield place, record


def _index(path: Path) -> list[_Stored]:
    stored = []
    for _, record in _records(path):
        label = {name: record[name] for name in _LABEL if name in record}
        stored.append(_Stored(json.dumps(label), record.get(_CHECKSUM), error_of(record) is not None))
    return stored


def _claimed(path: Path, claims: Sequence[_Claim | None]) -> Iterator[bytes]:
    """Under the labels that their lines now have."""
    for (_, record), claim in zip(_records(path), claims, strict=False):
        if claim:
            answer = {name: value for name, value in record.items() if name not in _LABEL}
            yield encode_line(json.loads(claim.label) | answer | {_CHECKSUM: claim.checksum})
