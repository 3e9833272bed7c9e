"""Compiles models for GPUs that are not there, and prints what the compiler made of them.

Run it from a checkout, after `make test` has installed the CUDA plugin and Triton. A fault makes it exit with 1.

    PYTHONPATH=. python scripts/compile_report.py round

  round       five counts of a decoding round, each within its limit. By default for Qwen3-8B on an H100 and an RTX 4090
  kernels     no kernel of attention spills or overflows shared memory, and every fold uses tensor cores
  recurrence  nor does a kernel of DeltaNet
  matmuls     nor does the quantised matmul, for any form at any bucket, and it uses tensor cores
  grid        one request of any size keeps every multiprocessor busy
  programs    no program copies a weight or a pool, reads host memory in a kernel, or makes the host wait
"""

# ruff: noqa: E402 (JAX is set up before the modules that import it)
import os

from specstream_jax.core.cuda_notices import import_jax_quietly, without_cuda_notices

os.environ["JAX_PLATFORMS"] = "cpu"  # a GPU that is there would change no figure, and its memory would be taken
import_jax_quietly()

import argparse
import dataclasses
import itertools
import multiprocessing
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from pallas_kernels.quantised.reference import FORMS
from specstream_jax.core.options import Options
from specstream_jax.engine.memory import MemoryPlan
from specstream_jax.engine.warm_up import planned_programs
from tests.gpu import round_counts
from tests.gpu.absent import CARDS
from tests.gpu.coverage import KINDS, busy_blocks, most_tokens
from tests.gpu.host_reads import DRAFTERS, rounds_with
from tests.gpu.machine_code import attention_programs, delta_programs, matmul_program, usage
from tests.gpu.models import MODELS, QWEN3_6_27B_INT4, weights_and_pool

Rows = Iterator[tuple[dict[str, Any], bool]]  # each with whether it is as it should be
HYBRID = "Qwen3.6-27B-int4"
CHOICES = MODELS | {HYBRID: QWEN3_6_27B_INT4}


