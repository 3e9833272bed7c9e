"""A report as a figure: bars by mode, or lines over concurrency where there are several limits."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specstream_jax.bench.report import Report
from specstream_jax.core import checks

_FORMATS = (".png", ".svg", ".pdf")
_PANELS = {  # each field's title and unit
    "output_throughput": ("Output throughput (tokens/s)", 1),
    "decode_tokens_per_s": ("Decode speed of a request (tokens/s)", 1),
    "median_ttft_ms": ("Median time to first token (s)", 1e3),
    "accept_length": ("Accept length (tokens/round)", 1),
    "peak_device_kv_bytes": ("Peak KV on each device (MiB)", 2**20),
    "peak_host_kv_bytes": ("Peak KV in host memory (MiB)", 2**20),
}


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"A plot cannot be saved as {path.name}. End its name in one of {', '.join(_FORMATS)}.")
    checks.need_extra("bench", "A plot", "matplotlib")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    runs = report["runs"]
    fields = [field for field in _PANELS if field in runs[0]]
    rows = math.ceil(len(fields) / 3)
    figure = Figure(figsize=(13, 0.8 + 3.3 * rows), layout="constrained")
    sweep = len({run["max_concurrency"] for run in runs}) > 1
    for index, field in enumerate(fields, 1):
        axes, (title, unit) = figure.add_subplot(rows, 3, index), _PANELS[field]
        values = [math.nan if run[field] is None else run[field] / unit for run in runs]
        (_lines if sweep else _bars)(axes, runs, values)
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    if sweep:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    device = f" on {report['machine']['device']}" if "machine" in report else ""
    figure.suptitle(report["model"] + device, parse_math=False)
    notes = textwrap.wrap(" ".join(report["notes"]), 170, max_lines=4)
    figure.supxlabel("\n".join(notes), fontsize="small", parse_math=False)
    figure.savefig(path, dpi=120)


def _bars(axes: Any, runs: Sequence[Report], values: Sequence[float]) -> None:
    bars = axes.barh([run["mode"] for run in runs], values, color=[f"C{index}" for index in range(len(runs))])
    axes.bar_label(bars, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", padding=3)
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.invert_yaxis()


def _lines(axes: Any, runs: Sequence[Report], values: Sequence[float]) -> None:
    for mode in dict.fromkeys(run["mode"] for run in runs):
        points = [(run["max_concurrency"], y) for run, y in zip(runs, values, strict=True) if run["mode"] == mode]
        axes.plot(*zip(*points, strict=True), marker="o", label=mode)
    limits = sorted({run["max_concurrency"] for run in runs})
    axes.set_xscale("log", base=2)
    axes.set_xticks(limits, map(str, limits))
    axes.set_xlabel("Concurrent requests")
    axes.update_datalim([(limits[0], 0)])
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
