"""Puts an engine together from options and checkpoints."""

import dataclasses
import logging

from checkpoints_convert import Checkpoint, ModelConfig, context_remedy
from offload import Tiering
from pallas_kernels.runtime import Devices
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.drafting import (
    Drafter,
    DraftModel,
    FunctionDrafter,
    ModelDrafter,
    MtpHead,
    Proposer,
    SelfDrafter,
    StreamDrafter,
    SuffixDrafter,
)
from specstream_jax.drafting.scorer import Scorer
from specstream_jax.drafting.width import WidthController, width_choices
from specstream_jax.engine import runtime
from specstream_jax.engine.device_budget import place_embeddings
from specstream_jax.engine.engine import Engine
from specstream_jax.engine.kernels import first_use, tuned
from specstream_jax.engine.loading import USUAL_PARTS, Loader, Parts, loader_for
from specstream_jax.engine.memory import NO_ROOM, MemoryPlan, Room, plan_memory, without_pool
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.engine.termination import finish_on_sigterm
from specstream_jax.engine.warm_up import Programs, WarmUp, planned_programs
from specstream_jax.executor import (
    Clock,
    DraftExecutor,
    Executor,
    ExecutorShape,
    Hooks,
    MtpExecutor,
    ProgramSet,
    catalogue,
)
from specstream_jax.executor.program_set import default_program_set
from specstream_jax.models import (
    ShardedConfig,
    Weights,
    host_weight_bytes,
    load_stream_weights,
    mtp_model,
    weight_bytes,
)

_log = logging.getLogger("specstream")


def sharded_configs(
    options: Options, target: ModelConfig, draft: ModelConfig | None, devices: Devices
) -> tuple[ShardedConfig, ShardedConfig | None]:
    """With no `draft`, the second is the target's MTP head, if that is to draft."""
    max_context = options.max_context or target.context_length
    if max_context > target.longest_context:
        raise ValueError(
            f"max_context={max_context} is past the {target.longest_context} tokens that the model knows. "
            + context_remedy(target, max_context)
        )

    def sharded(config: ModelConfig, window: int | None = None) -> ShardedConfig:
        dtype = options.dtype_for(config.dtype, quantised=bool(config.schemes))
        context = min(max_context, config.longest_context, window or max_context)
        return ShardedConfig(config, devices, dtype, context, options.attention_backend)

    if draft and options.drafter == "mtp":
        raise ValueError("A server that drafts for others has no room for its own MTP head. Leave out drafter=mtp.")
    if draft:
        return sharded(target), sharded(draft, options.draft_window_tokens)
    if options.drafter == "mtp" and not target.has_mtp:
        raise ValueError(
            f"drafter=mtp needs a multi-token-prediction head, and {options.model} has no mtp.* tensors. Copies that "
            "transformers has saved lose them. Use the original release, or leave drafter out."
        )
    if not (options.wants_mtp_head and target.has_mtp):
        return sharded(target), None
    head = mtp_model(sharded(target))
    if options.draft_window_tokens and target.rope.kind != "dynamic":  # whose frequencies follow max_context
        head = dataclasses.replace(head, max_context=min(max_context, options.draft_window_tokens))
    return sharded(target), head


def plan_for_this_machine(
    options: Options,
    target: ModelConfig,
    draft: ModelConfig | None,
    program_set: ProgramSet | None = None,
    more: Room = NO_ROOM,
    use_tuned: bool = True,
) -> MemoryPlan:
    """Counts on `more` than the memory that is free, or on less if that is negative."""
    devices = runtime.start_jax(options)
    free_device = runtime.free_device_bytes(devices) + more.device
    models = place_embeddings(options, *sharded_configs(options, target, draft, devices), free_device, program_set)
    settings = {model: tuned_settings(options, model) for model in models if model and use_tuned}
    tables = sum(host_weight_bytes(model) for model in models if model)
    free_host = max(0, runtime.free_host_bytes() + more.host - tables)
    if devices.platform == "cpu":  # the two are one memory
        kv = plan_memory(options, *models, free_device, 0, program_set).device_kv_bytes
        weights = sum(weight_bytes(model) for model in models if model)
        taken = kv + weights - max(more.device, 0)
        free_host = max(0, free_host - devices.count * taken)
    host_budget = runtime.host_kv_budget(options, devices, free_host, tables)
    return plan_memory(options, *models, free_device, host_budget, program_set, settings)


def tuned_settings(options: Options, model: ShardedConfig) -> tuned.Tuned:
    return tuned.find(runtime.costs_folder(), without_pool(options, model, default_program_set(model)))


def check_kernels(shape: ExecutorShape, self_drafts: bool = False) -> None:
    """For each model, before any weights are loaded. It costs nothing once this kind of card has passed."""
    first_use.require_trust(shape, self_drafts, runtime.costs_folder())


def draft_model(
    options: Options,
    shape: ExecutorShape,
    weights: Weights,
    vocab_size: int | None = None,
    clock: Clock | None = None,
    hooks: Hooks = USUAL_PARTS.draft_hooks,
    snapshots: int = 0,
) -> DraftModel:
    tiering = Tiering(0, host_chunks=0, eager=False, share_prefixes=options.prefix_cache, snapshots=snapshots)
    folder = runtime.costs_folder()
    executor = DraftExecutor(
        shape, weights, tiering, clock=clock, costs_folder=folder, vocab_size=vocab_size, hooks=hooks
    )
    return DraftModel(executor, windowed=options.draft_window_tokens is not None)


