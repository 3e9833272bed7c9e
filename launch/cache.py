"""List the KV that a folder holds for each model, or clear it."""

import datetime
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from launch import flag_sets
from specstream_jax.core.sizes import format_bytes

if TYPE_CHECKING:
    from offload.disk.inventory import Stored

_ID_DIGITS = 8


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define(values, "disk_kv_dir", None, "The folder that other commands were given.")
    flag_sets.define(values, "model", None, "Only this model: its name or its ID in the list. By default all.")
    flag_sets.define(values, "clear", False, "Delete the KV in place of listing it.", bool)
    flag_sets.define(values, "json", False, "Print the list as JSON in place of text.", bool)


def run(values: flags.FlagValues) -> int:
    if not values.disk_kv_dir:
        raise ValueError("Name the folder: specstream cache --disk_kv_dir=DIR. Add --clear to delete its KV.")
    folder = os.path.expanduser(values.disk_kv_dir)
    if not os.path.exists(folder):
        raise ValueError(f"{folder} does not exist. Give the --disk_kv_dir that generate, chat or serve was given.")

    from offload.disk.inventory import list_models

    models = list_models(folder)
    if values.model is not None:
        models = _chosen(models, values.model)
    if values.clear:
        return _clear(folder, None if values.model is None else {model.fingerprint for model in models})
    if values.json:
        print(json.dumps([_figures(model) for model in models], indent=1))
    else:
        print(_table(models) if models else f"{folder} holds no KV.")
    return 0


def _chosen(models: Sequence["Stored"], wanted: str) -> list["Stored"]:
    chosen = [model for model in models if _is_named(model, wanted)]
    if not chosen:
        names = ", ".join(sorted({_name(model) for model in models})) or "none"
        hint = " To delete KV, write --clear." if wanted == "clear" else ""
        raise ValueError(f"The folder holds no KV of a model {wanted!r}. Its models: {names}.{hint}")
    return chosen


def _is_named(model: "Stored", wanted: str) -> bool:
    if len(wanted) >= _ID_DIGITS and model.fingerprint.hex().startswith(wanted):
        return True
    return bool(wanted) and _name(model) in (wanted, wanted.rstrip("/"), os.path.abspath(os.path.expanduser(wanted)))


def _clear(folder: str, fingerprints: set[bytes] | None) -> int:
    from offload.disk.inventory import clear

    files, size, failures = clear(folder, fingerprints)
    print(f"Deleted {_files(files)}, {format_bytes(size)}.")
    if failures:
        raise OSError(f"{_files(len(failures))} could not be deleted. The first: {failures[0]}")
    return 0


def _table(models: Sequence["Stored"]) -> str:
    rows = [("ID", "Model", "Tokens", "Size", "Last use", "Settings"), *map(_row, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, row, "<<>><<", widths)).rstrip() for row in rows]
    size = sum(model.size for model in models)
    files = sum(model.files for model in models)
    return "\n".join([*lines, f"{format_bytes(size)} in {_files(files)}."])


def _row(model: "Stored") -> tuple[str, ...]:
    settings = [str(value) for name, value in model.description.items() if name != "model" and value]
    return (
        model.fingerprint.hex()[:_ID_DIGITS],
        _name(model),
        f"{model.tokens:,}",
        format_bytes(model.size),
        f"{_last_use(model):%Y-%m-%d %H:%M}",
        ", ".join(settings),
    )


def _figures(model: "Stored") -> dict[str, Any]:
    return {
        "id": model.fingerprint.hex(),
        "description": model.description,
        "tokens": model.tokens,
        "files": model.files,
        "bytes": model.size,
        "last_use": _last_use(model).isoformat(timespec="seconds"),
    }


def _name(model: "Stored") -> str:
    return str(model.description.get("model", "(unknown)"))


def _last_use(model: "Stored") -> datetime.datetime:
    return datetime.datetime.fromtimestamp(model.last_use).astimezone()


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"
