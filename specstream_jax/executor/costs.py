"""The cost table: what a pass and the link take on this machine. It is measured once, and kept with the programs."""

import dataclasses
import json
import logging
import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from checkpoints_convert import Experts, ModelConfig, Schemes
from specstream_jax.core import checks
from specstream_jax.core.cache_files import digest, write_json
from specstream_jax.executor.shapes import ExecutorShape

VERSION = 1  # a part of each file's name, so a file of another version is never read

_LAST_FIELDS: dict[type, str] = {ModelConfig: "schemes", Experts: "normalize", Schemes: "layers"}  # as of version 1

Costs = TypeVar("Costs", "PassCosts", "LinkCost")

_log = logging.getLogger("specstream")


@dataclass
class BucketCost:
    tokens: int
    seconds: float  # with no history
    seconds_per_context_token: float  # of one request that fills the bucket

    @classmethod
    def parse(cls, stored: Any) -> "BucketCost":
        tokens = checks.integer("tokens", stored["tokens"], 1)
        return cls(tokens, *(checks.number(name, stored[name], 0) for name in ("seconds", "seconds_per_context_token")))


@dataclass
class PassCosts:
    buckets: list[BucketCost]
    wait_seconds: float  # the part of each that is saved when the host does not wait for a pass

    @classmethod
    def parse(cls, stored: Any) -> "PassCosts":
        checks.integer("buckets", len(stored["buckets"]), 1)
        buckets = [BucketCost.parse(each) for each in stored["buckets"]]
        return cls(buckets, checks.number("wait_seconds", stored["wait_seconds"], 0))

    def seconds(self, num_tokens: int, counts: Sequence[int] | np.ndarray, contexts: Sequence[int]) -> float:
        """Of a pass of this bucket. Each request has a count of new tokens, and so many in its history."""
        rates = self._at(np.asarray(counts), [each.seconds_per_context_token for each in self.buckets])
        return float(self._at(num_tokens, [each.seconds for each in self.buckets]) + (rates * contexts).sum())

    def _at(self, tokens: Any, values: list[float]) -> Any:
        """Past the largest bucket that was timed, arithmetic is the limit."""
        sizes = [each.tokens for each in self.buckets]
        return np.interp(tokens, sizes, values) * np.maximum(1, tokens / sizes[-1])


@dataclass
class LinkCost:
    seconds: float  # for one layer of one chunk

    @classmethod
    def parse(cls, stored: Any) -> "LinkCost":
        return cls(checks.number("seconds", stored["seconds"], 0, above=True))


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    """A disturbance can only slow a run. The first one may compile."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def remembered(folder: Path | None, shape: ExecutorShape, kind: type[Costs], measure: Callable[[], Costs]) -> Costs:
    """What the folder holds for this machine and model, or else a new measurement, which it then holds."""
    if folder is None:
        return measure()
    path = folder / f"{kind.__name__}-v{VERSION}-{_fingerprint(shape)}.json"
    if (stored := _read(path, kind)) is not None:
        return stored
    measured = measure()
    # Another process may have measured meanwhile, and be using its figures already.
    if (stored := _read(path, kind)) is not None:
        return stored
    try:
        write_json(path, dataclasses.asdict(measured))
    except OSError as error:
        _log.warning(
            "The cost table cannot be kept (%s), so a call may round differently after a restart. "
            "Set JAX_COMPILATION_CACHE_DIR to a writable folder.",
            error,
        )
    return measured


def _read(path: Path, kind: type[Costs]) -> Costs | None:
    try:
        return kind.parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _fingerprint(shape: ExecutorShape) -> str:
    """Without the pool's size, which follows the memory that happens to be free."""
    model = shape.model
    machine = (model.devices.mesh.devices[0].device_kind, model.devices.count, platform.machine(), os.cpu_count())
    programs = (shape.backend, shape.program_set, shape.layout.chunk_tokens, shape.layout.packs)
    return digest((machine, _Stable(model.config), model.dtype, programs))


@dataclass(repr=False)
class _Stable:
    """Its repr omits later fields that are at their defaults, so that a new feature renames no other model's table."""

    value: Any

    def __repr__(self) -> str:
        kind = type(self.value)
        if kind not in _LAST_FIELDS:
            return repr(self.value)
        parts = []
        is_later = False
        for field in dataclasses.fields(self.value):
            value = getattr(self.value, field.name)
            if not is_later or value != field.default:
                parts.append(f"{field.name}={_Stable(value)!r}")
            is_later |= field.name == _LAST_FIELDS[kind]
        return f"{kind.__name__}({', '.join(parts)})"