def one_round(args: argparse.Namespace) -> Rows:
    """Each card's programs compile in a process of their own, while this one runs the tiny model."""
    cases = list(itertools.product(args.models or ["Qwen3-8B"], args.cards or ["H100", "RTX4090"]))
    with ProcessPoolExecutor(min(len(cases), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as processes:
        compiled = [processes.submit(_compiled_counts, args, card, name) for name, card in cases]
        rounds = [noted for drafter in DRAFTERS for noted in rounds_with(drafter)]
        columns = {}
        for (name, card), future in zip(cases, compiled, strict=True):
            counts, waits_in_programs = future.result()
            counts[round_counts.HOST_WAITS] = round_counts.host_waits(rounds, waits_in_programs)
            columns[f"{name} on {card}"] = counts
    for count, limit in round_counts.LIMITS.items():
        found = {case: counts[count] for case, counts in columns.items()}
        shown = {case: round(value, 2) for case, value in found.items()}
        yield {"count": count, **shown, "limit": limit}, max(found.values()) <= limit


def _compiled_counts(args: argparse.Namespace, card: str, name: str) -> tuple[dict[str, float], dict[str, int]]:
    options = Options(model="absent", tensor_parallel=args.tensor_parallel or 1)
    counts = round_counts.Counts(CARDS[card], CARDS[card].plan(options, CHOICES[name]).target)
    found = {
        round_counts.LAYER_KERNELS: counts.layer_kernels(),
        round_counts.IMBALANCE: counts.imbalance(),
        round_counts.HEAD_READS: counts.head_reads(),
        round_counts.SPILLS: sum(map(counts.spilling_kernels, args.backends)),
    }
    return found, counts.waits_in_programs()


def grid(args: argparse.Namespace) -> Rows:
    """The fewest busy thread blocks, over every number of tokens that one request can have."""
    for kind, card, name in itertools.product(KINDS, args.cards or CARDS, args.models or MODELS):
        shape = _plan(args, card, name).target
        multiprocessors = CARDS[card].multiprocessors
        fewest = min(busy_blocks(shape, kind, tokens) for tokens in range(1, most_tokens(shape, kind) + 1))
        row = {"buckets": kind, "card": card, "model": name, "multiprocessors": multiprocessors}
        yield row | {"fewest blocks": fewest}, fewest >= multiprocessors


def kernels(args: argparse.Namespace) -> Rows:
    for backend, card in itertools.product(args.backends, args.cards or CARDS):
        shapes = [_plan(args, card, name).target for name in args.models or MODELS]
        for heads, shape in {shape.heads: shape for shape in shapes}.items():
            for (form, launch), program in attention_programs(CARDS[card], CARDS[card].backend(backend), shape).items():
                found = usage(CARDS[card], program)
                row = {"backend": backend, "card": card, "dtype": heads.dtype, "head size": heads.head_dim}
                row |= {"group": heads.group, "form": form, "launch": launch}
                multiplies = found.tensor_instructions > 0 or form == "merge"
                yield row | found._asdict(), found.spilled_bytes == 0 and multiplies


def recurrence(args: argparse.Namespace) -> Rows:
    """For Qwen3.6-27B. It is in float32, and so uses no tensor cores."""
    for card in args.cards or CARDS:
        state = _plan(args, card, HYBRID).target.state
        assert state
        for name, program in delta_programs(CARDS[card], CARDS[card].backend(), state.layout.sizes).items():
            found = usage(CARDS[card], program)
            yield {"card": card, "kernel": name} | found._asdict(), found.spilled_bytes == 0


def matmuls(args: argparse.Namespace) -> Rows:
    """For Qwen3-8B's `down`. Rows that share a thread block's shape differ only in their grid."""
    for card, name, rows in itertools.product(args.cards or CARDS, args.forms or FORMS, (16, 32, 128, 2048)):
        found = usage(CARDS[card], matmul_program(CARDS[card], FORMS[name], (4096, 12288), rows))
        sound = found.spilled_bytes == 0 and found.tensor_instructions > 0 and found.async_copies > 0
        yield {"card": card, "form": name, "rows": rows} | found._asdict(), sound


def programs(args: argparse.Namespace) -> Rows:
    """Those that the engine lists."""
    for backend, card, name in itertools.product(args.backends, args.cards or CARDS, args.models or MODELS):
        plan = _plan(args, card, name, backend)
        for program in planned_programs(plan).all:
            if not args.programs.search(program.name):
                continue
            schedule, launches = CARDS[card].compile_with_launches(program)
            copies = schedule.copies_of(weights_and_pool(plan.target))
            on_host = schedule.kernels_on_host_memory()
            waits = schedule.host_decisions()
            graphs = launches.count("CommandBuffer")
            row = {"backend": backend, "card": card, "model": name, "program": program.name, "copies": len(copies)}
            row |= {"on host": len(on_host), "waits": len(waits), "graphs": graphs}
            row |= {"other launches": len(launches) - graphs, "working MiB": schedule.working_bytes >> 20}
            yield row, not copies + on_host + waits


def _plan(args: argparse.Namespace, card: str, name: str, backend: str = "auto") -> MemoryPlan:
    """With two blocks, which is as many as differ, and which lets every model fit every card."""
    options = Options(model="absent", tensor_parallel=args.tensor_parallel or 2, attention_backend=backend)
    config = CHOICES[name]
    return CARDS[card].plan(options, dataclasses.replace(config, layers=config.blocks[1].stop))


TABLES = {
    "round": one_round,
    "kernels": kernels,
    "recurrence": recurrence,
    "matmuls": matmuls,
    "grid": grid,
    "programs": programs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--cards", nargs="+", choices=CARDS, help="by default all, but for `round`")
    parser.add_argument("--models", nargs="+", choices=CHOICES, help="by default all plain ones, but for `round`")
    parser.add_argument("--forms", nargs="+", choices=FORMS, help="of quantised matrices; by default all")
    parser.add_argument("--backends", nargs="+", choices=("pallas", "triton"), default=["pallas", "triton"])
    parser.add_argument("--programs", type=re.compile, default="", help="a pattern for their names: '256 tokens|head'")
    parser.add_argument("--tensor_parallel", type=int, choices=(1, 2), help="by default 1 for `round`, and else 2")
    args = parser.parse_args()
    faults = 0
    for table in args.tables:
        for index, (row, good) in enumerate(TABLES[table](args)):
            if not index:
                print(f"\n| {' | '.join(row).replace('_', ' ')} |\n{'| --- ' * len(row)}|")
            print(f"| {' | '.join(map(str, row.values()))} |{'' if good else ' FAULT'}", flush=True)
            faults += not good
    sys.exit(f"{faults} rows have a fault." if faults else 0)


if __name__ == "__main__":
    with without_cuda_notices():
        main()
