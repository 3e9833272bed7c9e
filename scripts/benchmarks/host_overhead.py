"""Measures what the host costs a round. See docs/performance.md.

issue: the time to issue a round of Qwen3-32B's shape, against the time that its history needs to cross the link.
python: the engine thread's share of a model's decoding rounds, with 4 requests and with 32.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from offload import KVLayout
from pallas_kernels import Heads, SoftmaxState, Tiling, choose_backend, state_shapes
from pallas_kernels.runtime import Program
from scripts.gpu_parts import configs
from scripts.gpu_parts.rounds import Load, Round
from specstream_jax import SamplingParams
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.bench.workloads import RANDOM_IDS
from specstream_jax.core.options import Options
from specstream_jax.engine import runtime

DEVICES = 2
REQUESTS = 8
TOKENS = 32768
WIDTH = 8
LINK = 25e9  # bytes a second
BURST = 16  # programs between waits: dispatch blocks once 32 are in flight
FEW = 4
MANY = 32


@dataclass(frozen=True)
class IdleBackend:
    """Has its work planned as the kernel's is, and does none."""

    name: str = "idle"

    def tiling(self, rows: int, heads: Heads, segments: int) -> Tiling:
        return choose_backend("pallas", "gpu").tiling(rows, heads, segments)

    def first_fold(self, state_rows: int, queries: jax.Array, *_: Any) -> SoftmaxState:
        return jax.tree.map(jnp.zeros_like, state_shapes(state_rows, queries.shape))

    def finish(self, state: SoftmaxState, merges: jax.Array, dtype: Any) -> jax.Array:
        return state.weighted[:, : len(merges)].swapaxes(0, 1).astype(dtype)

    def fold(self, state: SoftmaxState, *_: Any) -> SoftmaxState:
        return state

    def grouped_matmul(self, *_: Any) -> Any:
        raise NotImplementedError("The model has no experts.")


def measure_issue(rounds: int) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    options = Options(model="none", tensor_parallel=DEVICES)
    devices = runtime.start_jax(options)
    chunks = (TOKENS - options.tail_tokens) // options.chunk_tokens
    real = configs.QWEN3_32B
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
    """Seconds by the clock, of this thread, of planning and of waiting, and the number of programs."""
    start = time.perf_counter()
    own_start = time.thread_time()
    target = round_.start()
    planning = time.perf_counter() - start
    waiting = 0.0
    own_waiting = 0.0
    programs = 0

    def wait() -> None:
        nonlocal waiting, own_waiting
        began = time.perf_counter()
        own_began = time.thread_time()
        jax.block_until_ready((round_.staging.current, target.stack.hidden))
        waiting += time.perf_counter() - began
        own_waiting += time.thread_time() - own_began

    while target.advance():
        programs += 1
        if programs % BURST == 0:
            wait()
    wait()
    wall = time.perf_counter() - start - waiting
    own = time.thread_time() - own_start - own_waiting
    return wall, own, planning, waiting, programs


class RoundTimes(NamedTuple):
    """In seconds."""

    whole: float
    python: float  # the engine thread's processor time: uploads and calls of programs, but no wait for a device


def measure_python(options: Options, prompt_tokens: int, rounds: int) -> None:
    each = {}
    with contextlib.closing(LLMEngine(options)) as llm_engine:
        print(llm_engine.plan.describe())
        for count in (FEW, MANY):
            whole, python = _decode(llm_engine, count, prompt_tokens, rounds)
            each[count] = python / count
            print(
                f"{count} requests: a round takes {1e3 * whole:.1f} ms, and Python at most {1e3 * python:.2f} ms: "
                f"{python / whole:.1%} (goal: under 5%), {1e6 * each[count]:.0f} us for each request."
            )
    print(f"For each request, {MANY} cost {each[MANY] / each[FEW]:.2f} times what {FEW} do (goal: at most 1).")


def _decode(llm_engine: LLMEngine, count: int, prompt_tokens: int, rounds: int) -> RoundTimes:
    """Medians, of rounds in which all requests decode and nothing is compiled."""
    engine = llm_engine.engine
    random = np.random.default_rng(count)
    params = SamplingParams(temperature=0, ignore_eos=True)
    prompts = random.choice(RANDOM_IDS, (count, prompt_tokens)).tolist()
    requests = [llm_engine.requests.make(prompt, params) for prompt in prompts]
    for request in requests:
        engine.add(request)
    samples: list[RoundTimes] = []
    while len(samples) < rounds:
        all_decode = len(engine.scheduler.decoding()) == count
        compiled = Program.compiled
        start = time.perf_counter()
        own_start = time.thread_time()
        served = engine.step()
        own = time.thread_time() - own_start
        for executor in (engine.executor, *engine.drafter.executors):
            executor.wait()
        seconds = time.perf_counter() - start
        if any(request.done for request in requests) or (all_decode and len(served) < count):
            raise SystemExit(f"{count} requests cannot share {rounds} rounds. Lower --rounds, --width or the prompt.")
        if all_decode and compiled == Program.compiled:
            samples.append(RoundTimes(seconds, own))
    for request in requests:
        engine.remove(request)
    return RoundTimes(*np.median(samples, axis=0))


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
