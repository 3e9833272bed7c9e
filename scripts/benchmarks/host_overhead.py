"""Measures what the host costs a round. See docs/checking.md.

issue: the time to issue a round of Qwen3-32B's shape, against the time that its history needs to cross the link.
python: Python's own share of a model's decoding rounds, with 4 requests and with 32.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import numpy as np

from offload import KVLayout
from pallas_kernels import SoftmaxState, Tiling, choose_backend
from pallas_kernels.runtime import Devices, Program
from scripts.gpu_parts import configs
from scripts.gpu_parts.rounds import Load, Round
from specstream_jax import SamplingParams
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.bench.workloads import RANDOM_IDS
from specstream_jax.core.options import Options
from specstream_jax.engine import runtime

DEVICES, REQUESTS, TOKENS, WIDTH, LINK = 2, 8, 32768, 8, 25e9
BURST = 16  # programs between waits: dispatch blocks once 32 are in flight
FEW, MANY = 4, 32


@dataclass(frozen=True)
class IdleBackend:
    """Has its work planned as the kernel's is, and does none."""

    name: str = "idle"

    def tiling(self, rows: int, group: int, segments: int) -> Tiling:
        return choose_backend("pallas", "gpu").tiling(rows, group, segments)

    def fold(self, state: SoftmaxState, *_: Any) -> SoftmaxState:
        return state


def measure_issue(rounds: int) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    options, real = Options(model="none", tensor_parallel=DEVICES), configs.QWEN3_32B
    devices, chunks = runtime.start_jax(options), (TOKENS - options.tail_tokens) // options.chunk_tokens
    config = real | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
    config |= {"num_key_value_heads": DEVICES, "num_attention_heads": 8 * DEVICES}
    round_ = Round(config, Load(REQUESTS, WIDTH, chunks, 16, 16), devices, backend=IdleBackend())
    _, *samples = (_issue(round_) for _ in range(rounds + 1))
    wall, own, planning, waiting, programs = map(statistics.median, zip(*samples, strict=True))
    print(f"Issuing {programs:.0f} programs to {DEVICES} {devices.platform} devices, median of {rounds} rounds:")
    print(f"  at most {1e3 * wall:.0f} ms, by the clock: it holds any execution that delays the issuing thread")
    print(f"  at least {1e3 * own:.0f} ms, that thread's processor time: it lacks the runtime's launching threads")
    print(f"  planning is {1e3 * planning:.1f} ms of the first")
    print(f"  in neither: {1e3 * waiting:.0f} ms of waiting for the devices, after every {BURST} programs")
    heads = real["num_key_value_heads"] // DEVICES
    for packs in (False, True):
        sizes = (real["num_hidden_layers"], heads, real["head_dim"], "bfloat16", options.chunk_tokens, packs)
        transfer = REQUESTS * chunks * KVLayout(devices, *sizes).offloaded_bytes / LINK
        print(
            f"{'Packed' if packs else 'Raw'} history crosses in {1e3 * transfer:.0f} ms at {LINK / 1e9:.0f} GB/s: "
            f"issuing takes {own / transfer:.0%} to {wall / transfer:.0%} of that (goal: under a third)."
        )


def _issue(round_: Round) -> tuple[float, float, float, float, int]:
    start, own = time.perf_counter(), time.thread_time()
    target = round_.start()
    planning, waiting, programs = time.perf_counter() - start, 0.0, 0

    def wait() -> None:
        nonlocal waiting, own
        began, own_began = time.perf_counter(), time.thread_time()
        jax.block_until_ready((round_.runner.staging.current, target.hidden))
        waiting, own = waiting + time.perf_counter() - began, own + time.thread_time() - own_began

    while target.advance():
        programs += 1
        if programs % BURST == 0:
            wait()
    wait()
    return time.perf_counter() - start - waiting, time.thread_time() - own, planning, waiting, programs


