"""A quantised matrix on the host, as plain arrays that can be cut and joined."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import ml_dtypes
import numpy as np
from jaxtyping import Float32, Int, Int32, Shaped, UInt8

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.quantised.scheme import Scheme

FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)  # by code

_BLOCK = 2**18  # values, so that the temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """The scheme says which arrays there are. Leading axes count experts. Arrays may be read-only, and strided."""

    scheme: Scheme
    codes: UInt8[np.ndarray, "*experts out in"] = field(repr=False)
    scales: Shaped[np.ndarray, "*experts out groups"] = field(repr=False)
    zeros: UInt8[np.ndarray, "*experts out groups"] | None = field(default=None, repr=False)
    minima: Shaped[np.ndarray, "*experts out groups"] | None = field(default=None, repr=False)
    super_scales: Shaped[np.ndarray, "*experts out super_groups"] | None = field(default=None, repr=False)
    super_minima: Shaped[np.ndarray, "*experts out super_groups"] | None = field(default=None, repr=False)
    # Column j of the codes multiplies the input order[j], so the product is `x[order] @ sorted_weights.T`.
    order: Int32[np.ndarray, "*experts in"] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        found = {name: (array.shape, array.dtype.name) for name, array in self.arrays.items()}
        if found != (wanted := self.scheme.array_specs(self.shape)):
            raise ValueError(f"{self.scheme} needs the arrays {wanted}, not {found}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """`QuantisedMatrix(scheme, **arrays)` is the same matrix."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def dequantise(self) -> Float32[np.ndarray, "*experts out in"]:
        """With the inputs in the model's order. This defines what the arrays mean."""
        weights = np.empty(self.shape, np.float32)
        for rows in row_blocks(self.shape):
            block = self.rows(rows)._sorted_weights()
            if self.order is None:
                weights[..., rows, :] = block
            else:
                np.put_along_axis(weights[..., rows, :], self.order[..., None, :], block, -1)
        return weights

    def rows(self, index: slice | Int[np.ndarray, " picked"]) -> Self:
        """Those outputs, of every expert. A slice gives views."""
        return self._with_rows(lambda array: array[..., index, :])

    def row_piece(self, index: int, size: int) -> Self:
        """The `index`-th run of `size` outputs, with weights of zero past the end."""
        return self._with_rows(lambda array: _padded(array[..., index * size : (index + 1) * size, :], -2, size))

    def column_piece(self, index: int, size: int) -> Self:
        """The `index`-th run of `size` columns of the codes, with weights of zero past the end.

        Its scheme is `scheme.for_pieces`. A reordered matrix's piece multiplies that run of `x[order]`.
        """
        inputs, start = self.shape[-1], index * size
        scheme = self.scheme.for_pieces(inputs, size)
        arrays = {"codes": _padded(self.codes[..., start : start + size], -1, size)}
        for name in self.arrays.keys() - {"codes", "order"}:
            old, new = (of.super_group if name.startswith("super") else of.group for of in (self.scheme, scheme))
            firsts = np.arange(start, min(start + size, inputs), new)
            arrays[name] = _padded(self.arrays[name][..., firsts // old], -1, math.ceil(size / new))
        if start < inputs < start + size:  # The last group's scale covers some of the padding.
            last = (inputs - start - 1) // scheme.group
            zero = scheme.zero_point if self.zeros is None else arrays["zeros"][..., last, None]
            arrays["codes"][..., inputs - start :] = zero
        return type(self)(replace(scheme, reordered=False), **arrays)

    def can_join(self, other: "QuantisedMatrix") -> bool:
        """Whether the two can be the rows of one matrix."""
        return self.scheme == other.scheme and (self.order is None or np.array_equal(self.order, other.arrays["order"]))

    @classmethod
    def join_rows(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        if not all(first.can_join(part) for part in parts):
            raise ValueError("Matrices that differ in their scheme or in their order of inputs cannot be joined.")
        names = first.arrays.keys() - {"order"}
        joined = {name: np.concatenate([part.arrays[name] for part in parts], -2) for name in names}
        return cls(first.scheme, order=first.order, **joined)

    @classmethod
    def stack(cls, count: int, expert: Callable[[int], Self]) -> Self:
        """Experts of one scheme, of which only one at a time is held besides the result."""
        first = expert(0)
        stacked = {name: np.empty((count, *array.shape), array.dtype) for name, array in first.arrays.items()}
        for index in range(count):
            matrix = expert(index) if index else first
            if matrix.scheme != first.scheme:
                raise ValueError("Experts that differ in their scheme cannot be stacked.")
            for name, array in matrix.arrays.items():
                stacked[name][index] = array
        return cls(first.scheme, **stacked)

    def _with_rows(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays = {name: array if name == "order" else change(array) for name, array in self.arrays.items()}
        return type(self)(self.scheme, **arrays)

    def _sorted_weights(self) -> Float32[np.ndarray, "*experts out in"]:
        weights = FP8_VALUES[self.codes] if self.scheme.fp8 else self.codes.astype(np.float32)
        weights -= self.scheme.zero_point if self.zeros is None else self._for_each_weight("zeros")
        weights *= self._for_each_weight("scales")
        if self.minima is not None:
            weights -= self._for_each_weight("minima")
        return weights

    def _for_each_weight(self, name: str) -> Float32[np.ndarray, "*experts out in"]:
        def spread(array: np.ndarray, span: int) -> np.ndarray:
            return np.repeat(array.astype(np.float32), span, -1)[..., : self.shape[-1]]

        values = spread(self.arrays[name], self.scheme.group)
        shared = self.arrays.get(f"super_{name}")
        return values if shared is None else values * spread(shared, self.scheme.super_group)


Tensor = np.ndarray | QuantisedMatrix


def dequantised(tensor: Tensor) -> np.ndarray:
    """An array stays as it is."""
    return tensor.dequantise() if isinstance(tensor, QuantisedMatrix) else tensor


def arrays_of(tensor: Tensor) -> list[np.ndarray]:
    """All that a checksum needs, in a fixed order."""
    return list(tensor.arrays.values()) if isinstance(tensor, QuantisedMatrix) else [tensor]


def check_finite(scales: np.ndarray, name: str, path: object) -> np.ndarray:
    if not np.isfinite(scales.astype(np.float32)).all():
        raise CheckpointError(
            f"{name} in {path} holds a scale that is not finite. Download the model again, or choose another release."
        )
    return scales


def row_blocks(shape: Sequence[int], values: int = _BLOCK) -> Iterator[slice]:
    """Runs along the axis before the last, each of about so many values."""
    step = max(1, values // (math.prod(shape[:-2]) * shape[-1]))
    return (slice(start, min(start + step, shape[-2])) for start in range(0, shape[-2], step))


def _padded(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return np.pad(array, widths)
