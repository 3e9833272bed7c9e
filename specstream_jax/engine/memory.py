"""Divides memory among weights, working space and KV. It allocates nothing, so it can also predict."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

from offload import PACKABLE, Tiering
from pallas_kernels import choose_backend
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.engine.scheduler import Limits, longest_request
from specstream_jax.engine.width import Widths, width_choices
from specstream_jax.executor.runner import fixed_kv_bytes
from specstream_jax.executor.shapes import FEWEST_PREFILL_ROWS, LOGIT_TILE, RunnerShape, bucket
from specstream_jax.models import ShardedConfig, weight_bytes

# Every prefill slice streams the offloaded history again, so on a GPU it must be long enough to hide that.
GPU_ROWS, CPU_ROWS = 2048, 256
GPU_SLOTS, CPU_SLOTS = 4, 1  # chunks in a transfer batch; a CPU gains nothing from more, and compiles each size
_GPU_RESERVE = 512 << 20  # for the autotuner, library workspaces and fragmentation
_CPU_POOL = 1 << 30


class Room(NamedTuple):
    """In bytes."""

    device: int = 0  # on each
    host: int = 0


NO_ROOM = Room()


@dataclass(frozen=True)
class MemoryPlan:
    target: RunnerShape
    draft: RunnerShape | None
    tiering: Tiering
    limits: Limits
    widths: Widths

    @property
    def device_kv_bytes(self) -> int:
        """Allocated on each device."""
        return sum(kv_bytes(shape) for shape in (self.target, self.draft) if shape)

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
    def longest_request(self) -> int:
        return longest_request(self.target.layout, self.target.pool_pages, self.tiering, self.limits)

    def describe(self) -> str:
        model = self.target.model
        return (
            f"KV capacity: {self.device_tokens:,} tokens on the device ({format_bytes(self.device_kv_bytes)} on each "
            f"of {model.devices.count} {model.devices.platform}) and {self.host_tokens:,} in host memory "
            f"({format_bytes(self.host_kv_bytes)}). Longest request: {min(self.longest_request, model.max_context):,} "
            f"tokens. Attention: {self.target.backend.name}."
        )


def working_bytes(model: ShardedConfig, rows: int) -> int:
    """An upper estimate of what a pass needs on each device besides weights and KV."""
    config = model.config
    mlp = 3 * model.intermediate_size + (2 * config.hidden_size if config.experts else 0)
    row = mlp * (config.experts.per_token + 2 if config.experts else 1) + 8 * config.hidden_size
    row += 6 * model.kv_heads * (model.group + 2) * config.head_dim
    return 4 * (rows * row + 12 * LOGIT_TILE * config.vocab_size)


def plan_memory(
    options: Options,
    target: ShardedConfig,
    draft: ShardedConfig | None,
    free_device: int,
    host_budget: int,
    batch_chunks: int | None = None,
) -> MemoryPlan:
    """`free_device` is each device's memory before the weights are loaded. `batch_chunks` sizes a transfer batch."""
    plan = functools.partial(_plan, options, target, draft, free_device, host_budget, batch_chunks)
    widths = width_choices(options)
    if options.widths or widths.resident == widths.streamed:
        return plan(widths)
    # Wide rounds that nobody asked for by number must not make any request too long.
    narrow = plan(Widths(widths.resident, widths.resident, widths.self_drafted_from))
    if narrow.tiering.host_chunks and (fitting := [w for w in widths.streamed if w <= narrow.limits.max_rows]):
        with contextlib.suppress(ValueError):
            wide = plan(widths._replace(streamed=fitting))
            if wide.longest_request >= min(narrow.longest_request, target.max_context):
                return wide
    return narrow


def _plan(
    options: Options,
    target: ShardedConfig,
    draft: ShardedConfig | None,
    free_device: int,
    host_budget: int,
    batch_chunks: int | None,
    widths: Widths,
) -> MemoryPlan:
    on_gpu, width = target.devices.platform == "gpu", widths.all[-1]
    fewest_rows = bucket(width * target.rows_per_node, FEWEST_PREFILL_ROWS)
    rows = max(GPU_ROWS if on_gpu else CPU_ROWS, fewest_rows)
    budget = _device_budget(options, target, draft, free_device, rows)
    token_bytes = sum(model.kv_layout(options.chunk_tokens).token_bytes for model in (target, draft) if model)
    # A small budget is better spent on pages than on a frontier for long slices.
    while not on_gpu and rows > fewest_rows and 8 * rows * token_bytes > budget:
        rows //= 2
    prefill_chunk_tokens = rows if on_gpu else min(rows, max(options.chunk_tokens, FEWEST_PREFILL_ROWS))
    limits = Limits(options.max_num_seqs, rows, prefill_chunk_tokens, width, target.rows_per_node)

    layout = target.kv_layout(options.chunk_tokens)
    may_offload = target.max_context >= options.tail_tokens + options.chunk_tokens
    host_chunks = may_offload * host_budget // (layout.chunk_bytes * target.devices.count)
    tiering = Tiering(options.tail_tokens, host_chunks, options.residency == "offload", options.prefix_cache)

    def shape(model: ShardedConfig, slots: int) -> RunnerShape:
        backend = choose_backend(options.attention_backend, model.devices.platform)
        own = dataclasses.replace(model.kv_layout(options.chunk_tokens), packs=bool(slots) and _packs(options, model))
        return RunnerShape(model, backend, own, 0, slots, rows, options.max_num_seqs)

    shapes = [shape(target, (batch_chunks or (GPU_SLOTS if on_gpu else CPU_SLOTS)) * bool(host_chunks))]
    shapes += [shape(draft, 0)] if draft else []
    target_shape, *draft_shape = _fill_pools(options, shapes, budget, limits, tiering, widths.self_drafts)
    return MemoryPlan(target_shape, draft_shape[0] if draft else None, tiering, limits, widths)


