"""Checks and measures all that only a real GPU can show, in under ten minutes. See docs/checking.md.

It needs a checkout and no network. With no GPU it runs a small form, which checks only the script itself.
"""

import argparse
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from scripts.gpu_parts.goals import judge_goals
from specstream_jax.diagnostics.findings import Finding, any_failed, tally
from specstream_jax.diagnostics.isolation import run_isolated

VERSION = 1  # of the result; it goes up when a field is removed or changes its meaning
SECONDS = 580  # for the whole
BACKENDS = ("pallas", "triton", "xla")
DTYPES = ("bfloat16", "float16", "float32")
NO_GPU = "No GPU was found. These are the small forms, and their figures say nothing about a GPU."


class Part(NamedTuple):
    name: str
    check: str
    arguments: Mapping[str, Any] = {}


class Stage(NamedTuple):
    """Its parts run at once, as far as there are cores. So those that time anything have a stage each."""

    seconds: float  # for each part; up to twice that, if the stages before it have left the time
    parts: Sequence[Part]


def _alone(seconds: float, name: str, check: str, **arguments: Any) -> Stage:
    return Stage(seconds, [Part(name, check, arguments)])


def _tokens(name: str, model: str, drafter: str = "none", pack_history: bool = False, **options: Any) -> Part:
    arguments = {"model": model, "drafter": drafter, "pack_history": pack_history, **options}
    return Part(f"tokens/{name}", "scripts.gpu_parts.exactness:check_tokens", arguments)


STAGES = [
    Stage(
        20,
        [
            Part("machine/versions", "specstream_jax.diagnostics.versions:check_versions"),
            Part("machine/devices", "specstream_jax.diagnostics.machine:check_machine"),
        ],
    ),
    Stage(
        85,
        [
            *(
                Part(f"kernels/{name}", "scripts.gpu_parts.exactness:check_kernels", {"backend": name})
                for name in BACKENDS
            ),
            *(Part(f"matmuls/{dtype}", "scripts.gpu_parts.matmuls:check_forms", {"dtype": dtype}) for dtype in DTYPES),
            _tokens("offloaded", "qwen3"),
            _tokens("packed", "qwen3", pack_history=True),
            _tokens("self", "qwen3", drafter="self", pack_history=True, widths=[8], draft_copy_share=0.15),
            _tokens("experts", "qwen3_moe"),
            _tokens("awq", "qwen3_awq"),
            _tokens("fp8", "qwen3_fp8"),
            _tokens("gguf", "qwen3_gguf"),
            _tokens("host_embedding", "qwen3", host_embedding=True),
            _tokens("hybrid", "qwen3_5"),
            _tokens("hybrid_self", "qwen3_5", drafter="self", pack_history=True, widths=[8], draft_copy_share=0.15),
            _tokens("hybrid_mtp", "qwen3_5_moe", drafter="mtp", widths=[4]),
            Part("tokens/prefill", "scripts.gpu_parts.exactness:check_prefill_and_chain"),
        ],
    ),
    _alone(15, "machine/limits", "scripts.gpu_parts.limits:measure_device"),
    _alone(90, "resident/engine", "scripts.gpu_parts.resident:measure_engine"),
    _alone(35, "resident/transformers", "scripts.gpu_parts.peer:measure_transformers"),
    _alone(40, "resident/hybrid", "scripts.gpu_parts.resident:measure_hybrid"),
    _alone(25, "attention/pallas", "scripts.gpu_parts.attention:measure_backend", backend="pallas"),
    _alone(20, "attention/cudnn", "scripts.gpu_parts.attention:measure_cudnn"),
    _alone(20, "attention/triton", "scripts.gpu_parts.attention:measure_backend", backend="triton"),
    _alone(25, "matmuls/speed", "scripts.gpu_parts.matmuls:measure_matmuls"),
    _alone(15, "link/copies", "specstream_jax.diagnostics.link:check_link"),
    _alone(25, "link/packed", "scripts.gpu_parts.streaming:measure_round", packs=True),
    _alone(20, "link/raw", "scripts.gpu_parts.streaming:measure_round", packs=False),
    _alone(30, "link/hybrid", "scripts.gpu_parts.streaming:measure_hybrid_round"),
    _alone(85, "modes", "scripts.gpu_parts.modes:compare_modes", modes="k1,k5,specstream", max_tokens=192),
    _alone(30, "mps/sweep", "scripts.gpu_parts.mps_sweep:sweep"),  # last, since a daemon takes a while to leave
]


