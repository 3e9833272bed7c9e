"""Compares draft copies of several sizes with the baselines, by tokens for each streamed byte, at equal device memory.

    PYTHONPATH=. python scripts/benchmarks/compare_copies.py --model=M --draft_model=D --input=FILE [--rows=...]

Every row but `whole` has a pool for the requests' tails and a tenth of their histories. Three kinds self-draft with
packing: `whole`; a number, which is the `draft_copy_share` with only the tails resident; and `free`, where the engine
divides the pool. Their width is 32, or the one after an `x`, as in `freex64`. Any other row is a mode of
`specstream bench`, whose flags this takes. `--disk_kv_dir` keeps the prompts' KV for the next command.
"""

import dataclasses
import sys

from absl import flags

from launch import flag_sets
from specstream_jax.bench.in_process import InProcessBenchmark
from specstream_jax.bench.modes import MODES, Mode
from specstream_jax.bench.report import summarize
from specstream_jax.bench.settings import Settings
from specstream_jax.core.options import Options
from specstream_jax.engine.memory import MemoryPlan

ROOM = 0.1  # of the histories, beside their tails
WHOLE = "whole"
FREE = "free"
_WIDTH = 32


class EqualMemory(InProcessBenchmark):
    def _plan_modes(self) -> dict[str, MemoryPlan]:
        plans = super()._plan_modes()
        return {name: plan if name == WHOLE else self._with_small_pool(plan) for name, plan in plans.items()}

    def _with_small_pool(self, plan: MemoryPlan) -> MemoryPlan:
        layout = plan.target.layout
        tail = layout.pages_for(plan.tiering.tail_tokens + layout.chunk_tokens + _WIDTH)
        history = sum(request.prompt_length for request in self._originals)
        pages = len(self._originals) * tail + layout.pages_for(int(ROOM * history))
        copy = plan.target.copy and dataclasses.replace(plan.target.copy, most_pages=pages)
        return dataclasses.replace(plan, target=dataclasses.replace(plan.target, pool_pages=pages, copy=copy))


def mode_of(row: str) -> Mode:
    if row in MODES:
        return MODES[row]
    share, _, width = row.partition("x")
    overrides = {**MODES["packed"].overrides, "widths": (int(width or _WIDTH),)}
    if share == FREE:
        overrides["residency"] = "gpu_first"
    elif share != WHOLE:
        overrides["draft_copy_share"] = float(share)
    return Mode(overrides)


def main() -> None:
    values = flags.FlagValues()
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, Settings)
    flag_sets.define(values, "rows", "whole,0.1,0.05,freex64,chain_gpu_first,triforce", "What to compare.")
    values(sys.argv)
    MODES.update({row: mode_of(row) for row in values.rows.split(",")})
    settings = Settings(**flag_sets.given(values, Settings) | {"modes": values.rows, "decode_only": True})
    benchmark = EqualMemory(settings, flag_sets.options(values))
    print("| Row | Accept length | Rounds | Tokens/GiB | Peak device KV, MiB | Of it the copy |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for run in benchmark.runs():
        if errors := [exchange.error for exchange in run.exchanges if exchange.error]:
            raise SystemExit(errors[0])
        row = summarize(run)
        rates = f"{row['accept_length']:.2f} | {row['rounds']} | {row['tokens_per_streamed_gib']:.2f}"
        sizes = f"{row['peak_device_kv_bytes'] >> 20} | {row['peak_draft_copy_bytes'] >> 20}"
        print(f"| `{run.mode}` | {rates} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
