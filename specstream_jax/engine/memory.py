"""Divides memory among weights, working space, KV and state. It allocates nothing, so it can also predict."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from offload import PACKABLE, CopyShape, KVLayout, Offloading, Tiering, staging_bytes
from pallas_kernels import choose_backend
from pallas_kernels.blocks import BlockedBackend
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.drafting.width import Widths, width_choices
from specstream_jax.engine import state_budget
from specstream_jax.engine.admission import Limits, longest_request
from specstream_jax.engine.device_budget import GPU_RESERVE, device_budget, place_embeddings, working_bytes
from specstream_jax.engine.kernels.tuned import DEFAULTS, Tuned
from specstream_jax.engine.pools import pool_pages
from specstream_jax.executor import ExecutorShape, ProgramSet
from specstream_jax.executor.program_set import default_program_set
from specstream_jax.models import ShardedConfig, host_weight_bytes, weight_bytes

_FEWEST_TOKENS = 32  # that a round has room for, however small the budget
_SPEED_SHARE = 1 / 16  # of the KV budget, that each buffer may take which only makes transfers faster
_MOST_SLOTS = 16  # a fold's kernel has a loop for each
_OFFLOAD_PROGRAMS = 4  # calls for one chunk. Fewer would take longer to compile


class Room(NamedTuple):
    """In bytes."""

    device: int = 0  # on each
    host: int = 0


NO_ROOM = Room()


@dataclass(frozen=True)
class MemoryPlan:
    target: ExecutorShape
    draft: ExecutorShape | None
    tiering: Tiering
    limits: Limits
    widths: Widths

    @property
    def shapes(self) -> list[ExecutorShape]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def draft_tiering(self) -> Tiering:
        """A draft offloads nothing."""
        snapshots = self.tiering.snapshots if self.draft and self.draft.state else 0
        return dataclasses.replace(self.tiering, tail_tokens=0, host_chunks=0, eager=False, snapshots=snapshots)

    @property
    def device_kv_bytes(self) -> int:
        """Allocated on each device, with any recurrent state."""
        return sum(shape.kv_bytes for shape in self.shapes)

    @property
    def device_state_bytes(self) -> int:
        """Of `device_kv_bytes`: all slots, and the recurrence's frontier."""
        return sum(shape.state.bytes for shape in self.shapes if shape.state)

    @property
    def device_tokens(self) -> int:
        return self.target.pool_pages * self.target.layout.page_tokens

    @property
    def host_tokens(self) -> int:
        return self.tiering.host_chunks * self.target.layout.chunk_tokens

    @property
    def host_kv_bytes(self) -> int:
        return self.host_tokens * self.target.layout.token_bytes * self.target.model.devices.count

    @property
    def host_snapshot_bytes(self) -> int:
        """With `host_kv_bytes`, this makes up the host's budget."""
        return self.tiering.snapshots * state_budget.snapshot_bytes([shape.model for shape in self.shapes])

    @property
    def host_weight_bytes(self) -> int:
        """Of embedding tables. They are pinned beside the host's KV budget."""
        return sum(host_weight_bytes(shape.model) for shape in self.shapes)

    @property
    def longest_request(self) -> int:
        return longest_request(self.target.layout, self.target.pool_pages, self.tiering, self.limits)

    @property
    def longest_context(self) -> int:
        """Within both the budgets and the model's context."""
        return min(self.longest_request, self.target.model.max_context)

    def describe(self) -> str:
        model = self.target.model
        return (
            f"KV capacity: {self.device_tokens:,} tokens on the device ({format_bytes(self.device_kv_bytes)} on each "
            f"of {model.devices.count} {model.devices.platform}) and {self.host_tokens:,} in host memory "
            f"({format_bytes(self.host_kv_bytes)}). Longest request: {self.longest_context:,} "
            f"tokens. Attention: {self.target.backend.name}.{self._describe_state()}"
        )

    def _describe_state(self) -> str:
        if not self.device_state_bytes:
            return ""
        return (
            f" Recurrent state: {self.limits.max_requests} requests at once ({format_bytes(self.device_state_bytes)} "
            f"of each device's KV budget), and {self.tiering.snapshots:,} snapshots for the prefix cache "
            f"({format_bytes(self.host_snapshot_bytes)} of host memory)."
        )


