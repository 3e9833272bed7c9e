"""Cuts the time spent compiling. An engine has programs for eleven buckets of rows, and compiles them in turn."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from offload import Program
from specstream_jax.engine import engine, memory
from specstream_jax.engine.runner import Runner


def compile_together(programs: Iterable[Program]) -> None:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(Program.compile, dict.fromkeys(programs)))


@contextlib.contextmanager
def only_buckets(*sizes: int) -> Iterator[None]:
    """Engines pad every pass to one of these numbers of rows, and warm up on threads."""

    def buckets(most_rows: int) -> list[int]:
        return sorted({min(size, most_rows) for size in sizes})

    def rows_for(runner: Runner, rows: int, prefill: bool = False) -> int:
        return next((size for size in buckets(runner.shape.max_rows) if size >= rows), runner.shape.max_rows)

    def warm_up(self: engine.Engine, concurrency: int | None = None) -> None:
        compile_together(self.programs(concurrency))

    with (
        mock.patch.object(memory, "GPU_ROWS", max(sizes)),
        mock.patch.object(engine, "buckets", buckets),
        mock.patch.object(Runner, "rows_for", rows_for),
        mock.patch.object(engine.Engine, "warm_up", warm_up),
    ):
        yield