def build_engine(
    options: Options, plan: MemoryPlan, target: Checkpoint, draft: Checkpoint | None, parts: Parts = USUAL_PARTS
) -> Engine:
    for shape in plan.shapes:
        check_kernels(shape, bool(plan.widths.self_drafts))
    loader = loader_for(options, parts)
    try:
        engine = _assemble(options, plan, target, draft, parts, loader)
    except BaseException:
        if loader.disk:
            loader.disk.close()
        raise
    if loader.disk:
        finish_on_sigterm(engine)
    _announce(options, plan)
    return engine


def _assemble(
    options: Options, plan: MemoryPlan, target: Checkpoint, draft: Checkpoint | None, parts: Parts, loader: Loader
) -> Engine:
    weights = loader.target(plan.target, target)
    model = plan.target.model
    executor = Executor(
        plan.target,
        weights,
        plan.tiering,
        costs_folder=runtime.costs_folder(),
        streams=load_stream_weights(model, target.stream_tensors) if model.config.streams else None,
        hooks=loader.target_hooks,
    )
    outside = parts.outside_drafter
    drafter = outside() if outside else _drafter(options, plan, target, draft, loader, executor)
    # A draft in another process answers when it can, so nothing that follows from it would repeat.
    repeatable = parts.repeatable and not outside
    scheduler = Scheduler(executor.cache, plan.limits, plan.target.program_set, repeatable)
    chooses_widths = len(plan.widths.all) > 1 or isinstance(drafter, SelfDrafter)
    timed = [executor, *drafter.executors] if repeatable and chooses_widths else []
    warm_up = WarmUp(_programs(plan, loader), timed)
    return Engine(executor, scheduler, drafter, WidthController(plan.widths), warm_up, loader.disk)


def _programs(plan: MemoryPlan, loader: Loader) -> Programs:
    """The plan's, and those that the hooks add."""
    resident, offloading = planned_programs(plan)
    for shape, hooks in ((plan.target, loader.target_hooks), (plan.draft, loader.draft_hooks)):
        if shape and hooks.chunk_store:
            resident += catalogue.moving_programs(shape)
        if shape and hooks.streaming:
            offloading += hooks.streaming.programs(shape)
    return Programs.of(resident, offloading)


def _drafter(
    options: Options, plan: MemoryPlan, own: Checkpoint, draft: Checkpoint | None, loader: Loader, target: Executor
) -> Drafter:
    if options.drafter == "none":
        return Drafter()
    if callable(options.drafter):
        return FunctionDrafter(options.drafter, target.vocab_size)
    if options.uses_streams:
        return StreamDrafter(target, options.prune_ratio)
    proposer: Proposer = SuffixDrafter()
    if scorer := _scorer(options, plan, own, draft, loader, target):
        suffixes = None if options.drafter in ("model", "mtp") else SuffixDrafter()
        proposer = ModelDrafter(scorer, options.draft_prompt_ratio, options.proposal_shape, suffixes)
    if not plan.target.copy:
        return proposer
    least_width = int(plan.widths.self_drafted_from)
    insists = options.drafter == "self" or min(plan.widths.streamed) >= least_width
    return SelfDrafter(target, proposer, least_width, insists)


def _scorer(
    options: Options, plan: MemoryPlan, own: Checkpoint, draft: Checkpoint | None, loader: Loader, target: Executor
) -> Scorer | None:
    """The MTP head of the target's `own` checkpoint, or the draft model."""
    shape = plan.draft
    if shape and shape.model.is_mtp_head:
        weights = loader.head(shape, own, target.weights)
        hooks = loader.draft_hooks
        folder = runtime.costs_folder()
        executor = MtpExecutor(shape, weights, plan.draft_tiering, clock=target.clock, costs_folder=folder, hooks=hooks)
        return MtpHead(executor, options.draft_window_tokens)
    if shape and draft:
        weights = loader.draft(shape, draft)
        snapshots = plan.draft_tiering.snapshots
        return draft_model(options, shape, weights, target.vocab_size, target.clock, loader.draft_hooks, snapshots)
    return None


def _announce(options: Options, plan: MemoryPlan) -> None:
    max_context = plan.target.model.max_context
    _log.info("%s", plan.describe())
    if plan.host_weight_bytes:
        _log.info(
            "The embedding table (%s) stays in host memory, which leaves more of the device to KV.",
            format_bytes(plan.host_weight_bytes),
        )
    elif options.host_embedding:
        _log.warning("host_embedding has no effect: this model's table is also its head, which needs the device.")
    if plan.target.state and options.prefix_cache and not plan.tiering.snapshots:
        _log.warning(
            "The host's KV budget has no room for a snapshot of the recurrent state, so no prefix is reused. "
            "Raise host_kv_bytes."
        )
    narrowed = plan.limits.max_width < width_choices(options).all[-1]
    if options.drafter == "self" and plan.tiering.host_chunks and narrowed:
        _log.warning(
            "The KV budget allows self-drafting only up to width %d. Raise device_kv_bytes.", plan.limits.max_width
        )
    elif plan.tiering.host_chunks and width_choices(options).self_drafts and not plan.widths.self_drafts:
        _log.warning("The KV budget has no room for self-drafting's wide rounds. Raise device_kv_bytes.")
    if plan.longest_request < max_context:
        _log.warning(
            "The KV budgets hold a request of %d tokens at most, less than max_context=%d. "
            "For longer ones, raise host_kv_bytes or device_kv_bytes.",
            plan.longest_request,
            max_context,
        )
