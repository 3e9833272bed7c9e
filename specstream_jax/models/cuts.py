"""One description of each weight gives its shape, its sharding and how a device's piece is cut from a checkpoint."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int

from checkpoints_convert import QuantisedMatrix, Scheme, Tensor
from specstream_jax.models import pieces

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]  # on one device
    split: int | None  # the axis that devices share, or None if each holds it whole
    cut: Callable[[Tensors, int], Tensor]  # from a checkpoint's tensors and the device's index
    scheme: Scheme | None = None  # of the piece, if it stays quantised
    host: bool = False  # in pinned host memory
    float32: bool = False  # whatever the model's dtype


# Each value is a `Weight`. Matrices that would be fused, but are not quantised alike, are a tuple of them.
Inventory = dict[str, Any]


@dataclass(frozen=True)
class Runs:
    """Which runs of an axis each device holds."""

    of_device: Sequence[Sequence[int]]
    size: int

    @classmethod
    def even(cls, devices: int, size: int) -> "Runs":
        return cls([[device] for device in range(devices)], size)

    def merged(self) -> "Runs":
        """As one run for each device, if they are all in order. That copies less, and cuts fewer groups."""
        in_turn = list(itertools.chain(*self.of_device))
        return self.even(len(self.of_device), self.length) if in_turn == list(range(len(in_turn))) else self

    @property
    def length(self) -> int:
        """On each device."""
        return len(self.of_device[0]) * self.size

    def places(self, count: int) -> Int[np.ndarray, " count"]:
        """Where each of the checkpoint's indices lies, once all devices' pieces are put end to end."""
        held = (np.ravel(self.of_device)[:, None] * self.size + np.arange(self.size)).ravel()
        return np.argsort(held)[:count]


def whole(name: str, *shape: int, float32: bool = False) -> Inventory:
    return {name: Weight(shape, None, lambda tensors, _: tensors[name], float32=float32)}


def by_outputs(
    matrices: Mapping[str, Runs], experts: tuple[int, ...], inputs: int, schemes: Mapping[str, Scheme]
) -> Weight | tuple[Weight, ...]:
    """Matrices with the same inputs, of which each device holds some outputs. Neighbours that are alike are fused."""

    def kind(name: str) -> object:
        scheme = schemes.get(name)
        return name if scheme and scheme.reordered else scheme

    weights = []
    for _, names in itertools.groupby(matrices, kind):
        fused = {name: matrices[name] for name in names}
        shape = (*experts, sum(runs.length for runs in fused.values()), inputs)
        weights.append(Weight(shape, len(experts), partial(cut_outputs, fused), schemes.get(next(iter(fused)))))
    return weights[0] if len(weights) == 1 else tuple(weights)


def cut_outputs(fused: Mapping[str, Runs], tensors: Tensors, device: int) -> Tensor:
    parts = [pieces.rows(tensors[name], runs.of_device[device], runs.size) for name, runs in fused.items()]
    return pieces.join_rows(parts)


def by_inputs(name: str, runs: Runs, shape: tuple[int, ...], schemes: Mapping[str, Scheme]) -> Weight:
    """A matrix of this shape, of which each device holds some inputs."""
    *outputs, inputs = shape
    scheme = schemes.get(name)
    if scheme and scheme.reordered:
        return _by_sorted_inputs(name, runs, shape, scheme)

    def cut(tensors: Tensors, device: int) -> Tensor:
        return pieces.columns(tensors[name], runs.of_device[device], runs.size)

    scheme = scheme and pieces.scheme_of_columns(scheme, inputs, runs.size)
    return Weight((*outputs, runs.length), len(outputs), cut, scheme)


def _by_sorted_inputs(name: str, runs: Runs, shape: tuple[int, ...], scheme: Scheme) -> Weight:
    """A group's inputs lie on every device. So each takes whole groups, and multiplies the inputs of all devices."""
    *outputs, inputs = shape
    share = -(-inputs // len(runs.of_device))
    size = share if scheme.group >= inputs else min(inputs, -(-share // scheme.group) * scheme.group)

    def cut(tensors: Tensors, device: int) -> Tensor:
        matrix = tensors[name]
        assert isinstance(matrix, QuantisedMatrix)
        return pieces.sorted_columns(matrix, device, size, runs.places(inputs))

    return Weight((*outputs, size), len(outputs), cut, scheme.for_pieces(inputs, size))
