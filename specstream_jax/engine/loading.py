"""Loads an engine's models, and gives each its place on the disk, which depends on the weights that were read."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from checkpoints_convert import Checkpoint
from offload.disk import DiskFolder
from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.drafting import Drafter
from specstream_jax.engine.fingerprint import fingerprint
from specstream_jax.executor import ExecutorShape, Hooks
from specstream_jax.models import ShardedConfig, Weights, load_mtp_weights, load_weights

_log = logging.getLogger("specstream")


class Parts(NamedTuple):
    """The replaceable parts of an engine."""

    weights: Callable[[ShardedConfig, Checkpoint, str], Weights] = load_weights
    head_weights: Callable[[ShardedConfig, Checkpoint, Weights], Weights] = load_mtp_weights
    outside_drafter: Callable[[], Drafter] | None = None
    target_hooks: Hooks = Hooks()
    draft_hooks: Hooks = Hooks()
    repeatable: bool = True  # if not, widths follow measured times even for one request, as the paper's do


USUAL_PARTS = Parts()


class Loader:
    """The target comes first. Each model's hooks are complete once it is loaded."""

    def __init__(self, parts: Parts) -> None:
        self.disk: DiskFolder | None = None
        self.target_hooks = parts.target_hooks
        self.draft_hooks = parts.draft_hooks
        self._parts = parts

    def target(self, shape: ExecutorShape, checkpoint: Checkpoint) -> Weights:
        return self._parts.weights(shape.model, checkpoint, "the model")

    def draft(self, shape: ExecutorShape, checkpoint: Checkpoint) -> Weights:
        return self._parts.weights(shape.model, checkpoint, "the draft")

    def head(self, shape: ExecutorShape, checkpoint: Checkpoint, target: Weights) -> Weights:
        return self._parts.head_weights(shape.model, checkpoint, target)


class DiskLoader(Loader):
    """A folder that cannot be used is refused before any weights are read."""

    disk: DiskFolder

    def __init__(self, parts: Parts, options: Options, folder: str) -> None:
        super().__init__(parts)
        if parts.weights is not load_weights or parts.head_weights is not load_mtp_weights:
            raise ValueError("A benchmark supplies its own weights, and stores no KV on disk. Leave out disk_kv_dir.")
        self.disk = DiskFolder(folder, options.disk_kv_bytes)
        self._options = options
        self._fingerprints: dict[str, bytes] = {}
        counters = self.disk.counters()
        used = format_bytes(counters.used_bytes)
        _log.info("KV is kept in %s, which holds %s of at most %s.", folder, used, format_bytes(counters.max_bytes))
        if options.placement != "inline":
            _log.warning(
                "Only the target's KV is kept on disk: a draft whose placement is %s reads each prompt again. "
                "To keep its KV too, use draft_placement=inline.",
                options.placement,
            )

    def target(self, shape: ExecutorShape, checkpoint: Checkpoint) -> Weights:
        load = partial(load_weights, shape.model, checkpoint, "the model")
        weights, self.target_hooks = self._load("target", self._options.model, shape, load, self.target_hooks)
        return weights

    def draft(self, shape: ExecutorShape, checkpoint: Checkpoint) -> Weights:
        load = partial(load_weights, shape.model, checkpoint, "the draft")
        weights, self.draft_hooks = self._load("draft", str(self._options.draft_model), shape, load, self.draft_hooks)
        return weights

    def head(self, shape: ExecutorShape, checkpoint: Checkpoint, target: Weights) -> Weights:
        load = partial(load_mtp_weights, shape.model, checkpoint, target)
        weights, self.draft_hooks = self._load("head", self._options.model, shape, load, self.draft_hooks)
        return weights

    def _load(
        self, role: str, name: str, shape: ExecutorShape, load: Callable[..., Weights], hooks: Hooks
    ) -> tuple[Weights, Hooks]:
        from specstream_jax.models.digest import WeightDigest

        digest = WeightDigest()
        weights = load(digest)
        target = self._fingerprints["target"] if role == "head" else b""
        self._fingerprints[role] = fingerprint(shape, role, digest.finish(), target)
        records = self.disk.records(self._fingerprints[role], description(name, role, shape))
        return weights, hooks._replace(chunk_store=records)


def loader_for(options: Options, parts: Parts) -> Loader:
    return DiskLoader(parts, options, options.disk_kv_dir) if options.disk_kv_dir else Loader(parts)


def description(name: str, role: str, shape: ExecutorShape) -> dict[str, str]:
    """What tells two fingerprints of one model apart in a listing. The usual values are left out."""
    model = shape.model
    described = {"model": name, "dtype": model.dtype}
    if role != "target":
        described["role"] = "MTP head" if role == "head" else role
    if model.config.schemes:
        described["weights"] = "quantised"
    if model.config.rope.kind != "default":
        described["rope"] = f"{model.config.rope.kind} RoPE"
    described["devices"] = f"{model.devices.count} {model.devices.platform.upper()}"
    return described
