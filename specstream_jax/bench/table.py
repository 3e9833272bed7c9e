"""A report as a Markdown table, which also reads well in a terminal."""

from collections.abc import Callable, Mapping
from typing import Any

from specstream_jax.bench.report import Report
from specstream_jax.bench.spread import speed_field
from specstream_jax.core.sizes import format_bytes

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "mode": ("Mode", str),
    "max_concurrency": ("Limit", str),
    "repeats": ("Runs", str),
    "completed": ("Done", "{:.0f}".format),
    "speed_up": ("Speed-up", "{:.2f}".format),
    "output_throughput": ("Output/s", "{:.2f}".format),
    "throughput_after_first_token": ("After 1st/s", "{:.2f}".format),
    "decode_tokens_per_s": ("Decode/s", "{:.2f}".format),
    "prefill_tokens_per_s": ("Prefill/s", "{:.1f}".format),
    "median_ttft_ms": ("TTFT ms", "{:.0f}".format),
    "median_tpot_ms": ("TPOT ms", "{:.1f}".format),
    "accept_length": ("Accept", "{:.2f}".format),
    "streamed_bytes": ("Streamed", lambda size: format_bytes(round(size))),
    "tokens_per_streamed_gib": ("Tokens/GiB", "{:.1f}".format),
    "peak_device_kv_bytes": ("Device KV", lambda size: format_bytes(round(size))),
}
# The others would make the table too wide. The report has their spread.
_WITH_SPREAD = (
    "completed",
    "speed_up",
    "output_throughput",
    "throughput_after_first_token",
    "decode_tokens_per_s",
    "prefill_tokens_per_s",
    "accept_length",
    "tokens_per_streamed_gib",
)


def format_table(report: Report) -> str:
    entries = report["summary"]
    repeated = any(entry["repeats"] > 1 for entry in entries)
    columns = []
    for key, (title, _) in _COLUMNS.items():
        cells = [_cell(entry, key) for entry in entries]
        if any(cells) and (repeated or key != "repeats"):
            width = max(map(len, [title, *cells]))
            columns.append([cell.rjust(width) for cell in (title, ":".rjust(width, "-"), *cells)])
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    lines += ["", "Rates are in tokens, and times are medians."]
    if repeated:
        lines.append("Each figure is the median of its runs, with the lowest and the highest in brackets.")
    if any("speed_up" in entry for entry in entries):
        speed, _ = _COLUMNS[speed_field(report["settings"])]
        lines.append(f"Speed-up is {speed} over that of {entries[0]['mode']}{' in the same repeat' * repeated}.")
    if report["same_tokens"]:
        lines.append("Every run gave the same output.")
    return "\n".join([*lines, *report["notes"]])


def _cell(entry: Mapping[str, Any], key: str) -> str:
    value = entry.get(key)
    _, show = _COLUMNS[key]
    if not isinstance(value, Mapping):
        return "" if value is None else show(value)
    median, low, high = (show(value[name]) for name in ("median", "low", "high"))
    return f"{median} ({low}-{high})" if key in _WITH_SPREAD and low != high else median
