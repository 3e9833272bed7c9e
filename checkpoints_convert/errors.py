"""The package's one kind of error, and its warnings."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path


class CheckpointError(ValueError):
    """A model cannot be found, is damaged, or needs something that is not implemented."""


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {cause}. Repair the file or download it again.")


def first_of(names: Sequence[str]) -> str:
    """For a message: the first, and how many more there are."""
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


@functools.cache
def warn_once(message: str) -> None:
    """One command may open a model several times."""
    logging.getLogger("specstream").warning("%s", message)
