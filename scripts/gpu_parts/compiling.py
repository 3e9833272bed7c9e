"""Cuts the time spent compiling. An engine has programs for eleven buckets of rows."""

import contextlib
import math
from collections.abc import Iterator
from unittest import mock

from specstream_jax.drafting import self_drafting
from specstream_jax.engine import engine, memory
from specstream_jax.executor.runner import Runner


@contextlib.contextmanager
def only_buckets(*sizes: int) -> Iterator[None]:
    """Engines pad every pass to one of these numbers of rows."""

    def buckets(most_rows: int) -> list[int]:
        return sorted({min(size, most_rows) for size in sizes})

    def rows_for(runner: Runner, rows: int, prefill: bool = False) -> int:
        return next((size for size in buckets(runner.shape.max_rows) if size >= rows), runner.shape.max_rows)

    with (
        mock.patch.object(memory, "GPU_ROWS", max(sizes)),
        mock.patch.object(engine, "buckets", buckets),
        mock.patch.object(
            self_drafting, "bucket", lambda rows: min(size for size in (*sizes, math.inf) if size >= rows)
        ),
        mock.patch.object(Runner, "rows_for", rows_for),
    ):
        yield
