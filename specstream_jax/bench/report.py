"""Turns what was measured into the JSON report."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specstream_jax.bench.load import Exchange
from specstream_jax.bench.modes import MODES
from specstream_jax.bench.settings import Settings, Turn
from specstream_jax.bench.spread import speed_field, spread_of

VERSION = 1  # goes up when a field is removed or changes its meaning

Report = dict[str, Any]


class Run(NamedTuple):
    mode: str
    max_concurrency: int | None
    exchanges: list[Exchange]
    counters: Mapping[str, Any]  # the engine's own; a server gives none
    repeat: int = 1


def make_report(settings: Settings, subject: Mapping[str, Any], rows: Sequence[Report]) -> Report:
    """The first run's figures are also at the top level, where a report of one run is expected to have them."""
    first = rows[0]
    runs = []
    for row in rows:
        compares = settings.acceptance_rate is None and row is not first
        runs.append(row | {"differing_requests": _differing(first, row) if compares else None})
    compared = [run["differing_requests"] for run in runs if run["differing_requests"] is not None]
    fields = dataclasses.asdict(settings)
    return {
        "version": VERSION,
        **{name: value for name, value in first.items() if name not in ("requests", "differing_requests")},
        "same_tokens": not any(compared) if compared else None,
        "random_weights": settings.random_weights,
        "acceptance_rate": settings.acceptance_rate,
        "notes": _notes(settings, runs, subject),
        **subject,
        "settings": fields,
        "summary": spread_of(runs, speed_field(fields)),
        "runs": runs,
    }


def make_row(run: Run, ids: Sequence[Any]) -> Report:
    """All that a report keeps of a run."""
    return summarize(run) | {"requests": [_request(exchange, ids[exchange.index]) for exchange in run.exchanges]}


def turn_of(row: Report) -> Turn:
    return Turn(row["mode"], row["max_concurrency"], row["repeat"])


def digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def summarize(run: Run) -> dict[str, Any]:
    """Failed requests count in `failed` and in the duration, and in nothing else."""
    done = [exchange for exchange in run.exchanges if exchange.error is None]
    duration = max(each.ended for each in run.exchanges) - min(each.sent for each in run.exchanges)
    prompt_tokens, output_tokens = sum(each.prompt_tokens for each in done), sum(each.output_tokens for each in done)
    timed = [each for each in done if not each.held]  # a held tool call hides when its first token came
    first_seconds = [each.deliveries[0] - each.sent for each in timed]
    # Output that came all at once says nothing about the speed of decoding.
    decoding = [
        (each.output_tokens - 1, each.deliveries[-1] - each.deliveries[0])
        for each in timed
        if each.output_tokens > 1 and len(each.deliveries) > 1
    ]
    times = [time for each in done for time in each.deliveries]
    return {
        "mode": run.mode,
        "max_concurrency": run.max_concurrency,
        "repeat": run.repeat,
        "completed": len(done),
        "failed": len(run.exchanges) - len(done),
        "duration_s": duration,
        **run.counters,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(each.cached_tokens for each in done),
        "output_tokens": output_tokens,
        "request_throughput": _ratio(len(done), duration),
        "output_throughput": _ratio(output_tokens, duration),
        "prefill_tokens_per_s": _ratio(sum(each.prompt_tokens for each in timed), sum(first_seconds)),
        "decode_tokens_per_s": _ratio(sum(tokens for tokens, _ in decoding), sum(seconds for _, seconds in decoding)),
        "throughput_after_first_token": _ratio(
            output_tokens - len(done), max(times, default=0) - min(times, default=0)
        ),
        "tokens_per_streamed_gib": _ratio(output_tokens - len(done), run.counters.get("streamed_bytes", 0) / 2**30),
        **_percentiles("ttft", first_seconds),
        **_percentiles("tpot", [seconds / tokens for tokens, seconds in decoding]),
        **_percentiles("itl", [gap for each in timed for gap in np.diff(each.deliveries)]),
        **_percentiles("e2el", [each.deliveries[-1] - each.sent for each in done]),
    }


