"""What the readers of Hugging Face's quantised formats share."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int32

from checkpoints_convert.errors import damaged
from checkpoints_convert.quantised.matrix import Tensor, check_finite
from checkpoints_convert.quantised.scheme import Scheme
from checkpoints_convert.settings import Settings, is_number
from checkpoints_convert.shapes import Shape
from checkpoints_convert.stored import StoredTensor
from checkpoints_convert.tensor_pool import TensorPool

REMEDY = (
    "Choose a release in AWQ, GPTQ, FP8, compressed-tensors (4 or 8 bits) or GGUF, "
    "or the plain one with --quantization=int4"
)


@dataclass(frozen=True)
class Module:
    """A matrix of the model, as the checkpoint calls it."""

    weight: str  # the name of its tensor if it were plain
    shape: Shape
    role: Literal["projection", "head", "embedding"] = "projection"

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    def group(self, size: int | None) -> int:
        """None stands for all the inputs."""
        return min(size or self.inputs, self.inputs)

    def groups(self, size: int | None) -> int:
        return -(-self.inputs // self.group(size))

    def is_among(self, names: Iterable[str]) -> bool:
        """By whole parts of its name, since `mlp.gate` does not mean `mlp.gate_proj`."""
        return any(f".{name}." in f".{self.name}." for name in names)


class Source(NamedTuple):
    """A tensor that has been found and checked, but not read."""

    scheme: Scheme | None
    load: Callable[[], Tensor]


class Format(Protocol):
    """A `quant_method`. Making one refuses the settings that are not implemented."""

    def declared(self, module: Module) -> Scheme | None:
        """What the settings promise, for when there are no tensors to look at."""

    def find(self, module: Module, pool: TensorPool) -> Source | None:
        """None if the module has none of the format's tensors, whatever the settings say."""


def read_bits(settings: Settings, key: str, allowed: tuple[int, ...] = (4, 8), default: int | None = None) -> int:
    if (bits := settings.count(key, default)) not in allowed:
        raise settings.unsupported(key, f"{bits}-bit weights", REMEDY)
    return bits


def read_group(settings: Settings, default: int | None = None) -> int | None:
    return None if settings.get("group_size", default) in (None, -1) else settings.count("group_size", default)


def read_block(settings: Settings, key: str) -> tuple[int, int]:
    block = settings.get(key)
    if isinstance(block, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", block, re.ASCII):  # early compressed-tensors
        block = [int(size) for size in block.split("x")]
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(is_number(size) and 0 < size == int(size) for size in block):
        raise settings.invalid(key, "two positive integers")
    return int(block[0]), int(block[1])


def compile_pattern(settings: Settings, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise settings.invalid(key, f"made of regular expressions, which {pattern} is not") from error


def load_scales(name: str, tensor: StoredTensor) -> np.ndarray:
    return check_finite(tensor.load(), name, tensor.path)


def find_order(pool: TensorPool, name: str, module: Module, group: int) -> Callable[[], np.ndarray] | None:
    """What loads the order that sorts the inputs by their groups in the tensor `name`. None if they are sorted."""
    if name not in pool:
        return None
    tensor = pool.take(name, (module.inputs,), dtypes=("int32", "int64"))
    groups = tensor.load()
    in_order = np.arange(module.inputs) // group
    if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors leaves an unused one at -1
        return None
    if not np.array_equal(np.sort(groups), in_order):
        raise damaged(tensor.path, f"{name} does not put {group} inputs in each of the groups 0 to {in_order[-1]}")

    def load() -> Int32[np.ndarray, " in"]:
        return np.argsort(tensor.load(), kind="stable").astype(np.int32)

    return load
