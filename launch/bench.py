"""Measure this engine, or any OpenAI-compatible server."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from launch import console, flag_sets
from specstream_jax.api.interrupts import deferring_interrupt
from specstream_jax.bench.plots import check_plot, save_plot
from specstream_jax.bench.report import Report, make_report
from specstream_jax.bench.settings import Settings
from specstream_jax.bench.table import format_table
from specstream_jax.core.options import Options

if TYPE_CHECKING:
    from specstream_jax.bench.by_url import ServerBenchmark
    from specstream_jax.bench.in_process import InProcessBenchmark
    from specstream_jax.executor import ProgramSet


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, Settings)
    flag_sets.define(values, "output", None, "A new file for the JSON report. The table goes to stdout.")
    flag_sets.define(values, "plot", None, "A new .png, .svg or .pdf file for the plots. Needs the bench extra.")


def run(values: flags.FlagValues, program_set: "ProgramSet | None" = None) -> int:
    """`program_set` replaces the device's own."""
    settings = Settings(**flag_sets.given(values, Settings))
    output = _new_file("output", values.output)
    plot = _new_file("plot", values.plot)
    if plot:
        check_plot(plot)
    if settings.trace:
        _make_folder(Path(settings.trace))
    benchmark = _benchmark(values, settings, program_set)
    ids = [line.id for line in benchmark.workload]
    runs = []
    report = Report()
    try:
        for measured in benchmark.runs():
            runs.append(measured)
            with deferring_interrupt():
                report = make_report(settings, benchmark.describe(), ids, runs)
                if output:  # after every run, so that an interruption loses only one
                    output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
            console.say(f"[{measured.mode}: {report['runs'][-1]['output_throughput']:.2f} tokens/s]")
    except KeyboardInterrupt:
        if report:
            print(format_table(report))
        raise
    if plot:
        save_plot(report, plot)
    print(format_table(report))
    return int(any(row["failed"] for row in report["runs"]))


def _benchmark(
    values: flags.FlagValues, settings: Settings, program_set: "ProgramSet | None"
) -> "InProcessBenchmark | ServerBenchmark":
    if settings.base_url is None:
        options = flag_sets.options(values)
        from specstream_jax.bench.in_process import InProcessBenchmark  # imports JAX, which takes seconds

        return InProcessBenchmark(settings, options, program_set)
    given = flag_sets.given(values, Options)
    if unused := sorted(given.keys() - {"model", "tokenizer"}):
        raise ValueError(f"--{unused[0]} cannot reach a running server. Give it to the server, or drop --base_url.")
    from specstream_jax.bench.by_url import ServerBenchmark

    return ServerBenchmark(settings, **given)


def _new_file(flag: str, name: str | None) -> Path | None:
    if name is None:
        return None
    path = Path(name)
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise ValueError(f"{path} exists. Choose another --{flag}, or delete it.")
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{path.parent} is not a folder that can be written to. Create it, or change --{flag}.")
    return path


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot make the folder {path}: {error.strerror}. Choose another --trace.") from None
