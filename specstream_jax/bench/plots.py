"""A report as a figure: bars by mode, or lines over concurrency where there are several limits."""

import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from specstream_jax.bench.modes import MEANINGS
from specstream_jax.bench.report import Report
from specstream_jax.bench.spread import speed_field
from specstream_jax.core import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_SPEEDS = {
    "output_throughput": "Output throughput (tokens/s)",
    "throughput_after_first_token": "Throughput after the first token (tokens/s)",
}
_LINE_INCHES = 0.2  # of the key and the notes


class _Point(NamedTuple):
    mode: str
    limit: int
    median: float
    low: float
    high: float


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"A plot cannot be saved as {path.name}. End its name in one of {', '.join(_FORMATS)}.")
    checks.need_extra("bench", "A plot", "matplotlib")


def save_plot(report: Report, path: str | os.PathLike[str]) -> None:
    plot_report(report).savefig(path, dpi=120)


def plot_report(report: Report) -> "Figure":
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    entries = report["summary"]
    colours = _colours(list(dict.fromkeys(entry["mode"] for entry in entries)))
    panels = _panels(report)
    notes = _notes(report)
    columns = 3 if len(panels) <= 6 else 4
    rows = max(1, math.ceil(len(panels) / columns))
    heights = [rows * max(2.8, 0.3 * len(colours)), _LINE_INCHES * (len(colours) + 1)]
    figure = Figure(figsize=(4.2 * columns, 0.6 + sum(heights) + _LINE_INCHES * len(notes)), layout="constrained")
    charts, key = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
    sweep = len({entry["max_concurrency"] for entry in entries}) > 1
    for index, (field, (title, unit)) in enumerate(panels.items(), 1):
        axes = charts.add_subplot(rows, columns, index)
        (_lines if sweep else _bars)(axes, [_point(entry, field, unit) for entry in entries], colours)
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    _explain(key, colours)
    device = f" on {report['machine']['device']}" if "machine" in report else ""
    figure.suptitle(report["model"] + device, parse_math=False)
    figure.supxlabel("\n".join(notes), fontsize="small", parse_math=False)
    return figure


def _panels(report: Report) -> dict[str, tuple[str, float]]:
    """The title and the unit of each field that was measured."""
    entries = report["summary"]
    speed = speed_field(report["settings"])
    panels = {
        "speed_up": (f"Speed-up over {entries[0]['mode']}", 1),
        speed: (_SPEEDS[speed], 1),
        "decode_tokens_per_s": ("Decode speed of a request (tokens/s)", 1),
        "tokens_per_streamed_gib": ("Tokens for each GiB copied to the device", 1),
        "accept_length": ("Accept length (tokens/round)", 1),
        "peak_device_kv_bytes": ("Peak KV on each device (MiB)", 2**20),
        "peak_host_kv_bytes": ("Peak KV in host memory (MiB)", 2**20),
    }
    if not report["settings"].get("decode_only"):
        panels["median_ttft_ms"] = ("Median time to first token (s)", 1000)
    return {field: panel for field, panel in panels.items() if any(field in entry for entry in entries)}


def _notes(report: Report) -> list[str]:
    notes = report["notes"]
    if (repeats := max(entry["repeats"] for entry in report["summary"])) > 1:
        notes = [f"Medians of {repeats} runs. Whiskers go from the lowest to the highest.", *notes]
    return textwrap.wrap(" ".join(notes), 170, max_lines=4)


def _colours(modes: Sequence[str]) -> dict[str, Any]:
    from matplotlib import colormaps

    pairs = [colormaps["tab20"](index) for index in range(20)]
    palette = [*pairs[::2], *pairs[1::2]]  # the strong ones first
    return {mode: palette[index % len(palette)] for index, mode in enumerate(modes)}


def _explain(key: Any, colours: dict[str, Any]) -> None:
    from matplotlib.patches import Patch

    labels = [f"{mode}: {MEANINGS[mode]}" if mode in MEANINGS else mode for mode in colours]
    handles = [Patch(color=colour) for colour in colours.values()]
    key.legend(handles, labels, loc="center", frameon=False, fontsize="small")


def _point(entry: Report, field: str, unit: float) -> _Point:
    values = [entry[field][name] / unit if field in entry else math.nan for name in ("median", "low", "high")]
    return _Point(entry["mode"], entry["max_concurrency"], *values)


def _whiskers(points: Sequence[_Point]) -> list[list[float]] | None:
    if not any(point.low < point.high for point in points):
        return None
    return [[point.median - point.low for point in points], [point.high - point.median for point in points]]


def _bars(axes: Any, points: Sequence[_Point], colours: dict[str, Any]) -> None:
    places = range(len(points))
    medians = [point.median for point in points]
    axes.barh(places, medians, xerr=_whiskers(points), capsize=3, color=[colours[point.mode] for point in points])
    for place, point in enumerate(points):
        if math.isnan(point.median):
            label, end = "none", 0.0
        else:
            label, end = f"{point.median:,.0f}" if point.median >= 100 else f"{point.median:.3g}", point.high
        axes.annotate(label, (end, place), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_yticks(places, [point.mode for point in points])
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.set_ylim(len(points) - 0.4, -0.6)


def _lines(axes: Any, points: Sequence[_Point], colours: dict[str, Any]) -> None:
    for mode, colour in colours.items():
        own = [point for point in points if point.mode == mode]
        medians = [point.median for point in own]
        axes.errorbar([point.limit for point in own], medians, _whiskers(own), marker="o", capsize=3, color=colour)
    limits = sorted({point.limit for point in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(limits, map(str, limits))
    axes.set_xlabel("Concurrent requests")
    axes.update_datalim([(limits[0], 0)])
    axes.autoscale_view()  # with zero counted in, so that the top has a margin
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
