"""Arranges for a draft outside this process. It runs before JAX starts, which fixes MPS and the share of memory."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jax.sharding import AbstractMesh

from pallas_kernels.runtime import AXIS, Devices
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.draft_worker import mps
from specstream_jax.draft_worker.admission import Admission
from specstream_jax.draft_worker.drafters import SerialDrafter, SharedGpuDrafter, SpectreDrafter
from specstream_jax.draft_worker.gpus import Gpu, visible_gpus
from specstream_jax.draft_worker.link import DraftLink
from specstream_jax.draft_worker.profile import read_profile
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.draft_worker.worker_process import TPC_MASK_BITS, WorkerProcess
from specstream_jax.engine import runtime
from specstream_jax.engine.assembly import sharded_configs
from specstream_jax.engine.memory import device_bytes, plan_memory
from specstream_jax.executor import ProgramSet
from specstream_jax.text import check_draft_tokens

if TYPE_CHECKING:
    from specstream_jax.engine.opening import Models

_CONTEXT_BYTES = 640 << 20  # what a second CUDA context takes on a GPU, outside JAX's share
_SNAPSHOT_BYTES = 1 << 30  # of a hybrid draft's state. Its process can pin that much with no KV budget on the host
_SLACK_BYTES = 64 << 20  # XLA rounds a share down
_NEWEST_MASKED = (8, 9)  # the compute capability up to which libsmctrl is known to work

_log = logging.getLogger("specstream")


class Remote:
    def __init__(self, options: Options, models: "Models") -> None:
        self.target_options = options
        self._models = models
        self.drafter().shut_down()  # a wrong address or tokenizer should not have to wait for the weights

    def drafter(self) -> SerialDrafter:
        options = self.target_options
        link = _connect(options, self._models, str(options.draft_address), options.draft_key)
        return SerialDrafter(link) if options.draft_mode == "serial" else SpectreDrafter(link, options.draft_mode)


class CoResident:
    def __init__(self, options: Options, models: "Models", program_set: ProgramSet | None = None) -> None:
        self._options = options
        self._models = models
        self._profile = read_profile(options.draft_profile) if options.draft_profile else None
        naming = ("model", "draft_model", "quantization")
        if self._profile and any(getattr(self._profile, name) != getattr(options, name) for name in naming):
            _log.warning("%s was calibrated for other models, and is only a start.", options.draft_profile)
        gpus = visible_gpus()[: options.tensor_parallel] if runtime.may_use_gpu() else []
        self.gpu = gpus[0] if gpus else None
        self.tpcs = self._check_tpcs(options.draft_tpcs or (self._profile.default_tpcs if self._profile else None))
        self.target_options, self._draft_options, self._snapshots = self._split_memory(program_set)
        self._daemon = None
        if self.gpu:
            try:
                self._daemon = mps.join_mps(gpus, runtime.jax_has_started())
            except mps.NoMps as reason:
                _log.warning("Draft and target only take turns on the GPU, for lack of MPS: %s.", reason)

    @property
    def can_cap(self) -> bool:
        return bool(self._daemon or self._options.draft_libsmctrl)

    @property
    def most_tpcs(self) -> int:
        assert self.gpu
        return min(self.gpu.tpcs, TPC_MASK_BITS) if self._options.draft_libsmctrl else self.gpu.tpcs

    def drafter(self, tpcs: int | None = None) -> SerialDrafter:
        """Starts a worker, with `tpcs` in place of the allocation that the options give."""
        options = self._options
        tpcs = self._check_tpcs(tpcs or self.tpcs)
        environment = {name: value for name, value in os.environ.items() if name not in runtime.MEMORY_SHARE}
        mask = (options.draft_libsmctrl, tpcs) if options.draft_libsmctrl and tpcs else None
        if not (self.gpu and tpcs):
            _log.info("The draft runs in its own process, on the CPU and so without MPS.")
        elif mask:
            _log.info(
                "The draft runs under %s, masked to %d of %d TPCs.", self._daemon or "no MPS", tpcs, self.gpu.tpcs
            )
        elif self._daemon:
            environment |= mps.draft_limits(tpcs, self.gpu)
            _log.info(
                "The draft runs under %s, capped at the threads of %d of %d TPCs.", self._daemon, tpcs, self.gpu.tpcs
            )
        worker = WorkerProcess(self._draft_options, environment, mask, self._snapshots)
        try:
            link = _connect(options, self._models, worker.address, None)
        except BaseException:
            worker.stop()
            raise
        if options.draft_mode == "serial":
            return SerialDrafter(link, worker.stop)
        return SharedGpuDrafter(link, worker.stop, Admission(self._profile.estimates(tpcs) if self._profile else None))

    def _check_tpcs(self, tpcs: int | None) -> int | None:
        gpu = self.gpu
        library = self._options.draft_libsmctrl
        if gpu is None:
            if library or self._options.draft_tpcs:
                raise ValueError("draft_tpcs and draft_libsmctrl need a GPU, and there is none. Leave them out.")
            return None
        tpcs = tpcs or round(mps.PAPER_SHARE * gpu.tpcs)
        if tpcs > (most := self.most_tpcs):
            raise ValueError(f"draft_tpcs is {tpcs}, and at most {most} can be given on this GPU. Lower it.")
        if library and gpu.capability > _NEWEST_MASKED:
            raise ValueError("libsmctrl works up to compute capability 8.9. Leave draft_libsmctrl out, to cap by MPS.")
        return tpcs

    def _split_memory(self, program_set: ProgramSet | None) -> tuple[Options, Options, int]:
        """The draft gets the KV that it would get inline, and the target all the rest. Also gives its snapshots."""
        options = self._options
        gpu = self.gpu
        draft = self._models.draft
        assert draft
        devices = Devices(AbstractMesh((options.tensor_parallel,), (AXIS,)), "gpu" if gpu else "cpu")
        host = runtime.free_host_bytes()
        free = int(gpu.memory_bytes * options.gpu_memory_utilization) - _CONTEXT_BYTES if gpu else host // devices.count
        models = sharded_configs(options, self._models.target.config, draft.config, devices)
        host_budget = host // 2 if options.host_kv_bytes is None else options.host_kv_bytes
        plan = plan_memory(options, *models, free, host_budget, program_set)
        shape = plan.draft
        assert shape
        snapshots = min(plan.draft_tiering.snapshots, _SNAPSHOT_BYTES // max(1, shape.state_bytes * devices.count))
        shared = ("dtype", "rope_scaling", "tensor_parallel", "attention_backend", "chunk_tokens")
        own = Options(
            model=str(draft.folder),
            drafter="suffix",  # so that no MTP head of its own is planned
            max_context=shape.model.max_context,
            max_num_seqs=shape.max_requests,
            widths=plan.widths.all,  # which size a hybrid's frontier
            device_kv_bytes=shape.kv_bytes,
            host_kv_bytes=0,
            host_embedding=shape.model.host_embedding,
            prefix_cache=options.prefix_cache,
            **{name: getattr(options, name) for name in shared},
        )
        target = dataclasses.replace(
            options,
            device_kv_bytes=options.device_kv_bytes and options.device_kv_bytes - shape.kv_bytes,
            host_kv_bytes=options.host_kv_bytes
            and options.host_kv_bytes - snapshots * shape.state_bytes * devices.count,
        )
        if gpu:
            target, own = _share_gpu(target, own, device_bytes(shape) + _SLACK_BYTES, gpu)
        return target, own, snapshots


def _share_gpu(target: Options, draft: Options, draft_bytes: int, gpu: Gpu) -> tuple[Options, Options]:
    whole = (draft_bytes + _CONTEXT_BYTES) / gpu.memory_bytes
    rest = round(target.gpu_memory_utilization - whole, 3)
    fixed = runtime.fixed_memory_share()
    if fixed is not None and fixed + whole > max(target.gpu_memory_utilization, 0.95) + 1e-3:
        raise ValueError(
            f"This process has {fixed:.0%} of each GPU, which leaves no room for the draft's "
            f"{format_bytes(whole * gpu.memory_bytes)}. Restart, and make the LLM before any other use of JAX, "
            f"or set {runtime.MEMORY_SHARE[0]}={rest}."
        )
    return (
        dataclasses.replace(target, gpu_memory_utilization=fixed or rest),
        dataclasses.replace(draft, gpu_memory_utilization=draft_bytes / gpu.memory_bytes),
    )


def _connect(options: Options, models: "Models", address: str, key_file: str | None) -> DraftLink:
    def check(vocabulary: Mapping[int, str]) -> None:
        if models.tokenizer:
            check_draft_tokens(models.tokenizer.tokens, vocabulary)

    endpoint = Endpoint(address, key_file, listen=False)
    vocab_size = models.target.config.vocab_size
    link = DraftLink(endpoint, vocab_size, check, options.draft_timeout, options.draft_prompt_ratio)
    deadline = time.monotonic() + options.draft_timeout + 1
    try:
        if not link.connect(lambda: time.monotonic() < deadline):
            raise ValueError(
                f"No draft worker answers at {endpoint.address}. Start `specstream serve --draft_listen=...` there, "
                "with the same draft_key or none on both sides."
            )
    except BaseException:
        link.close()
        raise
    return link


def place_draft(options: Options, models: "Models", program_set: ProgramSet | None = None) -> Remote | CoResident:
    return Remote(options, models) if options.placement == "remote" else CoResident(options, models, program_set)
