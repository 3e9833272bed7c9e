"""Modes of `specstream bench`, each against the first, with random weights and a scripted acceptance rate."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scripts.gpu_parts import configs, program_sets
from specstream_jax.bench.in_process import InProcessBenchmark
from specstream_jax.bench.report import summarize
from specstream_jax.bench.settings import Settings
from specstream_jax.core.options import Options
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.executor.program_set import GPU

ACCEPTANCE_RATE = 0.8
_PAIR = (configs.QWEN3_8B, configs.QWEN3_06B)
_KEPT = ("decode_tokens_per_s", "accept_length", "rounds", "streamed_bytes", "timed_compilations")


def compare_modes(modes: str, max_tokens: int) -> Iterator[Finding]:
    on_gpu = first_device().platform == "gpu"
    if on_gpu:
        # A quarter of each model's layers fits 24 GB, and keeps the ratios of weights, KV and draft.
        pair = [each | {"num_hidden_layers": each["num_hidden_layers"] // 4} for each in _PAIR]
        requests = 4
        prompt = 16384 + 512 + 1  # 8 chunks, the tail, and the one token that is prefilled
        sizes = {}
        program_set = GPU.ending_at(256)  # decoding's buckets. Prompts are not timed, and theirs take long to compile
    else:
        pair = [configs.SMALL, configs.SMALL | {"num_hidden_layers": 1}]
        requests = 2
        prompt = 96 + 16 + 1
        max_tokens = 12
        program_set = program_sets.SMALL
        sizes = {"chunk_tokens": 16, "tail_tokens": 16, "device_kv_bytes": 190_000, "host_kv_bytes": "16MiB"}
    settings = Settings(
        modes=modes,
        random_prompt_tokens=prompt,
        max_concurrency=[requests],
        max_tokens=max_tokens,
        random_weights=True,
        acceptance_rate=ACCEPTANCE_RATE,
        decode_only=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        model, draft = (str(configs.write(config, Path(folder, str(index)))) for index, config in enumerate(pair))
        longest = prompt + max_tokens + 128  # with room for the widest round
        options = Options(
            model=model, draft_model=draft, residency="offload", max_num_seqs=requests, max_context=longest, **sizes
        )
        first = None
        for run in InProcessBenchmark(settings, options, program_set).runs():
            row = summarize(run)
            first = first or row
            yield judge_run(row, first, [each.error for each in run.exchanges if each.error])


def judge_run(row: Mapping[str, Any], first: Mapping[str, Any], errors: list[str]) -> Finding:
    name, speed, figures = f"mode {row['mode']}", row["decode_tokens_per_s"], {key: row[key] for key in _KEPT}
    if errors or not (speed and row["streamed_bytes"]):
        detail = errors[0] if errors else "no streamed round was timed"
        return Finding(name, "failed", detail, "Report this with the JSON result.", figures)
    detail = f"{speed:.1f} tokens/s for each request, accept length {row['accept_length']:.2f}"
    if row is not first and first["decode_tokens_per_s"]:
        figures |= {"baseline": first["mode"], "speed_up": speed / first["decode_tokens_per_s"]}
        detail += f"; {figures['speed_up']:.2f} times {first['mode']}"
        detail += " (the paper: 2.2 to 2.5)" * ((first["mode"], row["mode"]) == ("k1", "k5"))
    if row["timed_compilations"]:
        remedy = f"Distrust this figure: {row['timed_compilations']} programs were compiled while it was timed."
        return Finding(name, "warning", detail, remedy, figures)
    return Finding(name, "ok", detail, figures=figures)