def packs_over_a_link(dtype: str) -> bool:
    """By default. The other types have too many bits of mantissa to gain much."""
    return dtype == "bfloat16"


def _packs(options: Options, model: ShardedConfig) -> bool:
    """A GPU unpacks many times faster than its link delivers. A CPU has no link, and would only spend the time."""
    if options.pack_history and model.dtype not in PACKABLE:
        raise ValueError(f"pack_history cannot make {model.dtype} smaller. Use dtype=bfloat16, or leave it out.")
    default = model.devices.platform == "gpu" and packs_over_a_link(model.dtype)
    return default if options.pack_history is None else options.pack_history


def kv_bytes(shape: RunnerShape) -> int:
    return fixed_kv_bytes(shape) + shape.pool_pages * shape.layout.page_bytes


def device_bytes(shape: RunnerShape) -> int:
    """All that a model takes on each GPU, in a process of its own."""
    return weight_bytes(shape.model) + working_bytes(shape.model, shape.max_rows) + _GPU_RESERVE + kv_bytes(shape)


def held_bytes(plan: MemoryPlan) -> int:
    """What a loaded engine holds on each device between rounds."""
    return plan.device_kv_bytes + sum(weight_bytes(shape.model) for shape in (plan.target, plan.draft) if shape)


def _device_budget(options: Options, target: ShardedConfig, draft: ShardedConfig | None, free: int, rows: int) -> int:
    on_gpu = target.devices.platform == "gpu"
    weights = sum(weight_bytes(model) for model in (target, draft) if model)
    available = free - weights - working_bytes(target, rows) - on_gpu * _GPU_RESERVE
    if available <= 0:
        more = "Raise tensor_parallel or gpu_memory_utilization" if on_gpu else "Free some memory"
        raise ValueError(
            f"The weights ({format_bytes(weights)} on each device) and working space leave no room for KV in the "
            f"{format_bytes(free)} that is free. {more}, or choose a smaller model or dtype."
        )
    if options.device_kv_bytes is None:
        if on_gpu:
            return available
        # A CPU's "device" is the same memory as its host, and the pool is taken up front, so it is kept modest.
        # Rounding keeps its shape, and so the compiled programs, the same from run to run.
        context = sum(m.max_context * m.kv_layout(options.chunk_tokens).token_bytes for m in (target, draft) if m)
        least = 0 if options.attention_backend == "pallas" else _CPU_POOL  # the interpreter copies the pool often
        return min(max(least, 2 * context, _CPU_POOL >> 8), 1 << (max(available // 2, 1).bit_length() - 1))
    if options.device_kv_bytes > available:
        raise ValueError(
            f"device_kv_bytes is {format_bytes(options.device_kv_bytes)}, but only {format_bytes(available)} is left "
            "on each device beside the weights and working space. Lower it, or leave it out."
        )
    return options.device_kv_bytes


def _fill_pools(
    options: Options, shapes: list[RunnerShape], budget: int, limits: Limits, tiering: Tiering, self_drafts: bool
) -> list[RunnerShape]:
    """Gives the draft its share of the budget, and the target the rest. Neither gets more than it could use."""
    target, layout = shapes[0], shapes[0].layout
    fixed, page_bytes = sum(map(fixed_kv_bytes, shapes)), [shape.layout.page_bytes for shape in shapes]
    usable = [options.max_num_seqs * layout.pages_for(shape.model.max_context) for shape in shapes]
    if tiering.eager:
        tail = layout.pages_for(tiering.tail_tokens + layout.chunk_tokens + limits.max_width + layout.page_tokens)
        tails = options.max_num_seqs * tail + layout.pages_for(limits.prefill_chunk_tokens)
        offloaded = min(usable[0], tiering.host_chunks * layout.chunk_pages)
        copies = self_drafts * (int(offloaded * layout.quantised_share) + options.max_num_seqs + 2)
        usable[0] = min(usable[0], max(tails, usable[0] - offloaded) + copies)
    room, least = budget - fixed, layout.pages_for(limits.max_width) + 1
    if room < least * sum(page_bytes):
        remedy = "Raise device_kv_bytes" if options.device_kv_bytes is not None else "Free some device memory"
        raise ValueError(
            f"A device KV budget of {format_bytes(budget)} is too small: staging, the frontier and the first pages "
            f"take {fixed + least * sum(page_bytes):,} bytes. {remedy}, or lower chunk_tokens."
        )
    if len(shapes) == 1:
        return [dataclasses.replace(target, pool_pages=min(usable[0], room // page_bytes[0]))]

    # The draft cannot offload, so it gets room for more tokens than the target, but never what the target needs
    # to hold one request of any length.
    essential = layout.pages_for(
        tiering.tail_tokens + layout.chunk_tokens + limits.max_width + limits.prefill_chunk_tokens
    )
    essential = min(essential, layout.pages_for(target.model.max_context))
    share = max(int(room * min(0.5, 2 * page_bytes[1] / sum(page_bytes))), room - usable[0] * page_bytes[0])
    draft_pages = min(usable[1], max(least, min(share, room - essential * page_bytes[0]) // page_bytes[1]))
    target_pages = min(usable[0], (room - draft_pages * page_bytes[1]) // page_bytes[0])
    return [dataclasses.replace(s, pool_pages=n) for s, n in zip(shapes, (target_pages, draft_pages), strict=True)]
