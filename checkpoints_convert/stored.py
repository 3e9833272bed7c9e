"""A tensor that is still in its file, and the arithmetic of its types."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from checkpoints_convert.config import DTYPES
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.shapes import Shape

Loader = Callable[[], np.ndarray]

# Those of plain weights, and those that only quantised ones have.
STORED_DTYPES = DTYPES | {name: np.dtype(name) for name in ("int8", "int32", "int64")}
STORED_DTYPES["float8_e4m3fn"] = np.dtype(ml_dtypes.float8_e4m3fn)

_BLOCK = 2**18  # values
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    shape: Shape
    dtype: str  # A key of STORED_DTYPES, or else the file's own word for a type that cannot be loaded.
    load: Loader

    def is_all_zero(self) -> bool:
        return self.dtype in STORED_DTYPES and not self.load().astype(np.float32).any()


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """False too for types that cannot be loaded. It stops at the first block that differs."""
    if first.shape != second.shape or not {first.dtype, second.dtype} <= STORED_DTYPES.keys():
        return False
    one = first.load().reshape(-1)
    other = second.load().reshape(-1)
    blocks = (slice(start, start + _BLOCK) for start in range(0, one.size, _BLOCK))
    return all(np.array_equal(_bits(one[block]), _bits(other[block])) for block in blocks)


def _bits(values: np.ndarray) -> np.ndarray:
    """Floats in the type that holds all the others. As bits, a NaN equals itself."""
    return values if values.dtype.kind == "i" else values.astype(np.float32).view(np.uint32)


def cast(name: str, array: np.ndarray, dtype: str | None) -> np.ndarray:
    """Refuses to overflow. With no `dtype`, the array keeps its own."""
    if dtype is None or array.dtype == DTYPES[dtype]:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(DTYPES[dtype])
    if np.count_nonzero(np.isinf(result)) > np.count_nonzero(np.isinf(array)):
        raise CheckpointError(f"{name} holds values too large for {dtype}. Pass --dtype=float32.")
    return result


def add_product(name: str, weight: np.ndarray, left: np.ndarray, right: np.ndarray, dtype: str) -> np.ndarray:
    """Sums in float32 and rounds once, to `dtype`, without a float32 copy of the whole weight."""
    merged = np.empty(weight.shape, DTYPES[dtype])
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        merged[rows] = cast(name, weight[rows].astype(np.float32) + left[rows] @ right, dtype)
    return merged
