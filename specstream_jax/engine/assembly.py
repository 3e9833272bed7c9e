"""Puts an engine together from options and checkpoints."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from checkpoints_convert import Checkpoint, ModelConfig, context_remedy
from offload import Tiering
from pallas_kernels.runtime import Devices
from specstream_jax.core.options import Options
from specstream_jax.drafting import (
    Drafter,
    DraftModel,
    FunctionDrafter,
    ModelDrafter,
    Proposer,
    SelfDrafter,
    StreamDrafter,
    SuffixDrafter,
)
from specstream_jax.engine import runtime
from specstream_jax.engine.engine import Engine
from specstream_jax.engine.forward import Forward
from specstream_jax.engine.memory import NO_ROOM, MemoryPlan, Room, plan_memory
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.engine.stream_forward import StreamForward
from specstream_jax.engine.width import WidthController, width_choices
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Sampler
from specstream_jax.executor.shapes import RunnerShape
from specstream_jax.models import ShardedConfig, Weights, load_stream_weights, load_weights, weight_bytes

_log = logging.getLogger("specstream")


class Parts(NamedTuple):
    """How the replaceable parts of an engine are made."""

    weights: Callable[[ShardedConfig, Checkpoint, str], Weights] = load_weights
    target_runner: Callable[[RunnerShape, Weights, Tiering], Runner] = Runner
    target_sampler: Callable[[Devices, int], Sampler] = Sampler
    draft_sampler: Callable[[Devices, int], Sampler] = Sampler
    self_sampler: Callable[[Devices, int], Sampler] = Sampler
    outside_drafter: Callable[[], Drafter] | None = None


USUAL_PARTS = Parts()


def sharded_configs(
    options: Options, target: ModelConfig, draft: ModelConfig | None, devices: Devices
) -> tuple[ShardedConfig, ShardedConfig | None]:
    max_context = options.max_context or target.context_length
    if max_context > target.longest_context:
        raise ValueError(
            f"max_context={max_context} is past the {target.longest_context} tokens that the model knows. "
            + context_remedy(target, max_context)
        )

    def architecture(config: ModelConfig) -> ShardedConfig:
        return ShardedConfig(config, devices, options.dtype_for(config.dtype), min(max_context, config.longest_context))

    return architecture(target), architecture(draft) if draft else None


def plan_for_this_machine(
    options: Options,
    target: ModelConfig,
    draft: ModelConfig | None,
    batch_chunks: int | None = None,
    more: Room = NO_ROOM,
) -> MemoryPlan:
    """Counts on `more` than the memory that is free, or on less if that is negative."""
    devices = runtime.start_jax(options)
    models, free_host = sharded_configs(options, target, draft, devices), runtime.free_host_bytes() + more.host
    free_device = runtime.free_device_bytes(devices) + more.device
    if devices.platform == "cpu":
        kv = plan_memory(options, *models, free_device, 0, batch_chunks).device_kv_bytes
        taken = kv + sum(weight_bytes(model) for model in models if model) - max(more.device, 0)
        free_host = max(0, free_host - devices.count * taken)
    return plan_memory(options, *models, free_device, runtime.host_kv_budget(options, devices, free_host), batch_chunks)


def draft_runner(options: Options, shape: RunnerShape, weights: Weights) -> Runner:
    return Runner(
        shape, weights, Tiering(tail_tokens=0, host_chunks=0, eager=False, share_prefixes=options.prefix_cache)
    )


def build_engine(
    options: Options, plan: MemoryPlan, target: Checkpoint, draft: Checkpoint | None, parts: Parts = USUAL_PARTS
) -> Engine:
    model = plan.target.model
    runner = parts.target_runner(plan.target, parts.weights(model, target, "the model"), plan.tiering)
    sampler, scheduler = (
        parts.target_sampler(model.devices, model.config.vocab_size),
        Scheduler(runner.cache, plan.limits),
    )
    if model.config.streams:
        forward: Forward = StreamForward(runner, load_stream_weights(model, target.stream_tensors))
    else:
        forward = Forward(runner)
    drafter = _drafter(options, plan, draft, parts, runner, scheduler)
    _announce(options, plan)
    return Engine(forward, scheduler, sampler, drafter, WidthController(plan.widths))


def _drafter(
    options: Options, plan: MemoryPlan, draft: Checkpoint | None, parts: Parts, runner: Runner, scheduler: Scheduler
) -> Drafter:
    devices, vocab_size = plan.target.model.devices, plan.target.model.config.vocab_size
    if parts.outside_drafter:
        return parts.outside_drafter()
    if options.drafter == "none":
        return Drafter()
    if callable(options.drafter):
        return FunctionDrafter(options.drafter, vocab_size)
    if options.uses_streams:
        return StreamDrafter(runner, parts.draft_sampler(devices, vocab_size), options.prune_ratio)
    guesser = _guesser(options, plan, draft, parts)
    if not (plan.widths.self_drafts and plan.tiering.host_chunks):
        return guesser
    least_width, insists = int(plan.widths.self_drafted_from), options.drafter == "self"
    return SelfDrafter(
        runner, parts.self_sampler(devices, vocab_size), guesser, scheduler.history, least_width, insists
    )


def _announce(options: Options, plan: MemoryPlan) -> None:
    model = plan.target.model
    _log.info("%s", plan.describe())
    if (
        options.drafter == "self"
        and plan.tiering.host_chunks
        and plan.limits.max_width < width_choices(options).all[-1]
    ):
        _log.warning(
            "The KV budget allows self-drafting only up to width %d. Raise device_kv_bytes.", plan.limits.max_width
        )
    if plan.longest_request < model.max_context:
        _log.warning(
            "The KV budgets hold a request of %d tokens at most, less than max_context=%d. "
            "For longer ones, raise host_kv_bytes or device_kv_bytes.",
            plan.longest_request,
            model.max_context,
        )


def _guesser(options: Options, plan: MemoryPlan, draft: Checkpoint | None, parts: Parts) -> Proposer:
    if not (plan.draft and draft):
        return SuffixDrafter()
    runner, target = (
        draft_runner(options, plan.draft, parts.weights(plan.draft.model, draft, "the draft")),
        plan.target.model,
    )
    model = DraftModel(runner, parts.draft_sampler(target.devices, target.config.vocab_size))
    suffixes = None if options.drafter == "model" else SuffixDrafter()
    return ModelDrafter(model, options.draft_prompt_ratio, options.proposal_shape != "chain", suffixes)
