"""A model in one GGUF file or split over several, checked to be all there."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from checkpoints_convert.errors import CheckpointError, damaged, first_of
from checkpoints_convert.gguf.header import Header, TensorInfo
from checkpoints_convert.gguf.names import HEADER_SUFFIX, MAGIC, part_names
from checkpoints_convert.lfs import refuse_lfs_pointer
from checkpoints_convert.settings import Settings


@dataclass(frozen=True)
class GGUFFile:
    path: Path
    metadata: Settings
    tensors: Mapping[str, TensorInfo]

    @property
    def has_data(self) -> bool:
        return self.path.suffix != HEADER_SUFFIX


def open_file(path: Path) -> GGUFFile:
    """`path` may be any part of a split model."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part.name for part in parts if not part.exists()]:
        raise CheckpointError(f"{path} is a part of a split model, and needs {first_of(missing)} beside it.")
    headers = [_read_header(part) for part in parts]
    tensors: dict[str, TensorInfo] = {}
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        _check_place(part, header, number, len(parts))
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(part, f"the tensor {tensor.name} is there twice")
    return GGUFFile(parts[0], Settings(str(parts[0]), headers[0].metadata), tensors)


def metadata_digest(path: Path) -> bytes:
    """It changes with the config, the tokenizer or a chat template."""
    return hashlib.sha256(repr(open_file(path).metadata.values).encode()).digest()


def holds_header(path: Path) -> bool:
    """Whether this much of a file's start is all of its header."""
    try:
        _parse(path)
    except EOFError:
        return False
    return True


def _read_header(path: Path) -> Header:
    status = path.stat()
    return _cached_header(path, status.st_size, (status.st_ino, status.st_mtime_ns))


@functools.lru_cache(maxsize=32)
def _cached_header(path: Path, size: int, version: object) -> Header:
    """A command asks for the config, the tokenizer and the template in turn."""
    try:
        header = _parse(path)
    except EOFError:
        raise damaged(path, f"it is cut short: its {size} bytes end inside its header") from None
    if path.suffix != HEADER_SUFFIX:
        needed = max((tensor.end for tensor in header.tensors), default=0)
        if needed > size:
            raise damaged(path, f"it is cut short: it has {size} bytes, and its tensors need {needed}")
    return header


def _parse(path: Path) -> Header:
    from checkpoints_convert.gguf.reader import parse_header

    try:
        start = refuse_lfs_pointer(path)
        if not start.startswith(MAGIC):
            raise ValueError(f"it is not a GGUF file, as it begins with {start!r}" if start else "it is empty")
        return parse_header(path)
    except OSError as error:
        raise damaged(path, error.strerror) from error
    except (ValueError, KeyError) as error:
        raise damaged(path, error) from error


def _check_place(path: Path, header: Header, number: int, count: int) -> None:
    # llama-gguf-split writes a count of 0 when it merges.
    own_count = header.metadata.get("split.count") or 1
    own_number = header.metadata.get("split.no", 0)
    if (own_number, own_count) != (number, count):
        raise CheckpointError(
            f"{path} has split.no {own_number} and split.count {own_count}, which its name does not agree with. "
            "Keep the names of a split model's files, which end as in -00001-of-00003.gguf."
        )