def choose(names: Sequence[str]) -> list[Stage]:
    """The parts or groups of parts with these names, and always the machine, which says what they ran on."""
    known = {name for stage in STAGES for part in stage.parts for name in (part.name, part.name.split("/")[0])}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"There is no part {unknown[0]!r}. Choose from: {' '.join(sorted(known))}")

    def wanted(part: Part) -> bool:
        return not names or not {part.name, part.name.split("/")[0]}.isdisjoint([*names, "machine"])

    return [Stage(stage.seconds, parts) for stage in STAGES if (parts := list(filter(wanted, stage.parts)))]


def run_stages(stages: Sequence[Stage], patience: float) -> Iterator[tuple[Part, float, list[Finding]]]:
    def run(part: Part, limit: float) -> tuple[Part, float, list[Finding]]:
        start = time.monotonic()
        findings = run_isolated(part.name, part.check, part.arguments, limit)
        return part, time.monotonic() - start, findings

    end, at_once = time.monotonic() + patience * SECONDS, max(1, (os.cpu_count() or 1) // 2)
    for index, stage in enumerate(stages):
        spare = end - time.monotonic() - patience * sum(each.seconds for each in stages[index:])
        limit = patience * stage.seconds + min(max(spare, 0), patience * stage.seconds)
        with ThreadPoolExecutor(at_once) as pool:
            yield from pool.map(run, stage.parts, itertools.repeat(limit))


def with_share_of_memory(finding: Finding, earlier: Sequence[Finding]) -> Finding:
    """All kinds of attention are held against one measurement."""
    memory, speed = _figure(earlier, "memory_bytes_per_s"), finding.figures.get("kv_bytes_per_s")
    if not (memory and speed):
        return finding
    detail, share = f"{finding.detail}, {speed / memory:.0%} of memory bandwidth", {"share_of_memory": speed / memory}
    return dataclasses.replace(finding, detail=detail, figures=finding.figures | share)


def _figure(findings: Sequence[Finding], name: str) -> Any:
    return next((each.figures[name] for each in findings if name in each.figures), None)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="such as link or link/packed; by default all")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every time limit, for a slow machine")
    given = parser.parse_args(arguments)
    if not 0 < given.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    stages = choose(given.parts)
    output = Path(os.environ.get("OUT") or Path(__file__).resolve().parents[1], "gpu-check.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    everything, parts, total = list[Finding](), dict[str, Any](), sum(len(stage.parts) for stage in stages)
    for part, seconds, found in run_stages(stages, given.patience):
        findings = [with_share_of_memory(finding, everything) for finding in found]
        everything += findings
        print(f"\n{part.name} ({seconds:.0f} s)", *findings, sep="\n", flush=True)
        parts[part.name] = {"seconds": seconds, "findings": list(map(dataclasses.asdict, findings))}
        on_gpu, complete = _figure(everything, "platform") == "gpu", len(parts) == total
        if on_gpu:  # so that a later part that cannot start CUDA fails, and does not pass in its small form
            os.environ["JAX_PLATFORMS"] = "cuda,cpu"
        result = {"version": VERSION, "on_gpu": on_gpu, "complete": complete}
        result |= {"passed": complete and not any_failed(everything), "parts": parts}
        goals = list(judge_goals(everything, on_gpu))
        result["goals"] = list(map(dataclasses.asdict, goals))
        # After every part, so that an interruption loses only one. JSON has no NaN, which a broken kernel may give.
        output.write_text(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2) + "\n")
    print("\nThe goals, for Qwen3-8B on an H100", *goals, sep="\n")
    print(f"\n{tally(everything + goals)}. The result is in {output}.", *[NO_GPU] * (not on_gpu), sep="\n")
    return int(any_failed(everything))


if __name__ == "__main__":
    raise SystemExit(main())
