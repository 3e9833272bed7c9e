"""Compiles the paper's models for GPUs that are not there, and prints what the compiler made of them.

Run it from a checkout, after `make test` has installed the CUDA plugin and Triton. It fails if a kernel spills or uses
no tensor core, if one request leaves a multiprocessor idle (but for the narrowest streamed ones, which it counts), or
if a program copies a weight or a pool.

    PYTHONPATH=. JAX_PLATFORMS=cpu python scripts/compile_report.py grid kernels programs
"""

import argparse
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

from specstream_jax.core.options import Options
from specstream_jax.engine.memory import MemoryPlan
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.executor.program_set import GPU
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.coverage import KINDS, MOST_UNDERFILLED_STREAMED_TOKENS, busy_blocks, most_tokens
from tests.gpu.machine_code import FORMS, fold_program, usage
from tests.gpu.models import PAPER, weights_and_pool

CARDS = {"A100": A100, "H100": H100, "RTX4090": RTX_4090}

Rows = Iterator[tuple[dict[str, Any], bool]]  # each with whether it is as it should be


def grid(args: argparse.Namespace) -> Rows:
    """The fewest busy thread blocks, over every number of tokens that one request can have."""
    for kind, card, name in itertools.product(KINDS, args.cards, args.models):
        shape = _plan(args, card, name).target
        multiprocessors = CARDS[card].multiprocessors
        blocks = {tokens: busy_blocks(shape, kind, tokens) for tokens in range(1, most_tokens(shape, kind) + 1)}
        underfilled = max((tokens for tokens, busy in blocks.items() if busy < multiprocessors), default=0)
        row = {"buckets": kind, "card": card, "model": name, "multiprocessors": multiprocessors}
        row |= {"fewest blocks": min(blocks.values()), "too few up to tokens": underfilled}
        yield row, underfilled <= (MOST_UNDERFILLED_STREAMED_TOKENS if kind == "streamed" else 0)


def kernels(args: argparse.Namespace) -> Rows:
    """Buckets that share a tile differ only in strides, so the largest stands for them all."""
    for backend_name, card in itertools.product(args.backends, args.cards):
        backend = CARDS[card].backend(backend_name)
        distinct = {}
        for name, tokens in itertools.product(args.models, GPU.buckets):
            model = _plan(args, card, name).target.model
            tile = backend.tile(tokens, model.group)
            distinct[model.dtype, model.config.head_dim, model.kv_heads, model.group, tile] = tokens
        for ((dtype, head_dim, heads, group, tile), tokens), form in itertools.product(distinct.items(), FORMS):
            program = fold_program(CARDS[card], backend, form, tokens, group, dtype, head_dim, heads=heads)
            found = usage(CARDS[card], program)
            row = {"backend": backend_name, "card": card, "dtype": dtype, "group": group, "tile": tile, "form": form}
            yield row | found._asdict(), found.spilled_bytes == 0 and found.tensor_instructions > 0


def programs(args: argparse.Namespace) -> Rows:
    """Those that the engine lists."""
    for backend, card, name in itertools.product(args.backends, args.cards, args.models):
        plan = _plan(args, card, name, backend)
        for program in planned_programs(plan).all:
            if not args.programs.search(program.name):
                continue
            schedule, launches = CARDS[card].compile_with_launches(program)
            copies = schedule.copies_of(weights_and_pool(plan.target))
            on_host = schedule.kernels_on_host_memory()
            graphs = launches.count("CommandBuffer")
            row = {"backend": backend, "card": card, "model": name, "program": program.name, "copies": len(copies)}
            row |= {"on host": len(on_host), "graphs": graphs, "other launches": len(launches) - graphs}
            row |= {"working MiB": schedule.working_bytes >> 20}
            yield row, not copies + on_host


def _plan(args: argparse.Namespace, card: str, name: str, backend: str = "auto") -> MemoryPlan:
    """With two layers, which is as many as differ, and which lets every model fit every card."""
    options = Options(model="absent", tensor_parallel=args.tensor_parallel, attention_backend=backend)
    return CARDS[card].plan(options, dataclasses.replace(PAPER[name], layers=2))


def main() -> None:
    tables = {table.__name__: table for table in (grid, kernels, programs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    for flag, choices in {"cards": CARDS, "models": PAPER, "backends": ("pallas", "triton")}.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--programs", type=re.compile, default="", help="a pattern for their names: '256 tokens|head'")
    parser.add_argument("--tensor_parallel", type=int, choices=(1, 2), default=2)
    args = parser.parse_args()
    faults = 0
    for table in args.tables:
        for index, (row, good) in enumerate(tables[table](args)):
            if not index:
                print(f"\n| {' | '.join(row).replace('_', ' ')} |\n{'| --- ' * len(row)}|")
            print(f"| {' | '.join(map(str, row.values()))} |{'' if good else ' FAULT'}", flush=True)
            faults += not good
    sys.exit(f"{faults} rows have a fault." if faults else 0)


if __name__ == "__main__":
    main()
