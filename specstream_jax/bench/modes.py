"""The configurations to compare, by name: the paper's, and this engine's steps beyond them."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specstream_jax.core.options import Options

PAPER_WIDTHS = (2, 4, 6, 8)
PAPER_BATCH_CHUNKS = 4

# For a mode's drafter, the options that do the same with an MTP head. Self-drafting takes the head by itself.
_BY_HEAD: dict[Any, dict[str, Any]] = {
    "model": {"drafter": "mtp"},
    "suffix": {"drafter": "auto", "draft_copy_share": 0},
}


class Reading(enum.Enum):
    """How a pass gets at a layer's offloaded history."""

    RESTORE = enum.auto()  # copy all of it, then attend
    RESTORE_AHEAD = enum.auto()  # the same, but the copying overlaps the layer before
    SERIAL = enum.auto()  # copy a transfer batch, attend to it, and only then copy the next
    PIPELINED = enum.auto()  # the engine's own way: attend to one batch while the next is in flight


@dataclass(frozen=True)
class Mode:
    overrides: Mapping[str, Any]  # of the user's options
    reading: Reading | None = None  # set where the paper's offloading replaces the engine's defaults
    cohorts: bool = False
    repeatable: bool = True  # the paper's widths follow measured times, even for a lone request
    always_drafts: bool = False  # with a model, although its drafter could do with suffixes alone

    @property
    def needs_draft(self) -> bool:
        return self.always_drafts or self.overrides.get("drafter") == "model"

    @property
    def placement(self) -> str:
        return self.overrides.get("draft_placement", "inline")

    def options(self, given: Options) -> Options:
        """With `drafter=mtp`, the checkpoint's head takes the draft model's place."""
        by_head = _BY_HEAD.get(self.overrides.get("drafter"), {}) if given.drafter == "mtp" else {}
        return dataclasses.replace(given, **{**self.overrides, **by_head})


# The paper runs with no prefix cache, so there no two requests share a chunk.
_PAPER = {"prefix_cache": False, "pack_history": False, "proposal_shape": "chain", "draft_placement": "inline"}
_RESIDENT = _PAPER | {"residency": "gpu_first", "host_kv_bytes": 0}
_FIXED = _PAPER | {"residency": "offload", "drafter": "model", "widths": (4,)}
_DYNAMIC = _FIXED | {"widths": PAPER_WIDTHS}

# From the paper's widest chain, each of these adds one of this engine's ways to more tokens for each byte.
_CHAIN = _FIXED | {"widths": (8,)}
_TREE = _CHAIN | {"proposal_shape": "tree"}
_SUFFIX = _TREE | {"drafter": "suffix"}
_SELF = _SUFFIX | {"drafter": "self", "widths": (32,)}
_PACKED = _SELF | {"pack_history": True}

# TriForce (Sun et al., 2024): the draft model sees a window, and the target then an exact tenth of its history.
_TRIFORCE = _SELF | {"draft_window_tokens": 1024, "draft_copy_bits": 16, "draft_copy_share": 0.1, "widths": (16,)}

_PAPERS_MODES = {
    "ar": Mode(_RESIDENT | {"drafter": "none", "widths": (1,)}),
    "sd": Mode(_FIXED | _RESIDENT),
    "sd_dynamic": Mode(_DYNAMIC | _RESIDENT),
    "sd_offload": Mode(_FIXED, Reading.RESTORE_AHEAD),
    "k1": Mode(_FIXED, Reading.RESTORE),
    "k2": Mode(_FIXED, Reading.SERIAL),
    "k3": Mode(_FIXED, Reading.PIPELINED),
    "k4": Mode(_DYNAMIC, Reading.PIPELINED),
    "k5": Mode(_DYNAMIC, Reading.PIPELINED, cohorts=True),
    "serial": Mode(_DYNAMIC | {"draft_placement": "process", "draft_mode": "serial"}, Reading.PIPELINED, cohorts=True),
    "spectre_offload": Mode(_FIXED | {"draft_placement": "remote"}, Reading.RESTORE_AHEAD),
    "shared_gpus": Mode(_DYNAMIC | {"draft_placement": "process"}, Reading.PIPELINED, cohorts=True),
}

