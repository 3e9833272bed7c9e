"""A report's file: written after every run, and read to go on or to plot again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specstream_jax.bench.report import VERSION, Report
from specstream_jax.bench.spread import speed_field, spread_of
from specstream_jax.files.journal import replacing

_FIELDS = {"model": str, "notes": list, "settings": dict, "runs": list, "same_tokens": bool | None}
# The workload's digest stands for `input`, so the file may move.
_MAY_CHANGE = ("repeats", "input", "disk_kv_dir", "disk_kv_bytes")


def format_report(report: Report) -> str:
    return json.dumps(report, indent=2) + "\n"


def write_report(report: Report, path: Path) -> None:
    """Whole or not at all, so that a kill or a full disk loses no earlier run."""
    with replacing(path) as file:
        file.write(format_report(report).encode())


def read_report(path: str | os.PathLike[str]) -> Report:
    try:
        report = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _no_report(path, f"it is not valid JSON ({error})") from None
    if not (isinstance(report, dict) and isinstance(report.get("version"), int) and report.get("runs")):
        raise _no_report(path, "it has no version or no runs")
    if report["version"] > VERSION:
        raise ValueError(f"{path} is a report of version {report['version']}, and needs a newer SpecStream.")
    for name, kind in _FIELDS.items():
        if name not in report or not isinstance(report[name], kind):  # type: ignore[arg-type]
            raise _no_report(path, f"its {name} is missing or damaged")
    try:
        for run in report["runs"]:
            run.setdefault("repeat", 1)  # release 0.1.0 had no repeats
        report["summary"] = spread_of(report["runs"], speed_field(report["settings"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise _no_report(path, f"its runs are damaged ({error!r})") from None
    return report


def check_resumable(path: Path, saved: Report, wanted: Mapping[str, Any]) -> None:
    """Runs go into one report only if they are comparable. `wanted` has those of a report's fields that say so."""
    remedy = "Choose another --output, or delete it."
    if "workload_digest" not in saved:
        raise ValueError(f"{path} exists, and is from a release whose runs cannot be resumed. {remedy}")
    before, now = _facts(saved), _facts(json.loads(json.dumps(wanted)))
    for name, value in now.items():
        if before.get(name, value) != value:
            raise ValueError(
                f"{path} exists, and was measured with {name}={before[name]}, not {value}. "
                "To resume it, repeat its command. Otherwise choose another --output."
            )
    if saved["workload_digest"] != wanted["workload_digest"]:
        raise ValueError(f"{path} exists, and was measured on other requests. {remedy}")


def _facts(report: Mapping[str, Any]) -> dict[str, Any]:
    facts = report["settings"] | report.get("options", {}) | report.get("machine", {}) | {"model": report["model"]}
    return {name: value for name, value in facts.items() if name not in _MAY_CHANGE}


def _no_report(path: str | os.PathLike[str], cause: str) -> ValueError:
    return ValueError(f"{path} is not a report of `specstream bench`: {cause}.")
