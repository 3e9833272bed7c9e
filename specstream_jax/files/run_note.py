"""OUTPUT.run, which says what the results in OUTPUT came from."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specstream_jax.core.text_files import FilePath, checksum
from specstream_jax.files.journal import another_run, first_difference, replacing

VERSION = 2
_KIND = "specstream_generate"
_INPUT = "the input's checksum"  # of version 1, whose results have no checksums of their own


class RunNote:
    def __init__(self, output: Path) -> None:
        self._output = output
        self.path = output.with_name(f"{output.name}.run")
        self._run: dict[str, Any] | None = None
        self._input_checksum: str | None = None
        if self.path.exists() and self.path.stat().st_size:
            self._read()

    @property
    def exists(self) -> bool:
        return self._run is not None

    def check(self, run: Mapping[str, Any]) -> None:
        if difference := first_difference(self._run or {}, run):
            raise another_run(self._output, difference)

    def unchanged_lines(self, requests: FilePath) -> float:
        """How many, from the top, the note proves to be as they were. Only version 1 notes the input.

        Its one checksum cannot tell a corrected line from a changed or deleted one, so only additions at the end pass.
        """
        if self._input_checksum is None:
            return 0
        if (now := checksum([requests])) == self._input_checksum:
            return math.inf
        for count, earlier in _checksums_of_beginnings(requests):
            if earlier == self._input_checksum:
                return count
        raise ValueError(
            f"{requests} has changed, and the release that began {self._output} did not note which line each "
            "result answers. Restore the input and run the command once; after that it may change. Or, if no "
            f"line with an answer was changed or moved, replace {self._input_checksum} by {now} in {self.path}."
        )

    def write(self, run: Mapping[str, Any]) -> None:
        if self._run is None or self._input_checksum or first_difference(self._run, run):
            with replacing(self.path) as file:
                file.write(json.dumps({_KIND: VERSION, "run": run}, indent=1).encode() + b"\n")

    def _read(self) -> None:
        try:
            note = json.loads(self.path.read_bytes())
            version = note[_KIND]
            if version in (1, VERSION):
                self._run = dict(note["run"])
                self._input_checksum = self._run.pop(_INPUT) if version == 1 else None
                return
        except (OSError, ValueError, TypeError, KeyError):
            raise ValueError(f"{self.path} exists, and is no note of a run. Choose another output.") from None
        raise ValueError(f"{self.path} has format {version}. Upgrade SpecStream, or choose another output.")


def _checksums_of_beginnings(path: FilePath) -> Iterator[tuple[int, str]]:
    """What `checksum` gave while the file had only so many lines, with and without the end of the last."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for count, line in enumerate(file, 1):
            text = line.rstrip(b"\r\n")
            for part in (text, line[len(text) :]):
                digest.update(part)
                yield count, hashlib.sha256(digest.digest()).hexdigest()[:16]
