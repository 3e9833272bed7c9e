"""Compiles the paper's models for GPUs that are not there, and prints what the compiler made of them.

Run it from a checkout, after `make test` has installed the CUDA plugin and Triton. It fails if a kernel spills or uses
no tensor core, if one request leaves a multiprocessor idle, or if a program copies a weight or a pool.

    PYTHONPATH=. JAX_PLATFORMS=cpu python scripts/compile_report.py grid kernels programs
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from offload import store
from specstream_jax.engine.memory import GPU_ROWS
from specstream_jax.executor.programs import pass_programs
from specstream_jax.executor.shapes import buckets
from tests.gpu.absent import A100, H100, RTX_4090
from tests.gpu.coverage import busy_blocks
from tests.gpu.machine_code import FORMS, fold_program, usage
from tests.gpu.models import PAPER, shape_on, weights_and_pool

CARDS = {"A100": A100, "H100": H100, "RTX4090": RTX_4090}
PROGRAMS = ("embed", "resident", "logits", "commit", "begin", "step", "turn", "finish", "coarse")
PROGRAMS += ("offload", "restore", "read", "coarsen")

Rows = Iterator[tuple[dict[str, Any], bool]]  # each with whether it is as it should be


def grid(args: argparse.Namespace) -> Rows:
    """The fewest busy thread blocks, over every number of rows that one request can have."""
    for card, name in itertools.product(args.cards, args.models):
        config, backend = PAPER[name], CARDS[card].backend()
        group, heads = config.query_heads // config.kv_heads, config.kv_heads // args.tensor_parallel
        fewest = min(busy_blocks(backend, rows, group, heads) for rows in range(1, GPU_ROWS + 1))
        row = {"card": card, "model": name, "multiprocessors": CARDS[card].multiprocessors, "fewest blocks": fewest}
        yield row, fewest >= CARDS[card].multiprocessors


def kernels(args: argparse.Namespace) -> Rows:
    """Buckets of rows that share a tile differ only in strides, so the largest stands for them all."""
    for backend_name, card in itertools.product(args.backends, args.cards):
        backend, distinct = CARDS[card].backend(backend_name), {}
        for config, rows in itertools.product(map(PAPER.get, args.models), sorted(args.rows or buckets(GPU_ROWS))):
            group, heads = config.query_heads // config.kv_heads, config.kv_heads // args.tensor_parallel
            distinct[config.dtype, config.head_dim, heads, group, backend.tile(rows, group)] = rows
        for ((dtype, head_dim, heads, group, tile), rows), form in itertools.product(distinct.items(), FORMS):
            found = usage(
                CARDS[card], fold_program(CARDS[card], backend, form, rows, group, dtype, head_dim, heads=heads)
            )
            row = {"backend": backend_name, "card": card, "dtype": dtype, "group": group, "tile": tile, "form": form}
            yield row | found._asdict(), found.spilled_bytes == 0 and found.tensor_instructions > 0


def programs(args: argparse.Namespace) -> Rows:
    """With two layers, which is as many as differ, and which lets every model fit every card."""
    for backend, card, name in itertools.product(args.backends, args.cards, args.models):
        config = dataclasses.replace(PAPER[name], layers=2)
        shape = shape_on(CARDS[card], args.tensor_parallel, config, attention_backend=backend)
        seen = set()
        for rows, kind in itertools.product(args.rows or [8, GPU_ROWS], args.programs):
            if (program := _program(shape, rows, kind)) in seen:
                continue
            seen.add(program)
            schedule, launches = CARDS[card].compile_with_launches(program)
            copies, on_host = schedule.copies_of(weights_and_pool(shape)), schedule.kernels_on_host_memory()
            graphs = launches.count("CommandBuffer")
            row = {"backend": backend, "card": card, "model": name, "program": program.name, "copies": len(copies)}
            row |= {"on host": len(on_host), "graphs": graphs, "other launches": len(launches) - graphs}
            yield row, not copies + on_host


def _program(shape: Any, rows: int, kind: str) -> Any:
    layout, pages, slots = shape.layout, shape.pool_pages, shape.staging_slots
    if kind == "commit":
        return store.commit_program(layout, pages, shape.frontier_pages, rows)
    if make := getattr(store, f"{kind}_program", None):
        return make(layout, pages, False) if kind in ("offload", "restore") else make(layout, pages)
    arguments = {
        "resident": [layout.layers],
        "logits": [shape.model.config.vocab_size],
        "step": [slots],
        "turn": [slots],
    }
    return getattr(pass_programs(shape, rows), kind)(*arguments.get(kind, []))


def main() -> None:
    tables = {table.__name__: table for table in (grid, kernels, programs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    for flag, choices in {
        "cards": CARDS,
        "models": PAPER,
        "backends": ("pallas", "triton"),
        "programs": PROGRAMS,
    }.items():
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--rows", nargs="+", type=int, choices=buckets(GPU_ROWS), help="buckets of rows")
    parser.add_argument("--tensor_parallel", type=int, choices=(1, 2), default=2)
    args, faults = parser.parse_args(), 0
    for table in args.tables:
        for index, (row, good) in enumerate(tables[table](args)):
            if not index:
                print(f"\n| {' | '.join(row).replace('_', ' ')} |\n{'| --- ' * len(row)}|")
            print(f"| {' | '.join(map(str, row.values()))} |{'' if good else ' FAULT'}", flush=True)
            faults += not good
    sys.exit(f"{faults} rows have a fault." if faults else 0)


if __name__ == "__main__":
    main()
