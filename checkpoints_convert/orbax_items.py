"""Named arrays in an Orbax folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert.errors import CheckpointError


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Returns the size of each file, by its path in the item."""
    with _checkpointer() as checkpointer:
        checkpointer.save(path.absolute(), dict(arrays))
    if (marker := path / "commit_success.txt").exists():
        marker.write_text("")  # Orbax notes the absolute path here, which a shared checkpoint should not give away.
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): file.stat().st_size for file in files}


def read(path: Path, names: Iterable[str], remedy: str) -> dict[str, np.ndarray]:
    try:
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore(path.absolute())
        return {name: arrays[name] for name in names}
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"{path} cannot be read ({str(error)[:200]}). {remedy}") from error


def check_file(path: Path, size: int, remedy: str) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {remedy}")
    if (found := path.stat().st_size) != size:
        raise CheckpointError(f"{path} is truncated or changed: it has {found} bytes, not {size}. {remedy}")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Weights hardly compress, and decompressing would slow every load.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
