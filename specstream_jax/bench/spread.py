"""The repeats of each mode, as a median with the lowest and the highest."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

_NO_FIGURES = ("max_concurrency", "repeat")


def speed_field(settings: Mapping[str, Any]) -> str:
    """What a speed-up compares. Restoring stored prompts is no part of a mode's work."""
    return "throughput_after_first_token" if settings.get("decode_only") else "output_throughput"


def spread_of(runs: Sequence[Row], speed: str) -> list[dict[str, Any]]:
    """An entry for each mode and concurrency. A speed-up is taken within a repeat, so that drift cancels."""
    first_mode = {_turn(run): run[speed] for run in runs if run["mode"] == runs[0]["mode"]}
    compares = len({run["mode"] for run in runs}) > 1
    groups: dict[tuple[str, int | None], list[Row]] = {}
    for run in runs:
        baseline = first_mode.get(_turn(run))
        speed_up = run[speed] / baseline if compares and baseline and run[speed] else None
        groups.setdefault((run["mode"], run["max_concurrency"]), []).append({**run, "speed_up": speed_up})
    return [
        {"mode": mode, "max_concurrency": limit, "repeats": len(group), **_figures(group)}
        for (mode, limit), group in groups.items()
    ]


def _turn(run: Row) -> tuple[int, int | None]:
    return run["repeat"], run["max_concurrency"]


def _figures(group: Sequence[Row]) -> dict[str, dict[str, float]]:
    """A figure that no repeat has is left out."""
    values: dict[str, list[float]] = {}
    for run in group:
        for name, value in run.items():
            if isinstance(value, int | float) and name not in _NO_FIGURES:
                values.setdefault(name, []).append(value)
    return {
        name: {"median": statistics.median(each), "low": min(each), "high": max(each)} for name, each in values.items()
    }
