"""Measures modes of the engine one after another: each run has a new engine, and all share the loaded weights."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from checkpoints_convert import Checkpoint, find_folder, open_checkpoint, random_checkpoint
from pallas_kernels.runtime import Program
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.bench.baselines import ModeRunner
from specstream_jax.bench.engine_client import EngineClient, warm_up
from specstream_jax.bench.load import arrival_times, drive
from specstream_jax.bench.modes import MODES, PAPER_BATCH_CHUNKS, PAPER_WIDTHS, check_modes
from specstream_jax.bench.prompt_store import PromptStore
from specstream_jax.bench.report import Run
from specstream_jax.bench.scripted import SELF_AGREEMENT, ScriptedSampler
from specstream_jax.bench.settings import Settings
from specstream_jax.bench.slow_link import memory_bandwidth, slow_down
from specstream_jax.bench.workloads import load_workload
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.engine import runtime
from specstream_jax.engine.assembly import Parts, build_engine, plan_for_this_machine, sharded_configs
from specstream_jax.engine.memory import MemoryPlan, Room, packs_over_a_link
from specstream_jax.engine.opening import open_models
from specstream_jax.engine.width import width_choices
from specstream_jax.models import ShardedConfig, Weights, load_weights

if TYPE_CHECKING:
    from specstream_jax.draft_worker.placement import CoResident, Remote

_log = logging.getLogger("specstream")


class InProcessBenchmark:
    def __init__(self, settings: Settings, options: Options) -> None:
        """Checks every request against every mode, and loads no weights."""
        check_modes(settings.mode_names, options)
        drafts = any(MODES[name].options(options).uses_draft_model for name in settings.mode_names)
        if settings.acceptance_rate is not None and not drafts:
            raise ValueError("acceptance_rate needs a mode that drafts. Set draft_model, or leave the rate out.")
        self._settings, self._options = settings, options
        opener = _open_random if settings.random_weights else open_checkpoint
        streams = any(MODES[name].options(options).uses_streams for name in settings.mode_names)
        drafter = "model" if drafts else "streams" if streams else "none"
        local = dataclasses.replace(options, drafter=drafter, draft_placement="inline")
        self._models = open_models(local, opener)
        if settings.link_slowdown and options.pack_history is None:
            packs = packs_over_a_link(options.dtype_for(self._models.target.config.dtype))
            self._options = dataclasses.replace(options, pack_history=packs)
        self._placements = self._place_drafts()
        placed = (placement.target_options for placement in self._placements.values())
        self._devices = runtime.start_jax(min([options, *placed], key=lambda each: each.gpu_memory_utilization))
        self._target, _ = sharded_configs(options, self._models.target.config, None, self._devices)
        maker = self._maker(self._target.max_context)
        self.workload = load_workload(settings, partial(maker.need_tokenizer, "ShareGPT"))
        self._originals = [line.request(maker) for line in self.workload]
        self._weights: dict[str, Weights] = {}
        self._plans = self._plan_modes()
        self._link = memory_bandwidth(self._devices) / settings.link_slowdown if settings.link_slowdown else None
        self._prompts = PromptStore()

    def describe(self) -> dict[str, Any]:
        machine = {"device": self._devices.mesh.devices[0].device_kind, "devices": self._devices.count}
        machine |= {"cpu_cores": os.cpu_count(), "jax": jax.__version__}
        return {
            "model": self._options.model,
            "options": dataclasses.asdict(self._options),
            "machine": machine,
            "emulated_link_bytes_per_s": self._link,
        }

    def runs(self) -> Iterator[Run]:
        try:
            for limit in self._settings.levels:
                for name in self._settings.mode_names:
                    _log.info("Mode %s, concurrency %s", name, limit or "unlimited")
                    yield self._run(name, limit)
        finally:
            self._weights.clear()

    def _run(self, name: str, limit: int | None) -> Run:
        settings, mode, plan = self._settings, MODES[name], self._plans[name]
        if plan.draft is None:  # this plan gives the draft's memory to KV
            self._weights.pop("the draft", None)
        options, requests = mode.options(self._options), self._requests(plan)
        engine = build_engine(options, plan, self._models.target, self._models.draft, self._parts(name, limit))
        with contextlib.closing(engine):
            warm_up(engine, self._maker(plan.longest_request), self._longest(limit))
            if settings.decode_only:
                self._prompts.serve([engine.runner, *engine.drafter.runners], requests)
            if self._link:
                slow_down(engine.runner.staging, self._link)
            client, compiled = EngineClient(engine, requests), Program.compiled
            with _tracing(settings.trace and Path(settings.trace, f"{name}-{limit or 'all'}")):
                exchanges = drive(client, arrival_times(len(requests), settings.request_rate, settings.seed), limit)
            counters = dataclasses.asdict(engine.stats()) | {
                "peak_host_kv_bytes": client.peak_host_kv_bytes,
                "peak_draft_copy_bytes": client.peak_draft_copy_bytes,
                "transfer_batch_chunks": plan.target.staging_slots,
                "timed_compilations": Program.compiled - compiled,
            }
        return Run(name, limit, exchanges, counters)

    def _place_drafts(self) -> dict[str, "Remote | CoResident"]:
        """Of the modes whose draft is in another process. On a GPU, the memory for it is lost to the other modes."""
        modes = {name: MODES[name].options(self._options) for name in self._settings.mode_names}
        outside = {name: options for name, options in modes.items() if options.placement != "inline"}
        if not outside:
            return {}
        if self._settings.random_weights or self._settings.acceptance_rate is not None:
            raise ValueError(
                "A draft in another process needs real weights. Leave out random_weights and acceptance_rate."
            )
        from specstream_jax.draft_worker.placement import place_draft

        return {
            name: place_draft(options, self._models, PAPER_BATCH_CHUNKS if MODES[name].reading else None)
            for name, options in outside.items()
        }

    def _plan_modes(self) -> dict[str, MemoryPlan]:
        """All now, since a plan starts from the memory that is free before the weights are loaded."""
        plans, offloading = {}, None
        for name in self._settings.mode_names:
            mode = MODES[name]
            try:
                if name in self._placements:
                    options = self._placements[name].target_options
                    plans[name] = self._plan(options) if mode.reading is None else self._plan_offloading(options)
                elif mode.reading is None:
                    plans[name] = self._plan(mode.options(self._options))
                else:  # one plan for all of these: the same budgets, transfer batches and compiled programs
                    offloading = offloading or self._plan_offloading(mode.options(self._options))
                    plans[name] = dataclasses.replace(offloading, widths=width_choices(mode.options(self._options)))
                self._requests(plans[name])
            except ValueError as error:
                raise ValueError(f"In the mode {name}: {error}") from None
        return plans

    def _plan_offloading(self, options: Options) -> MemoryPlan:
        options = dataclasses.replace(options, widths=PAPER_WIDTHS)
        layout = self._target.kv_layout(options.chunk_tokens)
        reserve = self._restore_slots(self._settings.levels[-1]) * layout.chunk_bytes // layout.layers
        return self._plan(options, PAPER_BATCH_CHUNKS, reserve)

    def _plan(self, options: Options, batch_chunks: int | None = None, reserve: int = 0) -> MemoryPlan:
        inline = options.uses_draft_model and options.placement == "inline"
        draft = self._models.draft.config if self._models.draft and inline else None
        target = self._models.target.config
        target = target if options.uses_streams else dataclasses.replace(target, streams=None)
        return plan_for_this_machine(options, target, draft, batch_chunks, Room(device=-reserve))

    def _restore_slots(self, limit: int | None) -> int:
        """Enough for one layer of the longest requests that can run together, and a transfer batch in flight."""
        options = self._options
        offloaded = (max(0, length - options.tail_tokens) for length in self._longest(limit))
        return sum(tokens // options.chunk_tokens for tokens in offloaded) + PAPER_BATCH_CHUNKS

    def _longest(self, limit: int | None) -> list[int]:
        """The most tokens that each of the requests can have, of those that run together."""
        lengths = sorted((request.max_length for request in self._originals), reverse=True)
        return lengths[:limit][: self._options.max_num_seqs]

    def _maker(self, longest_request: int) -> RequestMaker:
        target, _, tokenizer, template = self._models
        return RequestMaker(target, tokenizer, template, self._target.max_context, longest_request)

    def _requests(self, plan: MemoryPlan) -> list[Request]:
        maker = self._maker(plan.longest_request)
        return [maker.make(request.tokens, request.params) for request in self._originals]

    def _parts(self, name: str, limit: int | None) -> Parts:
        parts, mode, rate = Parts(weights=self._lend_weights), MODES[name], self._settings.acceptance_rate
        if name in self._placements:
            parts = parts._replace(outside_drafter=self._placements[name].drafter)
        if mode.reading:
            runner = partial(ModeRunner, mode=mode, restore_slots=self._restore_slots(limit))
            parts = parts._replace(target_runner=runner)
        if rate is not None:
            draft_sampler = partial(ScriptedSampler, fidelity=rate)
            parts = parts._replace(target_sampler=ScriptedSampler, draft_sampler=draft_sampler)
            parts = parts._replace(self_sampler=partial(ScriptedSampler, fidelity=max(rate, SELF_AGREEMENT)))
        return parts

    def _lend_weights(self, model: ShardedConfig, checkpoint: Checkpoint, label: str) -> Weights:
        """The same arrays in new containers, since an engine empties its own as it closes."""
        if label not in self._weights:
            self._weights[label] = load_weights(model, checkpoint, label)
        return Weights(dict(self._weights[label].shared), list(self._weights[label].layers))


def _open_random(model: str, revision: str | None = None, rope_scaling: Mapping[str, Any] | None = None) -> Checkpoint:
    return random_checkpoint(find_folder(model, revision, weights=False), rope_scaling=rope_scaling)


def _tracing(folder: Path | str | None) -> contextlib.AbstractContextManager[Any]:
    if not folder:
        return contextlib.nullcontext()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # every Python call would bury the steps of the round, and slow them
    return jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)
