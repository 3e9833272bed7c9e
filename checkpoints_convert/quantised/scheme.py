"""How quantised matrices are stored, whatever file they came from."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

ArraySpec = tuple[tuple[int, ...], str]  # a shape and a dtype


@dataclass(frozen=True)
class Scheme:
    """A weight is `scale * (code - zero point) - minimum`, and a group of a row's inputs shares all but the code."""

    bits: int  # 4, 5, 6 or 8
    group: int  # inputs; all of them for a scale per channel. A row's last group may be short.
    scale_dtype: str  # "bfloat16", "float16" or "float32"
    offset: Literal["constant", "zeros", "minima"] = "constant"  # "zeros" and "minima" are stored for each group
    zero_point: int = 0  # of a constant offset
    fp8: bool = False  # whether a code is the bits of a float8_e4m3fn, and not an unsigned integer
    # Inputs, or 0. A group's scale and minimum are then each an int8 times a float that so many inputs share.
    super_group: int = 0
    reordered: bool = False  # whether the inputs were sorted to bring each group's together

    @classmethod
    def symmetric(cls, bits: int, group: int, scale_dtype: str) -> Self:
        return cls(bits, group, scale_dtype, zero_point=2 ** (bits - 1))

    @classmethod
    def integers(cls, bits: int, group: int, scale_dtype: str, symmetric: bool, reordered: bool) -> Self:
        scheme = cls.symmetric(bits, group, scale_dtype) if symmetric else cls(bits, group, scale_dtype, "zeros")
        return replace(scheme, reordered=reordered)

    @classmethod
    def float8(cls, group: int, scale_dtype: str) -> Self:
        return cls(8, group, scale_dtype, fp8=True)

    def array_specs(self, shape: tuple[int, ...]) -> dict[str, ArraySpec]:
        """Those of a `QuantisedMatrix` of this shape."""
        *rows, inputs = shape
        groups = (*rows, math.ceil(inputs / self.group))
        specs = {"codes": (shape, "uint8")}
        for name in ("scales", "minima") if self.offset == "minima" else ("scales",):
            specs[name] = (groups, "int8" if self.super_group else self.scale_dtype)
            if self.super_group:
                specs[f"super_{name}"] = ((*rows, math.ceil(inputs / self.super_group)), self.scale_dtype)
        if self.offset == "zeros":
            specs["zeros"] = (groups, "uint8")
        if self.reordered:
            specs["order"] = ((*rows[:-1], inputs), "int32")
        return specs

    def for_pieces(self, inputs: int, size: int) -> Self:
        """That of runs of `size` of a matrix's inputs. Where a cut would fall inside a group, groups get smaller."""
        if size == inputs:
            return self

        def shrunk(span: int) -> int:
            return size if span >= inputs else math.gcd(span, size)

        return replace(self, group=shrunk(self.group), super_group=self.super_group and shrunk(self.super_group))


Named = tuple[tuple[str, Scheme], ...]


@dataclass(frozen=True)
class Schemes:
    """Those of a model's quantised matrices, by the names in shapes.py. A matrix that is not listed is plain."""

    shared: Named
    layers: tuple[Named, ...]
    mtp: Named = ()  # of the MTP head's layer

    @classmethod
    def of(
        cls,
        shared: Mapping[str, Scheme],
        layers: Iterable[Mapping[str, Scheme]],
        mtp: Mapping[str, Scheme] | None = None,
    ) -> Self | None:
        """None if every matrix is plain."""
        schemes = cls(_named(shared), tuple(map(_named, layers)), _named(mtp or {}))
        return schemes if schemes.shared or any(schemes.layers) or schemes.mtp else None


def _named(schemes: Mapping[str, Scheme]) -> Named:
    return tuple(sorted(schemes.items()))
