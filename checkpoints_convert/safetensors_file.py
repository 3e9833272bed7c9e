"""Reads a safetensors file: a header's length, a JSON header, then the tensors' bytes.

The safetensors library checks the file. It would copy each tensor, though, and keep the whole file
mapped while it is open. Here each array owns a mapping of just its bytes, which goes when the array does.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from checkpoints_convert.errors import damaged
from checkpoints_convert.lfs import refuse_lfs_pointer
from checkpoints_convert.shapes import Shape
from checkpoints_convert.stored import STORED_DTYPES, StoredTensor

_DTYPE_NAMES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_LENGTH_BYTES = 8


def list_safetensors(path: Path) -> dict[str, StoredTensor]:
    header, data_start = _read_header(path)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape = tuple(entry["shape"])
        dtype = _DTYPE_NAMES.get(entry["dtype"], entry["dtype"])
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(path, shape, dtype, partial(_map, path, offset, shape, dtype))
    return tensors


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        refuse_lfs_pointer(path)
        # safe_open refuses overlaps, gaps, and bytes that are missing or left over.
        with path.open("rb") as file, safe_open(path, "numpy"):
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            return json.loads(file.read(length)), _LENGTH_BYTES + length
    except OSError as error:
        raise damaged(path, error.strerror or error) from error
    except ValueError as error:
        raise damaged(path, error) from error
    except SafetensorError as error:
        detail = str(error).removeprefix("Error while deserializing header: ")
        raise damaged(path, f"it is truncated, damaged or not a safetensors file ({detail})") from error


def _map(path: Path, offset: int, shape: Shape, dtype: str) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, STORED_DTYPES[dtype], "r", offset, shape))
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error
