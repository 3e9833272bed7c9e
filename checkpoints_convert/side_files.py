"""The files of a converted checkpoint besides its weights."""

import filecmp
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpoints_convert import gguf
from checkpoints_convert.config import ModelConfig
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.generation import GENERATION_FILE
from checkpoints_convert.hf_config import CONFIG_FILE, TEXT_KEY
from checkpoints_convert.hub import SIDE_FILES, VOCABULARY_FILES
from checkpoints_convert.quantised.formats import CONFIG_KEYS
from checkpoints_convert.shards import WEIGHTS_KEY

_EARLIER = "replaced"

_log = logging.getLogger("specstream")


def list_side_files(folder: Path) -> dict[str, Path]:
    """By their paths in `folder`."""
    paths = [path for pattern in SIDE_FILES for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def choose_side_files(model: Path, adapter: Path | None) -> dict[str, bytes]:
    """A fine-tune saves its own to keep its template and its end token, so the adapter's come first."""
    files = gguf.side_files(model) if gguf.is_gguf(model) else _read_side_files(model)
    tuned = _read_side_files(adapter) if adapter else {}
    tuned.pop(CONFIG_FILE, None)
    if VOCABULARY_FILES & tuned.keys():  # The files of two tokenizers do not mix.
        files = {name: data for name, data in files.items() if name in (CONFIG_FILE, GENERATION_FILE)}
    return files | tuned


def _read_side_files(folder: Path) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in list_side_files(folder).items()}


def write_side_files(config: ModelConfig, files: Mapping[str, bytes], folder: Path, dtype: str | None) -> None:
    for name, data in files.items():
        if name != CONFIG_FILE:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
    # Last, because nothing opens a folder without it.
    changes = {"dtype": dtype or config.dtype, "tie_word_embeddings": config.tied_embeddings}
    settings: dict[str, Any] = _without_storage_keys(json.loads(files[CONFIG_FILE])) | changes
    if FAMILIES[config.family].nested and settings.get(TEXT_KEY):
        settings[TEXT_KEY] = _without_storage_keys(settings[TEXT_KEY]) | changes
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def _without_storage_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("torch_dtype", WEIGHTS_KEY, *CONFIG_KEYS)}


def keep_earlier_side_files(output: Path, new: Path) -> None:
    """Copies those that `new` lacks, or has with other contents, to where no model reads them."""
    for name, path in list_side_files(output).items():
        is_same = (new / name).exists() and filecmp.cmp(path, new / name, shallow=False)
        if name != CONFIG_FILE and not is_same:
            (new / _EARLIER / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, new / _EARLIER / name)
            _log.warning("The earlier %s may be your own, and is kept in %s.", name, output / _EARLIER)
