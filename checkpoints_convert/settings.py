"""JSON settings, with errors that name the file, the key and the value."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from checkpoints_convert.errors import CheckpointError, damaged
from checkpoints_convert.lfs import refuse_lfs_pointer


@dataclass(frozen=True)
class Settings:
    """A JSON object in which null counts as absent. A getter without a default requires its key."""

    source: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            refuse_lfs_pointer(path)
            values = json.loads(path.read_bytes())  # From bytes, json detects UTF-16 and byte-order marks.
        except OSError as error:
            raise damaged(path, error.strerror) from error
        except (ValueError, RecursionError) as error:
            raise damaged(path, error) from error
        if not isinstance(values, dict):
            raise damaged(path, "it does not hold a JSON object")
        return cls(str(path), values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not is_number(value) or value < 1 or value != int(value):
            raise self.invalid(key, "a positive integer")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_number(value) or value <= 0:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "text")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "a list of names")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.invalid(key, "a JSON object")
        return Settings(f"{key} of {self.source}", value)

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        found = "missing" if self.get(key) is None else self._shown(key)
        return CheckpointError(f"In {self.source}, {key} is {found}. It must be {wanted}.")

    def unsupported(self, key: str, feature: str, remedy: str = "Choose a model without it") -> CheckpointError:
        return CheckpointError(f"Not supported: {feature} ({key} is {self._shown(key)} in {self.source}). {remedy}.")

    def _shown(self, key: str) -> str:
        text = json.dumps(self.get(key), default=repr)
        return text if len(text) <= 120 else text[:117] + "..."


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def read_manifest(path: Path, newest_version: int, remedy: str) -> Settings:
    """That of one of our own formats. The `remedy` is how to make its folder anew."""
    manifest = Settings.read(path)
    if (version := manifest.count("format_version")) > newest_version:
        raise CheckpointError(
            f"{path.parent} has format version {version}, and this release reads up to {newest_version}. "
            f"Upgrade specstream-jax, or {remedy}."
        )
    return manifest
