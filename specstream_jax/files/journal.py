"""Files that grow a JSON line at a time, so that a killed run can go on where it was."""

import contextlib
import fcntl
import io
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from specstream_jax.core.text_files import FilePath


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """For writes, whose errors do not say which file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Mend that, and run the same command again.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the file's place in one step, with its permissions, and behind any link to it."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Such as a pipe, which cannot be read back or replaced. /dev/stdout is one, even where it leads to a file."""
    return path.absolute().parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file())


def encode_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def write_line(file: io.FileIO, record: Mapping[str, Any]) -> int:
    """Unbuffered, so that no error waits for the file's closing. Returns its size."""
    line = rest = encode_line(record)
    while rest:
        rest = rest[file.write(rest) :]
    return len(line)


def another_run(path: Path, difference: str, remedy: str = "choose another output") -> ValueError:
    return ValueError(f"{path} is of another run: {difference}. Restore that, or {remedy}.")


class LineFile:
    """Held by one process at a time. A last line without its end was torn by a kill, and goes when one is added."""

    def __init__(self, path: FilePath, durable: bool = True) -> None:
        """A line survives a kill at once, and if `durable` also a power cut, for which it waits on the disk."""
        self.path, self._durable = Path(path).expanduser(), durable
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{self.path} is not a regular file. Set output to a file, such as answers.jsonl.")
        self._file = self._hold(self.path)
        self._whole_bytes = 0

    def could_start_with(self, start: bytes) -> bool:
        return start.startswith(os.pread(self._file.fileno(), len(start), 0))

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """The whole ones, with their numbers. Only those that were read stay, once a line is added."""
        self._whole_bytes = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    self._whole_bytes += len(line)
                    yield number, line

    def start_over(self) -> None:
        self._whole_bytes = 0

    def keep_if_whole(self) -> bool:
        """For a caller that has read the lines by itself. False if the last lacks its end."""
        size = os.fstat(self._file.fileno()).st_size
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            return False
        self._whole_bytes = size
        return True

    def replace(self, lines: Iterable[bytes]) -> None:
        with contextlib.ExitStack() as undo:
            with replacing(self.path) as file:
                held = undo.enter_context(self._hold(Path(file.name)))  # before another run can find it
                file.writelines(lines)
            undo.pop_all()
        self._file.close()
        self._file = held
        self.keep_if_whole()

    def add(self, record: Mapping[str, Any]) -> None:
        with naming(self.path):
            self._file.truncate(self._whole_bytes)
            size = write_line(self._file, record)
            if self._durable:
                os.fsync(self._file.fileno())
        self._whole_bytes += size

    def close(self) -> None:
        self._file.close()

    def _hold(self, path: Path) -> io.FileIO:
        try:
            file = path.open("a+b", buffering=0)
        except OSError as error:
            raise ValueError(f"Cannot write {self.path}: {error.strerror}. Choose another output.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"Another run is writing {self.path}. Wait for it, or choose another output.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        return file


class Journal:
    """A header that describes the run, and then its records. One that holds records changes only when one is added."""

    def __init__(self, path: FilePath, kind: str, version: int, parse: Callable[[Any], Any] = dict) -> None:
        """`kind` is the header's first key. `parse` makes a record of a line's value."""
        self._file, self._kind, self._version = LineFile(path), kind, version
        self.path, self.records, self._run = self._file.path, list[Any](), dict[str, Any]()
        try:
            self._read(parse)
        except BaseException:
            self.close()
            raise

    def begin(self, run: Mapping[str, Any]) -> None:
        if not self.records:  # A run that failed before its first record binds nobody to its settings.
            self._file.start_over()
            self._file.add({self._kind: self._version, "run": run})
        elif difference := first_difference(self._run, run):
            raise self.refusal(difference)

    def began_with(self, name: str) -> Any:
        """One of the run's settings, if there are records that are bound to it."""
        return self._run.get(name) if self.records else None

    def refusal(self, difference: str) -> ValueError:
        return another_run(self.path, difference)

    def add(self, record: Mapping[str, Any]) -> None:
        self._file.add(record)

    def close(self) -> None:
        self._file.close()

    def _read(self, parse: Callable[[Any], Any]) -> None:
        if not self._file.could_start_with(f'{{"{self._kind}": '.encode()):
            raise ValueError(f"{self.path} exists, and is no file of answers. Choose another output.")
        version = self._version
        for number, line in self._file.lines():
            try:
                if number == 1:
                    header = json.loads(line)
                    if (version := header[self._kind]) != self._version:
                        break
                    self._run = dict(header["run"])
                elif line.strip():
                    self.records.append(parse(json.loads(line)))
            except (ValueError, TypeError, KeyError):
                remedy = "Choose another output" if number == 1 else "Delete the line, and its work is done again"
                raise ValueError(f"{self.path}, line {number} is damaged. {remedy}.") from None
        if version != self._version:
            raise ValueError(
                f"{self.path} has format {version}, and this release reads format {self._version}. "
                "Upgrade SpecStream, or choose another output."
            )


def first_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Between the settings of a run as they were stored and as they are, in words."""
    now = json.loads(json.dumps(now))
    for name in {**now, **then}:
        if then.get(name) != now.get(name):
            old, new = (json.dumps(each[name]) if name in each else "the default" for each in (then, now))
            return f"{name} was {old}, and is now {new}"
    return None
