"""What the weights and the working space leave of each device, and so the budget for KV and state."""

import dataclasses

from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.engine.state_budget import slot_bytes
from specstream_jax.executor import ProgramSet
from specstream_jax.executor.program_set import default_program_set
from specstream_jax.models import ShardedConfig, weight_bytes

GPU_RESERVE = 512 << 20  # for the autotuner, library workspaces and fragmentation
_CPU_POOL = 1 << 30
_TABLE_SHARE = 1 / 8  # of the KV budget. Embedding tables that take more of a GPU go to host memory
_REFRESH_BATCHES = 4  # a step's scores for the draft copy and its packed words, in large transfer batches
_RECURRENCE_ARRAYS = 12  # that a recurrent layer holds at once, in units of its values


def working_bytes(model: ShardedConfig, program_set: ProgramSet) -> int:
    """An upper estimate of what a pass needs on each device besides weights and KV. One program runs at a time."""
    config = model.config
    mlp = 3 * model.intermediate_size
    if config.experts:
        mlp = (mlp + 2 * config.hidden_size) * (config.experts.per_token + 2) + 3 * model.shared_expert_size
    projections = model.kv_heads * (model.group + 2) * config.head_dim
    recurrence = _RECURRENCE_ARRAYS * model.delta_net.value_heads * model.delta_net.value_dim if model.delta_net else 0
    # The softmax state with its queries, and the hidden states of this round and the last.
    between_programs = program_set.max_tokens * (3 * projections + 2 * config.hidden_size)
    layer = program_set.max_tokens * (max(mlp, 6 * projections, recurrence) + 3 * config.hidden_size)
    # The head's logits, whole and in tiles, and what the sampler makes of one tile.
    logits = (2 * program_set.head_buckets[-1] + 10 * program_set.sampler_rows) * config.vocab_size
    refresh = _REFRESH_BATCHES * program_set.transfer_bytes
    return 4 * between_programs + max(4 * layer, 4 * logits, refresh)


def place_embeddings(
    options: Options,
    target: ShardedConfig,
    draft: ShardedConfig | None,
    free_device: int,
    program_set: ProgramSet | None = None,
) -> tuple[ShardedConfig, ShardedConfig | None]:
    """The models, each with its embedding table where it is to lie. A table that is also the head cannot move."""

    def placed(on_host: bool) -> tuple[ShardedConfig, ShardedConfig | None]:
        def place(model: ShardedConfig) -> ShardedConfig:
            return dataclasses.replace(model, host_embedding=on_host and not model.config.tied_embeddings)

        return place(target), draft and place(draft)

    def room(on_host: bool) -> int:
        models = [model for model in placed(on_host) if model]
        return _room_for_kv(models, free_device, program_set or default_program_set(target))

    if options.host_embedding is not None:
        return placed(options.host_embedding)
    # A CPU has one memory. A Pallas kernel reads the rows, and the XLA backend is for where those fail.
    if target.devices.platform != "gpu" or options.attention_backend == "xla":
        return placed(False)
    if options.device_kv_bytes is not None:
        return placed(options.device_kv_bytes > room(False))
    return placed(room(True) - room(False) > _TABLE_SHARE * room(False))


def device_budget(options: Options, models: list[ShardedConfig], free: int, program_set: ProgramSet) -> int:
    on_gpu = models[0].devices.platform == "gpu"
    weights = sum(map(weight_bytes, models))
    available = _room_for_kv(models, free, program_set)
    if available <= 0:
        more = "Raise tensor_parallel or gpu_memory_utilization" if on_gpu else "Free some memory"
        if models[-1].is_mtp_head:
            more += f", do without the MTP head's {format_bytes(weight_bytes(models[-1]))} by drafter=suffix"
        raise ValueError(
            f"The weights ({format_bytes(weights)} on each device) and working space leave no room for KV in the "
            f"{format_bytes(free)} that is free. {more}, or choose a smaller or quantised model."
        )
    if options.device_kv_bytes is None:
        return available if on_gpu else _cpu_budget(options, models, available)
    if options.device_kv_bytes > available:
        raise ValueError(
            f"device_kv_bytes is {format_bytes(options.device_kv_bytes)}, but only {format_bytes(available)} is left "
            "on each device beside the weights and working space. Lower it, or leave it out."
        )
    return options.device_kv_bytes


def _room_for_kv(models: list[ShardedConfig], free: int, program_set: ProgramSet) -> int:
    reserve = GPU_RESERVE if models[0].devices.platform == "gpu" else 0
    working = working_bytes(models[0], program_set)
    # An MTP head keeps the target's hidden states of a pass and of each request's last round, beside its own.
    working += sum(4 * 4 * program_set.max_tokens * model.config.hidden_size for model in models if model.is_mtp_head)
    return free - sum(map(weight_bytes, models)) - working - reserve


def _cpu_budget(options: Options, models: list[ShardedConfig], available: int) -> int:
    """A CPU's "device" is the same memory as its host, and the pool is taken up front, so it is kept modest."""
    context = sum(model.max_context * model.kv_layout(options.chunk_tokens).token_bytes for model in models)
    states = (options.max_num_seqs or 1) * slot_bytes(models)
    # Pallas's interpreter copies the pool often.
    least = _CPU_POOL >> 8 if options.attention_backend == "pallas" else _CPU_POOL
    # Rounding keeps the pool's shape, and so the compiled programs, the same from run to run.
    most = 1 << (max(available // 2, 1).bit_length() - 1)
    return min(max(least, 2 * context) + 2 * states, most)