class Stopwatch:
    """While it is on, a program's call waits for its results, so that the round has nothing else to wait for."""

    def __init__(self) -> None:
        self.programs = self.uploads = 0.0

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        call, upload = Program.__call__, Devices.upload

        def timed_call(program: Program, *arguments: Any) -> Any:
            start = time.perf_counter()
            results = jax.block_until_ready(call(program, *arguments))
            self.programs += time.perf_counter() - start
            return results

        def timed_upload(devices: Devices, arrays: Any) -> Any:
            start = time.perf_counter()
            uploaded = upload(devices, arrays)
            self.uploads += time.perf_counter() - start
            return uploaded

        with mock.patch.object(Program, "__call__", timed_call), mock.patch.object(Devices, "upload", timed_upload):
            yield


def measure_python(options: Options, prompt_tokens: int, rounds: int) -> None:
    each = {}
    with contextlib.closing(LLMEngine(options)) as llm_engine:
        print(llm_engine.plan.describe())
        for count in (FEW, MANY):
            whole, python, uploads = _decode(llm_engine, count, prompt_tokens, rounds)
            each[count] = python / count
            print(
                f"{count} requests: a round takes {1e3 * whole:.1f} ms, and Python {1e3 * python:.2f} ms "
                f"({1e3 * uploads:.2f} in uploads): {python / whole:.1%} (goal: under 5%), "
                f"{1e6 * each[count]:.0f} us for each request."
            )
    print(f"For each request, {MANY} cost {each[MANY] / each[FEW]:.2f} times what {FEW} do (goal: at most 1).")


def _decode(llm_engine: LLMEngine, count: int, prompt_tokens: int, rounds: int) -> tuple[float, float, float]:
    """Medians of a round's seconds, of Python's, and of the uploads among those. Plain and watched rounds alternate."""
    engine, random = llm_engine.engine, np.random.default_rng(count)
    params = SamplingParams(temperature=0, ignore_eos=True)
    requests = [
        llm_engine.requests.make(random.choice(RANDOM_IDS, prompt_tokens).tolist(), params) for _ in range(count)
    ]
    for request in requests:
        engine.add(request)
    plain, watched = list[float](), list[tuple[float, float]]()
    while len(watched) < rounds:
        all_decode, compiled, watch = len(engine.scheduler.decoding()) == count, Program.compiled, Stopwatch()
        watching = len(plain) > len(watched)
        with watch.on() if watching else contextlib.nullcontext():
            start = time.perf_counter()
            served = engine.step()
            jax.block_until_ready(
                [] if watching else [each.store.pool for each in (engine.runner, *engine.drafter.runners)]
            )
            seconds = time.perf_counter() - start
        if any(request.done for request in requests) or (all_decode and len(served) < count):
            raise SystemExit(
                f"{count} requests cannot share {2 * rounds} rounds. Lower --rounds, --width or the prompt."
            )
        if all_decode and compiled == Program.compiled:
            watched.append((seconds - watch.programs, watch.uploads)) if watching else plain.append(seconds)
    for request in requests:
        engine.remove(request)
    python, uploads = map(statistics.median, zip(*watched, strict=True))
    return statistics.median(plain), python, uploads


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("issue").add_argument("--rounds", type=_count, default=5)
    python = commands.add_parser("python")
    python.add_argument("--model", required=True)
    python.add_argument("--draft_model")
    python.add_argument("--drafter", default="auto")
    python.add_argument("--device_kv_bytes")
    python.add_argument("--width", type=_count, default=4, help="fixed, so that both loads do the same for a request")
    python.add_argument("--prompt_tokens", type=_count, default=32)
    python.add_argument("--rounds", type=_count, default=10)
    given = parser.parse_args(arguments)
    try:
        if given.command == "issue":
            return measure_issue(given.rounds)
        chosen = {name: getattr(given, name) for name in ("model", "draft_model", "drafter", "device_kv_bytes")}
        measure_python(Options(widths=[given.width], **chosen), given.prompt_tokens, given.rounds)
    except ValueError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