def device_bytes(shape: ExecutorShape) -> int:
    """All that a model takes on each GPU, in a process of its own."""
    return weight_bytes(shape.model) + working_bytes(shape.model, shape.program_set) + GPU_RESERVE + shape.kv_bytes


def held_bytes(plan: MemoryPlan) -> int:
    """What a loaded engine holds on each device between rounds."""
    return plan.device_kv_bytes + sum(weight_bytes(shape.model) for shape in plan.shapes)


def packs_over_a_link(dtype: str) -> bool:
    """By default. The other types have too many bits of mantissa to gain much."""
    return dtype == "bfloat16"


def plan_memory(
    options: Options,
    target: ShardedConfig,
    draft: ShardedConfig | None,
    free_device: int,
    host_budget: int,
    program_set: ProgramSet | None = None,
    tuned: Mapping[ShardedConfig, Tuned] | None = None,
) -> MemoryPlan:
    """`free_device` is each device's memory before the weights are loaded. By default the programs are the device's."""
    target, draft = place_embeddings(options, target, draft, free_device, program_set)
    models = [target, draft] if draft else [target]
    program_set = program_set or default_program_set(target)
    tuned = dict.fromkeys(models, DEFAULTS) | dict(tuned or {})
    transfer_bytes = tuned[target].transfer_bytes
    if transfer_bytes and program_set.transfer_bytes:  # a set with no large batches keeps none
        program_set = dataclasses.replace(program_set, transfer_bytes=transfer_bytes)
    plan = functools.partial(_plan, options, models, free_device, host_budget, program_set, tuned)
    widths = width_choices(options)
    if options.widths or widths.resident == widths.streamed:
        return plan(widths)
    # Wide rounds that nobody asked for by number must not make any request too long.
    narrow = plan(widths._replace(streamed=widths.resident))
    fitting = [width for width in widths.streamed if width <= narrow.limits.max_tokens]
    if narrow.tiering.host_chunks and fitting:
        with contextlib.suppress(ValueError):
            wide = plan(widths._replace(streamed=fitting))
            # The pages that the draft copy's tables take are a small price for it.
            layout = wide.target.layout
            table_pages = -(-wide.target.copy.table_bytes // layout.page_bytes) if wide.target.copy else 0
            longest = wide.longest_request + table_pages * layout.page_tokens
            if longest >= narrow.longest_context:
                return wide
    return narrow


def _plan(
    options: Options,
    models: list[ShardedConfig],
    free_device: int,
    host_budget: int,
    program_set: ProgramSet,
    tuned: Mapping[ShardedConfig, Tuned],
    widths: Widths,
) -> MemoryPlan:
    target = models[0]
    width = widths.all[-1]
    fewest_tokens = max(_FEWEST_TOKENS, 1 << (width * target.rows_per_node - 1).bit_length())
    max_tokens = max(program_set.max_tokens, fewest_tokens)
    budget = device_budget(options, models, free_device, program_set.ending_at(max_tokens))
    prefill_chunk_tokens = max_tokens
    if not program_set.fused:
        # No transfer hides behind a long prefill chunk here, so a small budget is better spent on pages.
        token_bytes = sum(model.kv_layout(options.chunk_tokens).token_bytes for model in models)
        while max_tokens > fewest_tokens and 8 * max_tokens * token_bytes > budget:
            max_tokens //= 2
        prefill_chunk_tokens = min(max_tokens, max(options.chunk_tokens, _FEWEST_TOKENS))
    program_set = program_set.ending_at(max_tokens)
    requests = state_budget.most_requests(options, models, budget)
    rows = state_budget.frontier_rows(models, budget, requests, widths, max_tokens)
    limits = Limits(requests, max_tokens, prefill_chunk_tokens, width, target.rows_per_node, max_decoding_rows=rows)
    tiering = _tiering(options, models, host_budget)

    shapes = [_with_state(without_pool(options, model, program_set, tuned[model]), limits) for model in models]
    if tiering.host_chunks:
        shapes[0] = _with_streaming(options, shapes[0], int(budget * _SPEED_SHARE))
        if widths.self_drafts:
            shapes[0] = _with_draft_copy(options, shapes[0], budget, tiering)
    pages = pool_pages(options, shapes, budget, limits, tiering)
    shapes = [dataclasses.replace(shape, pool_pages=count) for shape, count in zip(shapes, pages, strict=True)]
    return MemoryPlan(shapes[0], shapes[1] if len(shapes) > 1 else None, tiering, limits, widths)


def _tiering(options: Options, models: list[ShardedConfig], host_budget: int) -> Tiering:
    target = models[0]
    snapshots = state_budget.snapshot_count(options, models, host_budget)
    for_chunks = host_budget - snapshots * state_budget.snapshot_bytes(models)
    may_offload = target.max_context >= options.tail_tokens + options.chunk_tokens
    chunk_bytes = target.kv_layout(options.chunk_tokens).chunk_bytes * target.devices.count
    host_chunks = for_chunks // chunk_bytes if may_offload else 0
    eager = options.residency == "offload"
    return Tiering(options.tail_tokens, host_chunks, eager, options.prefix_cache, snapshots=snapshots)


def without_pool(
    options: Options, model: ShardedConfig, program_set: ProgramSet, tuned: Tuned = DEFAULTS
) -> ExecutorShape:
    backend = choose_backend(options.attention_backend, model.devices.platform, model.devices.capability)
    if isinstance(backend, BlockedBackend):
        backend = dataclasses.replace(backend, tuned=tuned.launches)
    return ExecutorShape(
        model=model,
        backend=backend,
        layout=model.kv_layout(options.chunk_tokens),
        program_set=program_set,
        pool_pages=0,
        staging_slots=0,
        max_requests=options.most_requests,
    )


def _with_state(shape: ExecutorShape, limits: Limits) -> ExecutorShape:
    state = state_budget.state_shape(shape.model, limits.max_requests, limits.max_decoding_rows)
    return dataclasses.replace(shape, max_requests=limits.max_requests, state=state)


def _with_streaming(options: Options, shape: ExecutorShape, spare_bytes: int) -> ExecutorShape:
    program_set = shape.program_set
    layout = dataclasses.replace(shape.layout, packs=_packs(options, shape.model))
    offloading = Offloading()
    if program_set.fused:
        offloading = Offloading(-(-layout.layers // _OFFLOAD_PROGRAMS), behind=layout.offloaded_bytes <= spare_bytes)
    slots = staging_slots(layout, program_set, spare_bytes)
    return dataclasses.replace(shape, layout=layout, staging_slots=slots, offloading=offloading)


def _with_draft_copy(options: Options, shape: ExecutorShape, budget: int, tiering: Tiering) -> ExecutorShape:
    """It borrows the pool's pages, so this sets aside only its tables."""
    layout = shape.layout
    chunks = min(
        tiering.packed_host_chunks(layout), shape.max_requests * shape.model.max_context // layout.chunk_tokens
    )
    copy = CopyShape(layout, 0, chunks, options.draft_copy_bits, options.draft_copy_share or 1.0)
    pages = max(1, min(copy.pages_for(chunks), budget // layout.page_bytes))
    return dataclasses.replace(shape, copy=dataclasses.replace(copy, most_pages=pages))


def staging_slots(layout: KVLayout, program_set: ProgramSet, spare_bytes: int) -> int:
    """The chunks of a large transfer batch. One that is barely larger than a small one is not worth its program."""
    wanted = round(program_set.transfer_bytes * layout.layers / layout.offloaded_bytes)
    slots = min(wanted, spare_bytes // staging_bytes(layout, 1), _MOST_SLOTS)
    return slots if slots >= 2 * program_set.transfer_chunks else program_set.transfer_chunks


def _packs(options: Options, model: ShardedConfig) -> bool:
    """A GPU unpacks many times faster than its link delivers. A CPU has no link, and would only spend the time."""
    if options.pack_history and model.dtype not in PACKABLE:
        raise ValueError(f"pack_history cannot make {model.dtype} smaller. Use dtype=bfloat16, or leave it out.")
    default = model.devices.platform == "gpu" and packs_over_a_link(model.dtype)
    return default if options.pack_history is None else options.pack_history
