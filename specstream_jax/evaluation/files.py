"""Finds a data set's files, on this machine or the hub, and reads questions from them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from specstream_jax.evaluation.datasets import Dataset, Question
from specstream_jax.files.records import json_records

_PARQUET_ROWS = 8  # at a time: one row of MRCR can be megabytes


def find_files(dataset: Dataset, source: str | os.PathLike[str] | None) -> list[Path]:
    """`source` is a file, a folder laid out as the hub's repository, or None for the hub."""
    if source is None:
        if any(name.endswith(".parquet") for name in dataset.files):
            _pyarrow()  # before a gigabyte is downloaded
        return [_download(dataset, name) for name in dataset.files]
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ValueError(f"{path} is no regular file or folder. Check the path, or leave input out to use the hub.")
    if missing := [name for name in dataset.files if not (path / name).is_file()]:
        raise ValueError(f"{path} lacks {missing[0]}. Give one file, or a whole copy of {dataset.repository}.")
    return [path / name for name in dataset.files]


def read_questions(dataset: Dataset, files: Sequence[Path], template: str) -> Iterator[Question]:
    """Lazily, in the files' order. A bad record stops it, since leaving one out would change the score."""
    for path in files:
        with path.open("rb") as file:
            parquet = file.read(4) == b"PAR1"
        number = 0
        for number, record in _parquet_records(path) if parquet else json_records(path):
            try:
                if isinstance(record, ValueError):
                    raise record
                yield dataset.question(record, template)
            except ValueError as error:
                raise ValueError(f"{path}, record {number}: {error}") from None
        if not number:
            raise ValueError(f"{path} holds no questions. Give the published file of {dataset.name}.")


def _download(dataset: Dataset, name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(dataset.repository, name, repo_type="dataset"))
    except Exception as error:  # The hub's HTTP library, and so the kinds of error, change between its releases.
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"Cannot download {name} from the hub's data set {dataset.repository}: {detail}. "
            "Check the network and HF_HUB_OFFLINE, or set input to a copy of the file."
        ) from error


def _parquet_records(path: Path) -> Iterator[tuple[int, Any]]:
    pyarrow = _pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from enumerate((row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Download it again.") from None


def _pyarrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet files need pyarrow. Install the eval extra, or run: pip install pyarrow") from None
    return pyarrow
