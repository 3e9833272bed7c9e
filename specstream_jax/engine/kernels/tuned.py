"""The file in which `specstream tune` leaves its winners, for one kind of card and one shape of attention."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallas_kernels.blocks import SMALLEST_DOT, Launch, Launches
from pallas_kernels.runtime import Devices
from specstream_jax.core import checks
from specstream_jax.core.cache_files import digest, write_json
from specstream_jax.executor import ExecutorShape

VERSION = 1
PATTERN = "Tuned-*.json"
REMEDY = "Run `specstream tune` again, or delete the file."

_DESCRIPTION = "{backend} on {card}, {kv_heads} KV heads with {group} queries each, of {head_dim} in {dtype}"

_log = logging.getLogger("specstream")


@dataclass(frozen=True)
class Tuned:
    """None stands for the default."""

    launches: Launches | None = None
    transfer_bytes: int | None = None


DEFAULTS = Tuned()


@dataclass(frozen=True)
class TunedFile:
    subject: dict[str, Any]
    model: str  # the one that was named. Any with the same subject shares the file
    settings: Tuned

    def save(self, folder: Path) -> Path:
        launches = self.settings.launches
        stored = {
            "version": VERSION,
            "subject": self.subject,
            "model": self.model,
            "launches": launches and {name: launch._asdict() for name, launch in launches._asdict().items()},
            "transfer_bytes": self.settings.transfer_bytes,
        }
        path = path_for(folder, self.subject)
        write_json(path, stored)
        return path

    @classmethod
    def read(cls, path: Path) -> "TunedFile":
        """A ValueError says what is wrong with it."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"it has version {stored['version']!r}, and this release reads {VERSION}")
            if path_for(path.parent, dict(stored["subject"])) != path:
                raise ValueError("it is for another card or shape than its name says")
            describe(stored["subject"])
            launches, size = stored["launches"], stored["transfer_bytes"]
            settings = Tuned(
                None if launches is None else Launches(*(_launch(launches[name]) for name in Launches._fields)),
                None if size is None else checks.integer("transfer_bytes", size, 1, 1 << 40),
            )
            return cls(stored["subject"], str(stored["model"]), settings)
        except KeyError as error:
            raise ValueError(f"{path} cannot be used: it lacks {error}.") from None
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be used: {str(error).removesuffix('.')}.") from None


def find(folder: Path, shape: ExecutorShape) -> Tuned:
    path = path_for(folder, subject_of(shape))
    if not os.path.exists(path):
        return DEFAULTS
    try:
        return TunedFile.read(path).settings
    except ValueError as error:
        _log.warning("%s The default settings serve instead. %s", error, REMEDY)
        return DEFAULTS


def card(devices: Devices) -> str:
    return devices.mesh.devices[0].device_kind


def subject_of(shape: ExecutorShape) -> dict[str, Any]:
    """What settings are tuned for."""
    where = {"card": card(shape.model.devices), "backend": shape.backend.name}
    return where | shape.heads._asdict() | {"page_tokens": shape.layout.page_tokens}


def describe(subject: dict[str, Any]) -> str:
    return _DESCRIPTION.format_map(subject)


def path_for(folder: Path, subject: dict[str, Any]) -> Path:
    return folder / f"Tuned-{digest(sorted(subject.items()))}.json"


def _launch(stored: Any) -> Launch:
    return Launch(
        tile=_power_of_two("tile", stored["tile"], SMALLEST_DOT, 256),
        warps=_power_of_two("warps", stored["warps"], 1, 32),
        stages=checks.integer("stages", stored["stages"], 1, 8),
    )


def _power_of_two(name: str, value: Any, low: int, high: int) -> int:
    if checks.integer(name, value, low, high).bit_count() != 1:
        raise checks.invalid(name, value, "a power of two")
    return int(value)
