"""Reading a tokenizer's files, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkpoints_convert.lfs import refuse_lfs_pointer
from specstream_jax.core import text_files


class TokenizerFileError(ValueError):
    """A tokenizer's file is damaged, or describes something that is not implemented."""


def damaged(path: Path, cause: object) -> TokenizerFileError:
    return TokenizerFileError(f"Cannot read {path}: {cause}. Repair the file or download it again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames `path` for whatever goes wrong inside."""
    try:
        yield
    except (TokenizerFileError, ImportError, MemoryError):
        raise
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from error
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise damaged(path, str(error).strip().rstrip(".")) from error


def read_text(path: Path) -> str:
    with reading(path):
        refuse_lfs_pointer(path)
    try:
        return text_files.read_text(path)
    except ValueError as error:  # It names the file, the cause and the remedy.
        raise TokenizerFileError(error) from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        refuse_lfs_pointer(path)
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise damaged(path, "it does not hold a JSON object")
    return value
