"""A draft that steps without pause in another process, under each cap, beside a target that streams.

The processes speak in lines on a pipe, so this needs neither pyzmq nor msgspec.
"""

import contextlib
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping

import jax

from scripts.gpu_parts import configs
from scripts.gpu_parts.rounds import Load, Round
from scripts.gpu_parts.streaming import round_seconds, target_round
from specstream_jax.diagnostics import sharing
from specstream_jax.diagnostics.findings import Finding, Skip
from specstream_jax.diagnostics.isolation import child_environment
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.draft_worker import mps

SHARES = (0.25, mps.PAPER_SHARE, 1.0)
_ANSWER = "answer "  # sets the draft's answers apart from anything that a library prints


class Draft:
    """Ends when its input does, and so with this process."""

    def __init__(self, limits: Mapping[str, str]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = child_environment() | dict(limits)
        self.process = subprocess.Popen([sys.executable, "-m", __name__], env=environment, text=True, **pipes)

    def ask(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self) -> float:
        for line in self.process.stdout:
            if line.startswith(_ANSWER):
                return float(line.removeprefix(_ANSWER))
        raise RuntimeError(f"The draft's process ended with status {self.process.wait()}.")


def sweep() -> Iterator[Finding]:
    try:
        gpu, _ = sharing.join()
        caps = {f"{tpcs} TPCs": mps.draft_limits(tpcs, gpu) for tpcs in (round(share * gpu.tpcs) for share in SHARES)}
    except (Skip, mps.NoMps) as reason:
        yield Finding("MPS caps", "skipped", f"{reason}, so the draft is uncapped")
        gpu, caps = None, {"no cap": {}}
    with contextlib.ExitStack() as stack:
        drafts = {cap: Draft(limits) for cap, limits in caps.items()}  # all at once, so that they compile together
        for draft in drafts.values():
            stack.enter_context(draft.process)
        target = target_round(first_device(), packs=False)
        multiprocessors = {cap: int(draft.answer()) for cap, draft in drafts.items()}
        if gpu and (clients := sharing.count_clients()) <= len(drafts):
            yield Finding("MPS clients", "failed", f"{clients} of {len(drafts) + 1} processes joined", sharing.REMEDY)
            return
        alone = round_seconds(target)
        for cap, draft in drafts.items():
            step_alone = draft.ask()
            beside = round_seconds(target)
            step, slowdown = draft.ask(), beside / alone - 1
            detail = (
                f"a step takes {1e3 * step:.2f} ms ({1e3 * step_alone:.2f} alone); the target is {slowdown:+.1%} slower"
            )
            figures = {"draft_step_seconds": step, "draft_step_alone_seconds": step_alone, "target_slowdown": slowdown}
            figures |= {"target_alone_seconds": alone, "draft_multiprocessors": multiprocessors[cap] or None}
            yield Finding(f"draft with {cap}", "ok", detail, figures=figures)


def _draft() -> None:
    """Answers when it is ready. Asked, it times a step alone and steps on. Asked again, it gives their mean."""
    devices = first_device()
    config, tokens = (configs.QWEN3_06B, 2048) if devices.platform == "gpu" else (configs.SMALL, 16)
    round_ = Round(config, Load(8, 1, 0, tokens, tokens), devices)

    def step() -> None:
        jax.block_until_ready(round_.start().finish())

    def answer(figure: float) -> None:
        print(f"{_ANSWER}{figure}", flush=True)

    step()
    answer(getattr(jax.local_devices()[0], "core_count", 0))
    while sys.stdin.readline():
        answer(round_seconds(round_))
        start, steps = time.perf_counter(), 0
        while not (steps and select.select([sys.stdin], [], [], 0)[0]):
            step()
            steps += 1
        sys.stdin.readline()
        answer((time.perf_counter() - start) / steps)


if __name__ == "__main__":
    _draft()
