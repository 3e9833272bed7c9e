"""A record's file: a preamble with the checksum, a JSON header, and the arrays. docs/memory.md has the layout."""

import io
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

VERSION = 1
_MAGIC = b"SPECSKV\n"
_PREAMBLE = struct.Struct("<8sII16s")  # magic, version, the header's length, checksum
_ALIGNMENT = 64
_BLOCK_BYTES = 1 << 20  # hashed while the read has left it in the core's cache
_MAX_HEADER_BYTES = 1 << 24

Progress = Callable[[int], None]  # told of the bytes that were moved


class Name(NamedTuple):
    fingerprint: bytes
    key: bytes


class Record(NamedTuple):
    arrays: dict[str, np.ndarray]
    kind: str
    tokens: int
    parent: bytes | None
    meta: dict[str, Any]


class Header(NamedTuple):
    """What listings and eviction need. It is read without the checksum, so nothing else may rely on it."""

    tokens: int
    parent: bytes | None
    description: dict[str, Any]


class Unusable(Exception):
    """Its message completes "The file ..."."""


def encode(name: Name, record: Record, description: Mapping[str, Any]) -> list[np.ndarray]:
    """The file's bytes in pieces, which share the memory of contiguous arrays."""
    places, pieces, offset = {}, [], 0
    for label, array in record.arrays.items():
        array = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
        places[label] = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        padding = np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
        pieces += [array.ravel().view(np.uint8), padding]
        offset += array.nbytes + padding.nbytes
    fields = {
        "description": description,
        "kind": record.kind,
        "tokens": record.tokens,
        "parent": record.parent and record.parent.hex(),
        "meta": record.meta,
        "arrays": places,
    }
    header = json.dumps(fields).encode()
    header += b" " * (-(_PREAMBLE.size + len(header)) % _ALIGNMENT)
    pieces.insert(0, np.frombuffer(header, np.uint8))
    checksum = _checksum(name, len(header))
    for piece in pieces:
        checksum.update(piece.data)
    preamble = _PREAMBLE.pack(_MAGIC, VERSION, len(header), checksum.digest())
    return [np.frombuffer(preamble, np.uint8), *pieces]


def write(file: io.BufferedIOBase, pieces: Sequence[np.ndarray], progress: Progress) -> None:
    for piece in pieces:
        for block in _blocks(piece):
            progress(file.write(block))


def read(file: io.FileIO, name: Name, progress: Progress) -> Record:
    header_bytes, expected = _read_preamble(file)
    size = os.fstat(file.fileno()).st_size - _PREAMBLE.size
    if size < header_bytes:
        raise Unusable("is cut short")
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -(spare.ctypes.data + header_bytes) % _ALIGNMENT
    body = spare[start : start + size]
    checksum = _checksum(name, header_bytes)
    for block in _blocks(body):
        _fill(file, block)
        checksum.update(block)
        progress(len(block))
    if checksum.digest() != expected:
        raise Unusable("is damaged")
    fields = json.loads(body[:header_bytes].tobytes())
    arrays = {label: _view(body[header_bytes:], **place) for label, place in fields["arrays"].items()}
    return Record(arrays, fields["kind"], fields["tokens"], _parent(fields), fields["meta"])


def read_header(path: str) -> Header:
    """An empty one if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            header_bytes, _ = _read_preamble(file)
            fields = json.loads(file.read(header_bytes))
        return Header(int(fields["tokens"]), _parent(fields), dict(fields["description"]))
    except (OSError, Unusable, ValueError, KeyError, TypeError):
        return Header(0, None, {})


def _read_preamble(file: io.FileIO) -> tuple[int, bytes]:
    preamble = bytearray(_PREAMBLE.size)
    _fill(file, memoryview(preamble))
    magic, version, header_bytes, checksum = _PREAMBLE.unpack(preamble)
    if magic == _MAGIC and version != VERSION:
        raise Unusable(f"has format version {version}, and this SpecStream reads version {VERSION}")
    if magic != _MAGIC or header_bytes > _MAX_HEADER_BYTES:
        raise Unusable("is damaged")
    return header_bytes, checksum


def _checksum(name: Name, header_bytes: int) -> xxhash.xxh3_128:
    """It starts from the name, so a sound file in another's place fails too."""
    return xxhash.xxh3_128(f"{VERSION} {name.fingerprint.hex()} {name.key.hex()} {header_bytes}\n".encode())


def _blocks(array: np.ndarray) -> Iterator[memoryview]:
    for start in range(0, array.size, _BLOCK_BYTES):
        yield array.data[start : start + _BLOCK_BYTES]


def _fill(file: io.FileIO, block: memoryview) -> None:
    while block:
        count = file.readinto(block)
        if not count:
            raise Unusable("is cut short")
        block = block[count:]


def _view(data: np.ndarray, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    element = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return data[offset : offset + math.prod(shape) * element.itemsize].view(element).reshape(shape)


def _parent(fields: Mapping[str, Any]) -> bytes | None:
    return bytes.fromhex(fields["parent"]) if fields["parent"] else None