def _ratio(count: int, amount: float) -> float | None:
    return count / amount if amount > 0 else None


def _percentiles(name: str, seconds: Sequence[float]) -> dict[str, float | None]:
    keys = [f"{statistic}_{name}_ms" for statistic in ("mean", "median", "p90", "p99")]
    if not seconds:
        return dict.fromkeys(keys)
    values = (np.mean(seconds), *np.percentile(seconds, [50, 90, 99]))
    return {key: 1e3 * float(value) for key, value in zip(keys, values, strict=True)}


def _request(exchange: Exchange, request_id: Any) -> dict[str, Any]:
    if exchange.error is not None:
        return {"id": request_id, "error": exchange.error}
    return {
        "id": request_id,
        "prompt_tokens": exchange.prompt_tokens,
        "output_tokens": exchange.output_tokens,
        "ttft_ms": None if exchange.held else 1e3 * (exchange.deliveries[0] - exchange.sent),
        "e2el_ms": 1e3 * (exchange.deliveries[-1] - exchange.sent),
        "output_digest": digest(exchange.output),
    }


def _differing(first: Report, other: Report) -> list[Any] | None:
    """Of the requests that both runs completed. None if there are none to compare."""
    pairs = zip(first["requests"], other["requests"], strict=True)
    done = [(a, b) for a, b in pairs if "error" not in a and "error" not in b]
    return [a["id"] for a, b in done if a["output_digest"] != b["output_digest"]] if done else None


def _notes(settings: Settings, rows: Sequence[Mapping[str, Any]], subject: Mapping[str, Any]) -> list[str]:
    """All that a reader must know before trusting the figures."""
    notes = []
    if settings.random_weights:
        notes.append("The weights are random.")
    if settings.acceptance_rate is not None:
        notes.append(f"Tokens are scripted for an acceptance rate of {settings.acceptance_rate:g}, and not compared.")
    if link := subject.get("emulated_link_bytes_per_s"):
        share = f": 1/{settings.link_slowdown:g} of memory bandwidth" if settings.link_slowdown else ""
        notes.append(f"The link is emulated, at {link / 1e9:.3g} GB/s{share}.")
    if len(rows) < len(settings.turns):
        notes.append(f"Only {len(rows)} of {len(settings.turns)} runs were measured.")
    if subject.get("resumed"):
        notes.append("The benchmark was resumed, so its runs may lie far apart in time.")
    if settings.decode_only:
        notes.append("The prompts were computed beforehand, so TTFT and the prefill speed say nothing.")
    if settings.trace:
        notes.append(f"Tracing slowed the runs. The traces are under {settings.trace}.")
    if settings.base_url and len(rows) > 1:
        notes.append("Every run sent the same prompts, which the server may have kept in its prefix cache.")
    for row in rows:
        run = row["mode"] + (f" at concurrency {row['max_concurrency']}" if row["max_concurrency"] else "")
        if row["failed"]:
            first = next(request["error"] for request in row["requests"] if "error" in request)
            notes.append(f"{run}: {row['failed']} of {len(row['requests'])} requests failed. The first: {first}")
        if held := sum(request.get("ttft_ms", 0) is None for request in row["requests"]):
            notes.append(
                f"{run}: {held} of {len(row['requests'])} replies began with a whole tool call. "
                "They are left out of TTFT, TPOT, ITL and the prefill and decode speeds."
            )
        if row.get("timed_compilations"):
            notes.append(f"{run}: {row['timed_compilations']} programs were compiled inside the timed part.")
        if row["mode"] in MODES and MODES[row["mode"]].reading and not row["streamed_bytes"]:
            notes.append(f"{run}: nothing was streamed. Use prompts longer than tail_tokens plus chunk_tokens.")
        if differing := row["differing_requests"]:
            notes.append(f"{run}: {len(differing)} of {len(row['requests'])} outputs differ from the first run's.")
    return list(dict.fromkeys(notes))  # repeats often say the same
