"""Measures modes of the engine one after another: each run has a new engine, and all share the loaded weights."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from checkpoints_convert import Checkpoint, find_folder, open_checkpoint, random_checkpoint
from pallas_kernels.runtime import Program
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.bench.baselines import PaperStreaming, restore_bytes
from specstream_jax.bench.engine_client import EngineClient, forget, warm_up
from specstream_jax.bench.load import arrival_times, drive
from specstream_jax.bench.modes import MODES, PAPER_BATCH_CHUNKS, PAPER_WIDTHS, check_modes
from specstream_jax.bench.prompt_folder import PromptFolder
from specstream_jax.bench.prompt_store import PromptStore, store_prompts
from specstream_jax.bench.report import Run
from specstream_jax.bench.scripted import AcceptanceScript
from specstream_jax.bench.settings import Settings, Turn
from specstream_jax.bench.slow_link import SlowLink, memory_bandwidth
from specstream_jax.bench.workloads import load_workload
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.drafting.width import width_choices
from specstream_jax.engine import runtime
from specstream_jax.engine.assembly import Parts, build_engine, plan_for_this_machine, sharded_configs
from specstream_jax.engine.memory import MemoryPlan, Room, packs_over_a_link
from specstream_jax.engine.opening import Models, open_models
from specstream_jax.executor import Hooks, ProgramSet
from specstream_jax.executor.program_set import CPU, GPU, default_program_set
from specstream_jax.executor.streaming import Streaming
from specstream_jax.models import ShardedConfig, Weights, load_mtp_weights, load_shared, load_weights

if TYPE_CHECKING:
    from specstream_jax.draft_worker.placement import CoResident, Remote

_log = logging.getLogger("specstream")


class InProcessBenchmark:
    def __init__(
        self,
        settings: Settings,
        options: Options,
        program_set: ProgramSet | None = None,
        link_rate: float | None = None,
    ) -> None:
        """Checks every request against every mode, and loads no weights.

        `program_set` replaces the device's own. `link_rate` is what `link_slowdown` came to in the runs so far.
        """
        if options.disk_kv_dir and not settings.decode_only:
            raise ValueError(
                "Each run of a benchmark starts with empty caches, so disk_kv_dir would have no effect. "
                "Add decode_only, which keeps the prompts there, or leave it out."
            )
        given = options
        options = dataclasses.replace(given, disk_kv_dir=None, disk_kv_bytes=None)  # no timed run uses the disk
        check_modes(settings.mode_names, options)
        self._settings = settings
        self._options = options
        self._models = _open_models(settings, options)
        config = self._models.target.config
        if (settings.link_gbps or settings.link_slowdown) and options.pack_history is None:
            packs = packs_over_a_link(options.dtype_for(config.dtype, quantised=bool(config.schemes)))
            self._options = dataclasses.replace(options, pack_history=packs)

        self._placements = self._place_drafts(program_set)
        placed = [placement.target_options for placement in self._placements.values()]
        smallest_share = min([options, *placed], key=lambda each: each.gpu_memory_utilization)
        self._devices = runtime.start_jax(smallest_share)
        self._target, _ = sharded_configs(options, config, None, self._devices)
        self._program_set = program_set or default_program_set(self._target)

        maker = self._maker(self._target.max_context)
        self.workload = load_workload(settings, partial(maker.need_tokenizer, "ShareGPT"))
        self._originals = [line.request(maker) for line in self.workload]
        self._weights: dict[str, Weights] = {}
        self._lent_to: dict[str, ShardedConfig] = {}
        self._plans = self._plan_modes()
        self._target_prompts = PromptStore()
        self._draft_prompts = PromptStore()
        self._folder = PromptFolder(given.disk_kv_dir, given) if given.disk_kv_dir else None
        self._link_rate = settings.link_gbps and settings.link_gbps * 1e9
        if settings.link_slowdown:
            self._link_rate = link_rate or memory_bandwidth(self._devices) / settings.link_slowdown

    def describe(self) -> dict[str, Any]:
        machine = {
            "device": self._devices.mesh.devices[0].device_kind,
            "devices": self._devices.count,
            "cpu_cores": os.cpu_count(),
            "jax": jax.__version__,
        }
        return {
            "model": self._options.model,
            "options": dataclasses.asdict(self._options),
            "machine": machine,
            "emulated_link_bytes_per_s": self._link_rate,
        }

    def runs(self, turns: Sequence[Turn] | None = None) -> Iterator[Run]:
        """By default, all that the settings ask for."""
        try:
            for name, limit, repeat in self._settings.turns if turns is None else turns:
                _log.info("Mode %s, concurrency %s, repeat %d", name, limit or "unlimited", repeat)
                yield self._run(name, limit)._replace(repeat=repeat)
        finally:
            self._weights.clear()
            if self._folder:
                self._folder.close()

    def _run(self, name: str, limit: int | None) -> Run:
        settings = self._settings
        plan = self._plans[name]
        if plan.draft is None:  # this plan gives the draft's memory to KV
            self._weights.pop("the draft", None)
        options = MODES[name].options(self._options)
        link = SlowLink(self._link_rate) if self._link_rate else None
        parts = self._parts(name, limit, link)
        engine = build_engine(options, plan, self._models.target, self._models.draft, parts)
        with contextlib.closing(engine):
            warm_up(engine, self._maker(plan.longest_request), self._longest(limit))
            if self._folder:
                own, drafts = self._folder.records(plan.target, plan.draft if engine.drafter.executors else None)
                self._target_prompts.back_with(own)
                self._draft_prompts.back_with(drafts)
            if settings.decode_only:
                store_prompts(engine, [self._target_prompts, self._draft_prompts], self._requests(plan))
                forget(engine)
            if self._folder:
                self._folder.flush()  # so that no write runs beside the timed part
            if link:
                link.delays = True
            client = EngineClient(engine, self._requests(plan))
            arrivals = arrival_times(len(self._originals), settings.request_rate, settings.seed)
            compiled = Program.compiled
            with _tracing(settings.trace and Path(settings.trace, f"{name}-{limit or 'all'}")):
                exchanges = drive(client, arrivals, limit)
            counters = dataclasses.asdict(engine.stats()) | {
                "peak_host_kv_bytes": client.peak_host_kv_bytes,
                "peak_draft_copy_bytes": client.peak_draft_copy_bytes,
                "transfer_batch_chunks": plan.target.staging_slots,
                "timed_compilations": Program.compiled - compiled,
            }
        return Run(name, limit, exchanges, counters)

    def _place_drafts(self, program_set: ProgramSet | None) -> dict[str, "Remote | CoResident"]:
        """Of the modes whose draft is in another process. On a GPU, the memory for it is lost to the other modes."""
        modes = {name: MODES[name].options(self._options) for name in self._settings.mode_names}
        outside = {name: options for name, options in modes.items() if options.placement != "inline"}
        if not outside:
            return {}
        if self._settings.random_weights or self._settings.acceptance_rate is not None:
            raise ValueError(
                "A draft in another process needs real weights. Leave out random_weights and acceptance_rate."
            )
        from specstream_jax.draft_worker.gpus import visible_gpus
        from specstream_jax.draft_worker.placement import place_draft

        # JAX may not start yet, so the device cannot be asked for its own set.
        on_gpu = runtime.may_use_gpu() and visible_gpus()
        usual = program_set or (GPU if on_gpu else CPU)
        placements = {}
        for name, options in outside.items():
            own = _with_papers_batches(usual) if MODES[name].reading else usual
            placements[name] = place_draft(options, self._models, own)
        return placements

    def _plan_modes(self) -> dict[str, MemoryPlan]:
        """All now, since a plan starts from the memory that is free before the weights are loaded."""
        plans = {}
        offloading = None
        for name in self._settings.mode_names:
            mode = MODES[name]
            placement = self._placements.get(name)
            options = placement.target_options if placement else mode.options(self._options)
            try:
                if mode.reading is None:
                    plans[name] = self._plan(options, self._program_set)
                elif placement:
                    plans[name] = self._plan_offloading(options)
                else:  # one plan for all of these: the same budgets, transfer batches and compiled programs
                    offloading = offloading or self._plan_offloading(options)
                    plans[name] = dataclasses.replace(offloading, widths=width_choices(options))
                self._requests(plans[name])
            except ValueError as error:
                raise ValueError(f"In the mode {name}: {error}") from None
        return plans

    def _plan_offloading(self, options: Options) -> MemoryPlan:
        options = dataclasses.replace(options, widths=PAPER_WIDTHS)
        layout = self._target.kv_layout(options.chunk_tokens)
        slots = self._restore_slots(self._settings.levels[-1])
        return self._plan(options, _with_papers_batches(self._program_set), restore_bytes(layout, slots))

    def _plan(self, options: Options, program_set: ProgramSet, reserve: int = 0) -> MemoryPlan:
        inline = options.uses_draft_model and options.placement == "inline"
        draft = self._models.draft.config if self._models.draft and inline else None
        target = self._models.target.config
        if not options.uses_streams:
            target = dataclasses.replace(target, streams=None)
        return plan_for_this_machine(options, target, draft, program_set, Room(device=-reserve))

    def _restore_slots(self, limit: int | None) -> int:
        """Enough for one layer of the longest requests that can run together, and a transfer batch in flight."""
        slots = PAPER_BATCH_CHUNKS
        for length in self._longest(limit):
            slots += max(0, length - self._options.tail_tokens) // self._options.chunk_tokens
        return slots

    def _longest(self, limit: int | None) -> list[int]:
        """The most tokens that each of the requests can have, of those that run together."""
        lengths = sorted((request.max_length for request in self._originals), reverse=True)
        return lengths[:limit][: self._options.most_requests]

    def _maker(self, longest_request: int) -> RequestMaker:
        target, _, tokenizer, template = self._models
        return RequestMaker(target, tokenizer, template, self._target.max_context, longest_request)

    def _requests(self, plan: MemoryPlan) -> list[Request]:
        maker = self._maker(plan.longest_request)
        return [line.request(maker) for line in self.workload]

    def _parts(self, name: str, limit: int | None, link: SlowLink | None) -> Parts:
        settings = self._settings
        mode = MODES[name]
        streaming = Streaming(link)
        if mode.reading:
            streaming = PaperStreaming(mode, self._plans[name].target.layout, self._restore_slots(limit), link)
        script = None
        if settings.acceptance_rate is not None:
            script = AcceptanceScript(self._target.config.vocab_size, settings.acceptance_rate)
        placement = self._placements.get(name)
        return Parts(
            weights=self._lend_weights,
            head_weights=lambda *arguments: self._load("head", partial(load_mtp_weights, *arguments)),
            outside_drafter=placement.drafter if placement else None,
            target_hooks=Hooks(streaming, script, self._target_prompts if settings.decode_only else None),
            draft_hooks=Hooks(None, script, self._draft_prompts if settings.decode_only else None),
            repeatable=mode.repeatable,
        )

    def _lend_weights(self, model: ShardedConfig, checkpoint: Checkpoint, label: str) -> Weights:
        """The same arrays in new containers, since an engine empties its own as it closes."""
        if label not in self._weights:
            role = "draft" if label == "the draft" else "target"
            self._weights[label] = self._load(role, partial(load_weights, model, checkpoint, label))
        elif self._lent_to[label] != model:  # this mode's plan keeps the embedding table elsewhere
            self._weights[label].shared.clear()
            self._weights[label].shared.update(load_shared(model, checkpoint))
        self._lent_to[label] = model
        return Weights(dict(self._weights[label].shared), list(self._weights[label].layers))

    def _load(self, role: str, load: Callable[..., Weights]) -> Weights:
        return self._folder.load(role, load) if self._folder else load()


def _with_papers_batches(program_set: ProgramSet) -> ProgramSet:
    return dataclasses.replace(program_set, transfer_chunks=PAPER_BATCH_CHUNKS, transfer_bytes=0)


def _open_models(settings: Settings, given: Options) -> Models:
    """All that any of the modes needs."""
    used = [MODES[name].options(given) for name in settings.mode_names]
    drafter = "none"
    if any(options.uses_draft_model for options in used):
        drafter = "model"
    elif any(options.uses_streams for options in used):
        drafter = "streams"
    by_head = given.drafter == "mtp" and any(options.wants_mtp_head for options in used)
    if settings.acceptance_rate is not None and drafter != "model" and not by_head:
        raise ValueError("acceptance_rate needs a mode that drafts. Set draft_model or drafter=mtp, or leave it out.")
    local = dataclasses.replace(given, drafter=drafter, draft_placement="inline")
    return open_models(local, _open_random if settings.random_weights else open_checkpoint)


def _open_random(model: str, revision: str | None = None, rope_scaling: Mapping[str, Any] | None = None) -> Checkpoint:
    return random_checkpoint(find_folder(model, revision, weights=False), rope_scaling=rope_scaling)


def _tracing(folder: Path | str | None) -> contextlib.AbstractContextManager[Any]:
    if not folder:
        return contextlib.nullcontext()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # every Python call would bury the steps of the round, and slow them
    return jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options)
