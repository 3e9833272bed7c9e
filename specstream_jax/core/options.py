"""The options of an engine. Keyword arguments, flags and their help all come from here."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from checkpoints_convert import QUANTISATIONS
from specstream_jax.core import checks
from specstream_jax.core.sizes import parse_bytes

MAX_WIDTH = 64
_USUAL_REQUESTS = 64
_DISK_BLOCK_BYTES = 4096
DRAFTERS = ("auto", "none", "model", "mtp", "suffix", "self", "streams")

DraftFunction = Callable[..., Iterable[int]]  # from the tokens so far, and maybe the width, to proposed ones


def _one_of(description: str, *choices: str) -> Any:
    """The first choice is the default. The description names the others."""
    return checks.field(choices[0], description, partial(checks.choice, choices=choices))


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
    draft_model: str | None = checks.field(None, "A small model with the same tokenizer, to draft tokens.", _text)
    speculative_streams: str | None = checks.field(
        None, "The folder from `specstream train_streams`, to draft with no draft model.", _text
    )
    revision: str | None = checks.field(None, "The branch, tag or commit of the model on the hub.", _text)
    tokenizer: str | None = checks.field(
        None, "A hub name, folder or GGUF model whose tokenizer replaces the model's.", _text
    )
    chat_template: str | None = checks.field(None, "A Jinja file, or its text, to replace the model's template.", _text)
    default_chat_template_kwargs: Mapping[str, Any] | None = checks.field(
        None, "JSON: defaults for the chat template's variables.", checks.json_object
    )
    dtype: str = _one_of(
        "bfloat16, float16 or float32, for activations, KV and unquantised weights. auto is the checkpoint's, or "
        "bfloat16 if it is quantised.",
        "auto",
        "bfloat16",
        "float16",
        "float32",
    )
    quantization: str | None = checks.field(
        None, "Quantise the model, but no draft model, as it loads: int4, int8 or fp8.", _quantization
    )
    host_embedding: bool | None = checks.field(
        None,
        "Keep an untied embedding table in host memory. By default on if the GPU is short of room.",
        checks.boolean,
    )
    max_context: int | None = checks.field(
        None, "Longest prompt plus output. By default the checkpoint's.", partial(checks.integer, low=2)
    )
    rope_scaling: Mapping[str, Any] | None = checks.field(
        None, "JSON as in config.json, for the model and any draft model.", checks.json_object
    )
    tensor_parallel: int = checks.field(1, "Number of devices to shard the models across.", _count)
    attention_backend: str = _one_of(
        "pallas, triton or xla. auto is pallas on a GPU and xla on a CPU.", "auto", "pallas", "triton", "xla"
    )
    gpu_memory_utilization: float = checks.field(
        0.9, "Share of each GPU's memory to use.", partial(checks.number, low=0, high=1, above=True)
    )
    max_num_seqs: int | None = checks.field(
        None,
        "Most requests that run at once. By default 64, or fewer to keep a hybrid model's states within a quarter "
        "of device_kv_bytes.",
        _count,
    )
    residency: str = _one_of(
        "gpu_first moves KV to host memory only when the device is full. offload always moves it.",
        "gpu_first",
        "offload",
    )
    tail_tokens: int = checks.field(
        512, "A request's newest tokens, whose KV stays on the device.", partial(checks.integer, low=0)
    )
    chunk_tokens: int = checks.field(2048, "Tokens whose KV is offloaded together; a power of two.", _chunk_tokens)
    device_kv_bytes: int | None = checks.field(
        None, "KV budget on each device, such as 40.5GiB. By default from the free memory.", parse_bytes
    )
    host_kv_bytes: int | None = checks.field(
        None, "KV budget in pinned host memory. By default from the free memory.", parse_bytes
    )
    prefix_cache: bool = checks.field(True, "Reuse the KV of prefixes that other requests computed.", checks.boolean)
    disk_kv_dir: str | None = checks.field(None, "A folder that keeps the prefix cache across restarts.", _folder)
    disk_kv_bytes: int | None = checks.field(
        None,
        "Size limit of disk_kv_dir, for all models together, such as 200GB. By default from the free space.",
        _disk_bytes,
    )
    pack_history: bool | None = checks.field(
        None, "Compress offloaded KV from 16 bits to 12, without loss. By default on for a GPU.", checks.boolean
    )
    drafter: str | DraftFunction = checks.field(  # noqa: RUF009
        "auto",
        "What drafts tokens: none, model (draft_model), mtp (the checkpoint's MTP head), suffix (lookup in the text, "
        "plus any draft_model), self (the model on a small copy of its offloaded KV) or streams "
        "(speculative_streams). auto is streams if given, else suffix with model or mtp, and self when it is faster.",
        _drafter,
    )
    draft_copy_share: float | None = checks.field(
        None,
        "Size limit of self-drafting's copy, as a share of the offloaded KV: about 0.29 holds it all, and 0 turns "
        "self-drafting off. By default the fastest.",
        partial(checks.number, low=0, high=1),
    )
    draft_copy_bits: int = checks.field(4, "Bits per value in self-drafting's copy: 4, or 16 for exact.", _copy_bits)
    proposal_shape: str = _one_of(
        "Whether a draft model or MTP head drafts a chain (one sequence) or a tree. auto is the faster; only an "
        "inline draft can make trees.",
        "auto",
        "chain",
        "tree",
    )
    prune_ratio: float = checks.field(
        2.0,
        "Tokens that speculative streams draft per token verified; at most the number of streams plus 1.",
        partial(checks.number, low=1, high=8),
    )
    widths: Sequence[int] | None = checks.field(
        None,
        "The widths that a round may choose from. A width is the number of draft tokens plus 1. By default "
        "1,2,4,6,8, and up to 16 for speculative streams or 64 for self-drafting.",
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
        "Where the draft model runs: inline (this process), process (its own, on the same GPUs) or remote. auto is "
        "remote with a draft_address, else inline.",
        "auto",
        "inline",
        "process",
        "remote",
    )
    draft_mode: str = _one_of(
        "How a draft in another process works ahead. serial does not. After a wrong guess, ordinary waits for new "
        "drafts, parallel goes on without them, and hybrid chooses each round.",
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
        None, "TPCs (pairs of SMs) of each GPU for the draft's process. By default 63% of them.", _count
    )
    draft_libsmctrl: str | None = checks.field(
        None, "Path of libsmctrl.so, to pin the draft's process to its TPCs.", _text
    )
    draft_profile: str | None = checks.field(
        None, "The file from `specstream calibrate`, for the draft's process.", _text
    )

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
