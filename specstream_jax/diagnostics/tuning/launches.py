"""Tunes the fold's launch for decoding, for prefill and over 4-bit copies."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pallas_kernels.blocks import PREFILL_ROWS, SMALLEST_DOT, BlockedBackend, Launch, Launches
from specstream_jax.diagnostics.tuning.contest import Contest, Trial, hold
from specstream_jax.engine.kernels.comparing import Use, compare, first_fault, uses
from specstream_jax.engine.kernels.problems import Attention, Form, RandomKV
from specstream_jax.executor import ExecutorShape
from specstream_jax.executor.program_set import bucket_for

HISTORY_BYTES = 512 << 20  # of one layer, in a decoding load. No cache holds them
_PREFILL_SHARE = 8  # a prefill's history is so many times shorter: 16K tokens for an 8B model
_BATCH_REQUESTS = 16
_BATCH_WIDTH = 8
_TITLES = {"decode": "Decoding attention", "prefill": "Prefill attention", "quantised": "Attention over 4-bit copies"}


class _Load(NamedTuple):
    form: Form
    rows: int  # the bucket
    requests: int
    width: int
    tokens: int  # in each history


def tune_launches(shape: ExecutorShape, self_drafts: bool) -> Iterator[tuple[Contest, Launches]]:
    """Each contest, with the launches that have won so far. Decoding goes first, since 4-bit copies share its tile."""
    if not isinstance(shape.backend, BlockedBackend):
        return
    launches = shape.backend.launches(shape.heads.head_dim, shape.heads.dtype)
    used = {_kind(use) for use in uses(shape, self_drafts)}
    for kind in filter(used.__contains__, _TITLES):
        contest = _contest(shape, self_drafts, launches, kind)
        launches = launches._replace(**{kind: contest.winner.setting})
        yield contest, launches


def neighbours(launch: Launch, own_tile: bool) -> list[Launch]:
    tile, warps, stages = launch
    found = [launch._replace(stages=count) for count in (stages - 1, stages + 1, stages + 2) if count >= 1]
    found.append(launch._replace(warps=4 if warps == 8 else 8))
    if own_tile:
        found += [Launch(max(tile // 2, SMALLEST_DOT), 4, stages), Launch(min(2 * tile, 256), 8, stages)]
    return found


def with_launches(shape: ExecutorShape, launches: Launches | None) -> ExecutorShape:
    if not isinstance(shape.backend, BlockedBackend):
        return shape
    return dataclasses.replace(shape, backend=dataclasses.replace(shape.backend, tuned=launches))


def _contest(shape: ExecutorShape, self_drafts: bool, launches: Launches, kind: str) -> Contest:
    default = getattr(launches, kind)
    settings = dict.fromkeys([default, *neighbours(default, own_tile=kind != "quantised")])
    shapes = {setting: with_launches(shape, launches._replace(**{kind: setting})) for setting in settings}
    trials = [Trial(each, _label(each, kind)) for each in settings]
    timed: dict[Launch, list[Attention]] = {setting: [] for setting in settings}
    for form, rows, requests, width, tokens in _loads(shape, kind):
        kv = RandomKV(shape, [tokens] * requests)
        chains = [range(-1, width - 1)] * requests
        problems = [Attention(kv, shapes[setting].backend, form, rows, chains) for setting in settings]
        for trial, problem, outcome in zip(trials, problems, compare(problems, shape.model.dtype), strict=True):
            trial.fault = trial.fault or outcome.fault
            timed[trial.setting].append(problem)

    def run(trial: Trial) -> Any:
        return [problem.run() for problem in timed[trial.setting]]

    def fault(trial: Trial) -> str:
        """In every form and bucket that it would serve."""
        own = shapes[trial.setting]
        return first_fault(own, [use for use in uses(own, self_drafts) if _kind(use) == kind])

    return hold(_TITLES[kind], trials, run, fault)


def _loads(shape: ExecutorShape, kind: str) -> Sequence[_Load]:
    """Prefill has its largest chunk. The others have a lone request and a batch that drafts, whose times add."""
    layout = shape.layout
    program_set = shape.program_set
    tokens = HISTORY_BYTES * layout.layers // layout.token_bytes
    if kind == "prefill":
        return [_Load(Form.RESIDENT, shape.max_tokens, 1, shape.max_tokens, tokens // _PREFILL_SHARE)]
    form = Form.QUANTISED if kind == "quantised" else Form.RESIDENT
    buckets = program_set.quantised_buckets if kind == "quantised" else program_set.buckets
    most = max(size for size in buckets if size < PREFILL_ROWS)
    width = min(_BATCH_WIDTH, most)
    requests = min(_BATCH_REQUESTS, most // width, shape.max_requests)
    batch = _Load(form, bucket_for(requests * width, buckets), requests, width, tokens // requests)
    return [_Load(form, buckets[0], 1, 1, tokens), batch]


def _kind(use: Use) -> str:
    if use.form is Form.QUANTISED:
        return "quantised"
    return "prefill" if use.rows >= PREFILL_ROWS else "decode"


def _label(launch: Launch, kind: str) -> str:
    rest = f"warps {launch.warps}, stages {launch.stages}"
    return rest if kind == "quantised" else f"tile {launch.tile}, {rest}"
