"""The options of an engine. Keyword arguments, flags and their help all come from here."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.sizes import parse_bytes

MAX_WIDTH = 64
_USUAL_REQUESTS = 64
_DISK_BLOCK_BYTES = 4096
DRAFTERS = ("auto", "none", "model", "mtp", "suffix", "self", "streams")
QUANTISATIONS = ("int4", "int8", "fp8")

DraftFunction = Callable[..., Iterable[int]]  # from the tokens so far, and maybe the width, to proposed ones


def _one_of(description: str, *choices: str) -> Any:
    return checks.field(
        choices[0], f"{description} One of {', '.join(choices)}.", partial(checks.choice, choices=choices)
    )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise checks.invalid(name, value, "a name or a path")
    return os.fspath(value)


def _folder(name: str, value: Any) -> str:
    """Absolute, so that it is the same folder after a change of directory."""
    path = _text(name, value)
    if "://" in path or "\0" in path:
        raise checks.invalid(name, value, "the path of a folder on this machine")
    return os.path.abspath(os.path.expanduser(path))


def _disk_bytes(name: str, value: Any) -> int:
    """A 0 that meant "no cap", or a 100 that meant gigabytes, would evict all that the folder holds."""
    size = parse_bytes(name, value)
    if size < _DISK_BLOCK_BYTES:
        raise checks.invalid(name, value, "a size of at least 4KiB, such as 100GB")
    return size


def _count(name: str, value: Any) -> int:
    return checks.integer(name, value, 1)


def _chunk_tokens(name: str, value: Any) -> int:
    if checks.integer(name, value, 16).bit_count() != 1:
        raise checks.invalid(name, value, "a power of two, such as 2048")
    return int(value)


def _drafter(name: str, value: Any) -> str | DraftFunction:
    return value if callable(value) else checks.choice(name, value, DRAFTERS)


def _quantization(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in QUANTISATIONS:
        wrong = checks.invalid(name, value, f"one of {', '.join(QUANTISATIONS)}")
        raise ValueError(f"{wrong} A checkpoint that is already quantised needs no option.")
    return value


def _widths(name: str, value: Any) -> tuple[int, ...]:
    widths = value if isinstance(value, list | tuple | range) and value else [value]
    return tuple(sorted({checks.integer(f"Each of {name}", width, 1, MAX_WIDTH) for width in widths}))


def _copy_bits(name: str, value: Any) -> int:
    if checks.integer(name, value, 1) not in (4, 16):
        raise ValueError(f"{name} must be 4 or 16, not {value}.")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str = checks.field(None, "A hub name, a Hugging Face folder, a GGUF model or a converted checkpoint.", _text)
    draft_model: str | None = checks.field(None, "A small model with the same tokenizer, to propose tokens.", _text)
    speculative_streams: str | None = checks.field(
        None, "The folder that `specstream train_streams` wrote for this model, to draft with no draft model.", _text
    )
    revision: str | None = checks.field(None, "The branch, tag or commit of the model on the hub.", _text)
    tokenizer: str | None = checks.field(
        None, "A hub name, folder or GGUF model whose tokenizer replaces the model's.", _text
    )
    chat_template: str | None = checks.field(None, "A Jinja file, or its text, to replace the model's template.", _text)
    default_chat_template_kwargs: Mapping[str, Any] | None = checks.field(
        None, "JSON: the chat template's variables, where a request does not set them.", checks.json_object
    )
    dtype: str = _one_of(
        "Of activations, KV and weights that are not quantised; auto is the checkpoint's, or bfloat16 if it is "
        "quantised.",
        "auto",
        "bfloat16",
        "float16",
        "float32",
    )
    quantization: str | None = checks.field(
        None, "Quantise a plain model as it loads: int4, int8 or fp8. A draft model stays as it is.", _quantization
    )
    host_embedding: bool | None = checks.field(
        None,
        "Keep the embedding table in host memory, unless it is also the head. By default where a GPU is short of room.",
        checks.boolean,
    )
    max_context: int | None = checks.field(
        None, "Longest prompt plus output. By default the checkpoint's.", partial(checks.integer, low=2)
    )
    rope_scaling: Mapping[str, Any] | None = checks.field(
        None, "Hugging Face's JSON, for target and draft.", checks.json_object
    )
    tensor_parallel: int = checks.field(1, "Devices that share the models, each with its own heads.", _count)
    attention_backend: str = _one_of("auto is pallas on a GPU and xla on a CPU.", "auto", "pallas", "triton", "xla")
    gpu_memory_utilization: float = checks.field(
        0.9, "Share of each GPU's memory to use.", partial(checks.number, low=0, high=1, above=True)
    )
    max_num_seqs: int | None = checks.field(
        None,
        "Most requests that run at once. By default 64, or fewer where a hybrid model's states would take over a "
        "quarter of the device's KV budget.",
        _count,
    )
    residency: str = _one_of("Offload history only under pressure, or all but the tail.", "gpu_first", "offload")
    tail_tokens: int = checks.field(512, "Newest tokens, which stay on the device.", partial(checks.integer, low=0))
    chunk_tokens: int = checks.field(2048, "Tokens that are offloaded together; a power of two.", _chunk_tokens)
    device_kv_bytes: int | None = checks.field(
        None, "KV budget on each device, such as 40.5GiB. By default from the free memory.", parse_bytes
    )
    host_kv_bytes: int | None = checks.field(
        None, "KV budget in pinned host memory. By default from the free memory.", parse_bytes
    )
    prefix_cache: bool = checks.field(True, "Reuse the KV of prefixes that other requests computed.", checks.boolean)
    disk_kv_dir: str | None = checks.field(
        None, "A folder that keeps the prefix cache from one run to the next. By default nothing is written.", _folder
    )
    disk_kv_bytes: int | None = checks.field(
        None,
        "Most that the KV of all models may take in that folder, such as 200GB. By default what leaves the disk a "
        "safe margin.",
        _disk_bytes,
    )
    pack_history: bool | None = checks.field(
        None, "Store and move offloaded history at 12 bits for 16, without loss. By default on a GPU.", checks.boolean
    )
    drafter: str | DraftFunction = checks.field(  # noqa: RUF009
        "auto",
        "Who proposes tokens: none; the draft model; mtp, the checkpoint's own head; suffix, which copies from the "
        "text, with any draft model; self, the target on a small copy of its offloaded history; streams, from "
        "speculative_streams; or auto, which is streams if there are any, and else suffix with the draft model or the "
        "head, and self where that is faster.",
        _drafter,
    )
    draft_copy_share: float | None = checks.field(
        None,
        "Most that self-drafting's copy may take, as a share of the offloaded history's bytes. All of it takes "
        "about 0.29, and 0 turns self-drafting off. By default what gives the most tokens a second.",
        partial(checks.number, low=0, high=1),
    )
    draft_copy_bits: int = checks.field(4, "Of each value in that copy: 4, or 16 to keep it exact.", _copy_bits)
    proposal_shape: str = _one_of(
        "Of a draft model's or MTP head's proposals; auto is a tree if it is inline, or a chain where that is faster.",
        "auto",
        "chain",
        "tree",
    )
    prune_ratio: float = checks.field(
        2.0,
        "Tokens that speculative streams draft for each that is verified, at most their number plus 1. An early exit "
        "drops the rest.",
        partial(checks.number, low=1, high=8),
    )
    widths: Sequence[int] | None = checks.field(
        None,
        "Tokens verified in a round, the last committed one included. One value fixes it. By default 1,2,4,6,8, "
        "up to 16 for streams and up to 64 for self-drafting.",
        _widths,
    )
    draft_prompt_ratio: float = checks.field(
        1.0,
        "Share of a prompt that the draft model reads, half from each end.",
        partial(checks.number, low=0, high=1, above=True),
    )
    draft_window_tokens: int | None = checks.field(
        None,
        "Most tokens of a request that a draft model or MTP head sees: the first few and the newest. By default "
        "all that fit.",
        partial(checks.integer, low=64),
    )
    draft_placement: str = _one_of(
        "Where the draft runs; auto is remote if there is a draft_address, else inline.",
        "auto",
        "inline",
        "process",
        "remote",
    )
    draft_mode: str = _one_of(
        "How a draft in another process overlaps verification; serial is not at all.",
        "hybrid",
        "ordinary",
        "parallel",
        "serial",
    )
    draft_address: str | None = checks.field(None, "HOST:PORT of a server that was given draft_listen.", _text)
    draft_key: str | None = checks.field(
        None, "A secret file, the same on both sides, that encrypts remote drafting.", _text
    )
    draft_timeout: float = checks.field(
        5.0, "Seconds to wait for a draft in another process.", partial(checks.number, low=0, high=3600, above=True)
    )
    draft_tpcs: int | None = checks.field(
        None, "TPCs of each GPU that the draft's process may use. By default 63%.", _count
    )
    draft_libsmctrl: str | None = checks.field(None, "Your libsmctrl.so, to make draft_tpcs a true mask.", _text)
    draft_profile: str | None = checks.field(None, "What `specstream calibrate` wrote for the draft's process.", _text)

    def __post_init__(self) -> None:
        checks.check_fields(self)
        if self.model is None:
            raise ValueError("No model was given. Set model to a hub name, such as Qwen/Qwen3-8B, or to a folder.")
        if self.disk_kv_dir and not self.prefix_cache:
            raise ValueError(
                "disk_kv_dir keeps the prefix cache on disk, and prefix_cache is off. Leave out one of them."
            )
        if self.disk_kv_bytes and not self.disk_kv_dir:
            raise ValueError("disk_kv_bytes caps a folder, and none was given. Set disk_kv_dir.")
        if self.draft_placement == "remote" and self.draft_address is None:
            raise ValueError("draft_placement=remote needs a server to draft. Set draft_address.")
        if self.placement != "remote" and self.draft_model is None:
            if self.drafter == "model":
                raise ValueError("drafter=model needs a draft. Set draft_model, or leave drafter out.")
            if self.placement == "process":
                raise ValueError("draft_placement=process needs a draft. Set draft_model.")
        if self.drafter == "streams" and self.speculative_streams is None:
            raise ValueError("drafter=streams needs trained streams. Set speculative_streams, or leave drafter out.")
        if self.drafter == "mtp" and (self.draft_model or self.draft_address):
            raise ValueError(
                "drafter=mtp drafts with the checkpoint's head in place of a draft. Leave out one of them."
            )
        if self.drafter == "self" and self.draft_copy_share == 0:
            raise ValueError(
                "drafter=self drafts from a copy of the history, and draft_copy_share=0 allows none. "
                "Leave out one of them."
            )
        if self.uses_streams and (self.draft_model or self.draft_address):
            raise ValueError("Speculative streams draft in place of a draft model. Leave out one of them.")
        if self.uses_streams and self.proposal_shape == "chain":
            raise ValueError("Speculative streams propose trees. Leave out proposal_shape.")
        if callable(self.drafter) and self.draft_model is not None:
            raise ValueError("A drafter function takes the place of draft_model. Leave out one of them.")
        if self.placement != "inline" and (self.drafter not in ("auto", "model") or self.proposal_shape == "tree"):
            raise ValueError(
                f"A draft whose placement is {self.placement} proposes its own chains and nothing else. Leave out "
                "drafter and proposal_shape, or use draft_placement=inline."
            )
        if self.placement == "process" and self.draft_mode == "parallel":
            raise ValueError("draft_mode=parallel needs a draft with its own devices. Use draft_placement=remote.")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        checks.known_names("option", keywords, [field.name for field in dataclasses.fields(cls)])
        return cls(**keywords)

    @property
    def placement(self) -> str:
        if self.drafter == "none":
            return "inline"
        if self.draft_placement == "auto":
            return "remote" if self.draft_address else "inline"
        return self.draft_placement

    @property
    def most_requests(self) -> int:
        """That may run at once. The memory plan may allow fewer."""
        return self.max_num_seqs or _USUAL_REQUESTS

    @property
    def uses_streams(self) -> bool:
        """To draft. Streams that fine-tuned the model change it under every drafter."""
        return self.speculative_streams is not None and self.drafter in ("auto", "streams")

    @property
    def uses_draft_model(self) -> bool:
        """On this machine."""
        return self.draft_model is not None and self.drafter != "none" and self.placement != "remote"

    @property
    def wants_mtp_head(self) -> bool:
        """If the checkpoint has one."""
        has_another = self.draft_model is not None or self.draft_address is not None or self.uses_streams
        return self.drafter in ("auto", "mtp", "self") and not has_another

    def dtype_for(self, stored: str, quantised: bool = False) -> str:
        """AWQ and GPTQ configs say float16 whatever the model was trained in. That can overflow, and packs badly."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if quantised else stored

    def idle_draft_options(self) -> list[str]:
        """Those that are set, but belong to another placement."""
        shared = ["draft_mode", "draft_timeout"]
        used = {
            "process": [*shared, "draft_tpcs", "draft_libsmctrl", "draft_profile"],
            "remote": [*shared, "draft_address"],
        }
        idle = {*used["process"], *used["remote"]} - set(used.get(self.placement, ()))
        idle |= {"draft_model", "draft_window_tokens"} if self.placement == "remote" else set()
        return [
            field.name
            for field in dataclasses.fields(self)
            if field.name in idle and getattr(self, field.name) != field.default
        ]
