"""The fold as a Triton kernel, launched through jax-triton on a GPU and through Triton's interpreter on a CPU."""

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.blocks import BlockedBackend
from pallas_kernels.contract import Source, check_fold_shapes
from pallas_kernels.state import SoftmaxState, score_scale, state_shapes

Queries = Float[Array, "kv_heads rows group head_dim"]
Work = Int[Array, "lines fields"]


@dataclass(frozen=True)
class TritonBackend(BlockedBackend):
    name: str = "triton"

    def __post_init__(self) -> None:
        needed, remedy = ("triton", "triton") if self.interpret else ("jax_triton", "jax-triton")
        try:
            importlib.import_module(needed)
        except ImportError as error:
            plugin = "" if self.interpret else " beside JAX's CUDA plugin"
            raise ValueError(
                f"attention_backend=triton cannot import {needed} ({error}). Run `pip install {remedy}`{plugin}, "
                "on Linux, or use attention_backend=auto."
            ) from error

    def first_fold(self, state_rows: int, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        return self.fold(state_shapes(state_rows, queries.shape), queries, sources, work)

    def fold(self, state: SoftmaxState, queries: Queries, sources: Sequence[Source], work: Work) -> SoftmaxState:
        """A `state` of shapes alone is a new one."""
        from pallas_kernels.triton_kernel import SOURCES

        heads, rows, group, head_dim = queries.shape
        tile, warps, stages = self._launch_for(self.name, queries, sources)
        check_fold_shapes(state, queries, sources, work)
        for first in range(0, len(sources), SOURCES):
            batch = sources[first : first + SOURCES]
            tables, forms = _join_tables(batch)
            pages = [source.pages for source in batch]
            # The kernel never reads the places that `work` stands in for.
            arrays = [queries, work, work if tables is None else tables, *pages, *[work] * (SOURCES - len(batch))]
            constants = {
                "FORMS": forms,
                "PAGE_TOKENS": tuple(each.shape[-2] for each in pages),
                "WHOLE_PAGES": tuple(source.whole_pages for source in batch),
                "NEW_STATE": isinstance(state.total, jax.ShapeDtypeStruct),
                "FIRST_SOURCE": first,
                "FIELDS": work.shape[1],
                "HEADS": heads,
                "ROWS": rows,
                "STATE_ROWS": state.total.shape[1],
                "GROUP": group,
                "HEAD_DIM": head_dim,
                "TILE": tile,
                "SCORE_SCALE": score_scale(head_dim),
            }
            grid = (len(work), heads)
            if self.interpret:
                parts = _interpret(state, arrays, grid, constants)
            else:
                parts = self._launch(state, arrays, grid, constants | {"num_warps": warps, "num_stages": stages})
            state = SoftmaxState(*parts)
        return state

    def _launch(self, state: SoftmaxState, arrays: list[Array], grid: tuple[int, int], constants: dict) -> Any:
        import jax_triton
        import triton

        from pallas_kernels.triton_kernel import fold_attention

        if self.architecture < 100:
            # For Hopper, Triton 3.9 writes PTX for its newer assembler, which JAX's own cannot read under CUDA 12.
            os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
        _, work, *_ = arrays
        new = constants["NEW_STATE"]
        stand_ins = [work] * len(state)
        again: list[Array] = []
        options: dict[str, Any] = {}
        if jax_triton.__version_info__ >= (0, 4):
            # Results that are also arguments are not passed again, so something must fill their places.
            again = [] if new else stand_ins
            # 0.3 asks for fused multiply-adds itself. Unasked, Triton 3.9 warns that 3.10 stops making them.
            options = {"backend_options": {"enable_fp_fusion": True}}
        with warnings.catch_warnings(), jax.named_scope("fold_attention"):
            # 0.3 has no other spelling for these two.
            warnings.filterwarnings("ignore", "(out_shape=|input_output_aliases) is deprecated", DeprecationWarning)
            return jax_triton.triton_call(
                *(stand_ins if new else state),
                *arrays,
                *again,
                kernel=fold_attention,
                out_shape=list(state),
                input_output_aliases={} if new else {0: 0, 1: 1, 2: 2},
                grid=grid,
                name="fold_attention",
                compute_capability=self.capability,
                **options,
                **constants,
            )


def _interpret(state: SoftmaxState, arrays: list[Array], grid: tuple[int, int], constants: dict) -> Any:
    from pallas_kernels.triton_interpreter import interpret
    from pallas_kernels.triton_kernel import fold_attention

    if constants["NEW_STATE"]:
        state = SoftmaxState(*(jnp.full(part.shape, jnp.nan) for part in state))
    run = functools.partial(interpret, fold_attention, grid, constants)
    return jax.pure_callback(run, [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in state], state, arrays)


def _join_tables(sources: Sequence[Source]) -> tuple[Int[Array, "size"] | None, tuple[int, ...]]:
    """The sources' integer arrays as one argument, and where each starts in it: -1 for one that is missing."""
    tables, starts = list[Array](), list[int]()
    for source in sources:
        for table in (source.page_table, source.scales, *(source.mask or [None] * 3)):
            starts.append(-1 if table is None else sum(map(len, tables)))
            tables += [] if table is None else [table]
    return jnp.concatenate(tables, dtype=jnp.int32) if tables else None, tuple(starts)
