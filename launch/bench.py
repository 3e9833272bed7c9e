"""Measure this engine, or any OpenAI-compatible server."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from launch import console, flag_sets
from specstream_jax.api.interrupts import deferring_interrupt
from specstream_jax.bench.plots import check_plot, save_plot
from specstream_jax.bench.report import Report, digest, make_report, make_row, turn_of
from specstream_jax.bench.saved import check_resumable, format_report, read_report, write_report
from specstream_jax.bench.settings import Settings
from specstream_jax.bench.spread import speed_field
from specstream_jax.bench.table import format_table
from specstream_jax.core.options import Options
from specstream_jax.files.journal import is_stream, naming

if TYPE_CHECKING:
    from specstream_jax.bench.by_url import ServerBenchmark
    from specstream_jax.bench.in_process import InProcessBenchmark
    from specstream_jax.executor import ProgramSet

_STDOUT = 1


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, Settings)
    flag_sets.define(values, "output", None, "A file for the JSON report. The same command resumes a stopped one.")
    flag_sets.define(values, "report", None, "Measure nothing: print this saved report's table, and draw --plot.")
    flag_sets.define(values, "plot", None, "A new .png, .svg or .pdf file for the plots. Needs the bench extra.")


def run(values: flags.FlagValues, program_set: "ProgramSet | None" = None) -> int:
    """`program_set` replaces the device's own."""
    if values.report is not None:
        return _show_saved(values)
    settings = Settings(**flag_sets.given(values, Settings))
    output = None if values.output is None else Path(values.output).expanduser()
    saved = _saved_report(output) if output else {}
    plot = _plot_file(values.plot, drawn=saved.get("plot"))
    if settings.trace:
        _make_folder(Path(settings.trace))
    benchmark = _benchmark(values, settings, program_set, saved.get("emulated_link_bytes_per_s"))
    subject = benchmark.describe() | {
        "workload_digest": digest([line.record for line in benchmark.workload]),
        "plot": values.plot or saved.get("plot"),
        "resumed": bool(saved),
    }
    if output and saved:
        check_resumable(output, saved, subject | {"settings": dataclasses.asdict(settings)})
        settings = dataclasses.replace(
            settings, repeats=max(settings.repeats, *(row["repeat"] for row in saved["runs"]))
        )
    report = _measure(benchmark, settings, subject, saved, output)
    if plot:
        save_plot(report, plot)
    _show(report, output)
    return int(any(row["failed"] for row in report["runs"]))


def _measure(
    benchmark: "InProcessBenchmark | ServerBenchmark",
    settings: Settings,
    subject: Report,
    saved: Report,
    output: Path | None,
) -> Report:
    """The runs that `saved` lacks, and those of its runs in which a request failed."""
    turns = settings.turns
    rows = {turn_of(row): row for row in saved.get("runs", ())}
    missing = [turn for turn in turns if turn not in rows or rows[turn]["failed"]]
    if saved:
        console.say(f"[{output} has {len(turns) - len(missing)} of the {len(turns)} runs already]")
    if not missing:
        return saved
    ids = [line.id for line in benchmark.workload]
    file = output if output and not is_stream(output) else None
    report = saved
    try:
        for measured in benchmark.runs(missing):
            with deferring_interrupt():
                row = make_row(measured, ids)
                rows[turn_of(row)] = row
                report = make_report(settings, subject, [rows[turn] for turn in turns if turn in rows])
                if file:  # after every run, so that an interruption loses only one
                    write_report(report, file)
            speed = row[speed_field(report["settings"])] or 0
            console.say(f"[{measured.mode}: {speed:.2f} tokens/s, run {turns.index(turn_of(row)) + 1} of {len(turns)}]")
    except KeyboardInterrupt:
        if report:
            _show(report, output)
        if report and file:
            console.say("[Run the same command again to resume.]")
        raise
    return report


def _show(report: Report, output: Path | None) -> None:
    """A stream gets the report only now, and so only once. If that is stdout, the table goes to stderr."""
    if output and is_stream(output):
        if output.exists() and os.path.samestat(output.stat(), os.fstat(_STDOUT)):
            print(format_report(report), end="", flush=True)
            console.say(format_table(report))
            return
        with naming(output), output.open("a", encoding="utf-8") as stream:
            stream.write(format_report(report))
    print(format_table(report))


def _show_saved(values: flags.FlagValues) -> int:
    unused = [*flag_sets.given(values, Settings), *flag_sets.given(values, Options)]
    if values.output is not None:
        unused.append("output")
    if unused:
        raise ValueError(f"--report measures nothing, so --{unused[0]} would have no effect. To measure, use --output.")
    report = read_report(values.report)
    if plot := _plot_file(values.plot):
        save_plot(report, plot)
    print(format_table(report))
    return 0


def _saved_report(path: Path) -> Report:
    """Empty if there is none to resume."""
    if not _has_content(path):
        _check_new("output", path)
        return {}
    try:
        return read_report(path)
    except ValueError as error:
        raise ValueError(f"{path} exists. Choose another --output, or delete it. {error}") from None


def _plot_file(name: str | None, drawn: str | None = None) -> Path | None:
    """Only the plot that was `drawn` of the same report is replaced."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if not (name == drawn and path.is_file()):
        _check_new("plot", path)
    check_plot(path)
    return path


def _benchmark(
    values: flags.FlagValues, settings: Settings, program_set: "ProgramSet | None", link_rate: float | None
) -> "InProcessBenchmark | ServerBenchmark":
    if settings.base_url is None:
        options = flag_sets.options(values)
        from specstream_jax.bench.in_process import InProcessBenchmark  # imports JAX, which takes seconds

        return InProcessBenchmark(settings, options, program_set, link_rate)
    given = flag_sets.given(values, Options)
    if unused := sorted(given.keys() - {"model", "tokenizer"}):
        raise ValueError(f"--{unused[0]} cannot reach a running server. Give it to the server, or drop --base_url.")
    from specstream_jax.bench.by_url import ServerBenchmark

    return ServerBenchmark(settings, **given)


def _has_content(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0


def _check_new(flag: str, path: Path) -> None:
    if path.is_dir() or _has_content(path):
        raise ValueError(f"{path} exists. Choose another --{flag}, or delete it.")
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{path.parent} is not a folder that can be written to. Create it, or change --{flag}.")


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot make the folder {path}: {error.strerror}. Choose another --trace.") from None