MODES = {
    "specstream": Mode({}),
    **{name: dataclasses.replace(mode, repeatable=False) for name, mode in _PAPERS_MODES.items()},
    "chain": Mode(_CHAIN),
    "chain_gpu_first": Mode(_CHAIN | {"residency": "gpu_first"}),
    "triforce": Mode(_TRIFORCE, always_drafts=True),
    "tree": Mode(_TREE),
    "suffix": Mode(_SUFFIX),
    "self": Mode(_SELF),
    "packed": Mode(_PACKED),
    "shared": Mode(_PACKED | {"prefix_cache": True}),
}

# For the key of a plot, so each is clear without the others.
MEANINGS = {
    "specstream": "this engine, as the options say",
    "ar": "no speculation, with all KV on the device",
    "sd": "speculation at width 4, with all KV on the device",
    "sd_dynamic": "speculation at a dynamic width, with all KV on the device",
    "sd_offload": "width 4; a layer's offloaded KV is copied whole, while the layer before computes",
    "k1": "width 4; a layer's offloaded KV is copied whole, and then attended to",
    "k2": "width 4; offloaded KV is attended to in batches, with no copy in flight",
    "k3": "width 4; the next batch of offloaded KV is copied during attention",
    "k4": "dynamic width; the next batch of offloaded KV is copied during attention",
    "k5": "dynamic width; copies overlap attention, and requests share their batches",
    "serial": "offloaded KV; the draft has its own process, and takes turns with the target",
    "spectre_offload": "width 4; offloaded KV is copied a layer ahead, and another server drafts",
    "shared_gpus": "offloaded KV; the draft has its own process, and works during verification",
    "chain": "offloaded KV; the draft model proposes one sequence, at width 8",
    "chain_gpu_first": "one proposed sequence at width 8; KV fills the device before it is offloaded",
    "triforce": "offloaded KV; the target drafts from an exact tenth of it, at width 16, as in TriForce",
    "tree": "offloaded KV; the draft model proposes a tree, at width 8",
    "suffix": "offloaded KV; trees at width 8, which also repeat earlier text",
    "self": "offloaded KV; the target drafts from a compressed copy of it, at width 32",
    "packed": "the target drafts for itself at width 32, and offloaded KV is packed without loss",
    "shared": "self-drafting at width 32 and packed KV; a shared document is copied once for all requests",
    "server": "the server at base_url",
}


def check_modes(names: Sequence[str], given: Options) -> None:
    """Refuses a mode that lacks its draft, and an option that would have no effect."""
    for name in names:
        mode = MODES[name]
        if mode.placement == "remote":
            if given.draft_address is None:
                raise ValueError(f"The mode {name} needs a server that drafts. Set draft_address.")
        elif mode.needs_draft and given.draft_model is None:
            if mode.placement != "inline":
                raise ValueError(f"The mode {name} runs a draft model in its own process. Set draft_model.")
            if given.drafter != "mtp":
                raise ValueError(
                    f"The mode {name} speculates, and so needs a draft. Set draft_model, or drafter=mtp if the "
                    "checkpoint has its own head."
                )
    used = [MODES[name].options(given) for name in names]
    for field in dataclasses.fields(given):
        value = getattr(given, field.name)
        if field.name == "drafter" and value == "mtp" and any(options.wants_mtp_head for options in used):
            continue
        if value != field.default and all(getattr(options, field.name) != value for options in used):
            raise ValueError(
                f"{field.name} would have no effect, since each of the modes ({', '.join(names)}) sets its own. "
                "Leave it out, or add the mode specstream, which follows every option."
            )
