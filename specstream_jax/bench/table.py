"""A report as a Markdown table, which also reads well in a terminal."""

from collections.abc import Callable
from typing import Any

from specstream_jax.bench.report import Report
from specstream_jax.core.sizes import format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "mode": ("Mode", str),
    "max_concurrency": ("Limit", str),
    "completed": ("Done", str),
    "output_throughput": ("Output/s", "{:.2f}".format),
    "throughput_after_first_token": ("After 1st/s", "{:.2f}".format),
    "decode_tokens_per_s": ("Decode/s", "{:.2f}".format),
    "prefill_tokens_per_s": ("Prefill/s", "{:.1f}".format),
    "median_ttft_ms": ("TTFT ms", "{:.0f}".format),
    "median_tpot_ms": ("TPOT ms", "{:.1f}".format),
    "accept_length": ("Accept", "{:.2f}".format),
    "streamed_bytes": ("Streamed", format_bytes),
    "tokens_per_streamed_gib": ("Tokens/GiB", "{:.1f}".format),
    "peak_device_kv_bytes": ("Device KV", format_bytes),
}


def format_table(report: Report) -> str:
    columns = []
    for key, (title, show) in _COLUMNS.items():
        values = [run.get(key) for run in report["runs"]]
        if any(value is not None for value in values):
            cells = [title, *("" if value is None else show(value) for value in values)]
            width = max(map(len, cells))
            cells.insert(1, ":".rjust(width, "-"))
            columns.append([cell.rjust(width) for cell in cells])
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    units = "Rates are in tokens, and times are medians."
    same = ["Every run gave the same output."] if report["same_tokens"] else []
    return "\n".join([*lines, "", units, *same, *report["notes"]])
