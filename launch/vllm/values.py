"""The values of vLLM's flags that need more than another name."""

import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any

from checkpoints_convert import QUANTISATIONS
from launch.vllm.rules import NoEffect, Outcome
from specstream_jax.core import checks
from specstream_jax.core.options import MAX_WIDTH
from specstream_jax.core.sampling_params import NEUTRAL_SAMPLING

_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|\d+", re.IGNORECASE)
_STORED_FORMATS = ("awq", "gptq", "auto_awq", "auto_gptq", "auto_round", "compressed_tensors", "moe_wna16", "gguf")
_OUR_BACKENDS = ("auto", "pallas", "triton", "xla")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_USUAL_WIDTHS = (1, 2, 4, 6, 8, 16, 32)
_DRAFTERS = {"mtp": "mtp", "ngram": "suffix", "ngram_gpu": "suffix", "suffix": "suffix", "draft_model": "model"}
_SPECULATION_KEYS = ("method", "model", "num_speculative_tokens")
# No draft changes an answer, and these only tune how vLLM makes one.
_SPECULATION_TUNING = re.compile(r"prompt_lookup_|suffix_decoding_|disable_|draft_tensor_|enforce_eager|max_model_len")


def count(text: str) -> int:
    """32k is 32,000 and 32K is 32,768."""
    match = _COUNT.fullmatch(text.strip())
    if not match:
        raise checks.invalid("it", text, "a whole number, such as 32768, 32K or 32k")
    if not match[2]:
        return int(match[0])
    base = 1024 if match[2].isupper() else 1000
    return int(Decimal(match[1]) * base ** " kmgt".index(match[2].lower()))


def max_model_len(text: str) -> Outcome:
    if text in ("auto", "-1"):
        return NoEffect("by default the context is the longest that fits")
    return {"max_context": count(text)}


def quantization(text: str) -> Outcome:
    method = text.lower().replace("-", "_").removesuffix("_marlin")
    if method in QUANTISATIONS:
        return {"quantization": method}
    if method in (*_STORED_FORMATS, "marlin", "none"):
        return NoEffect("the checkpoint says how it is quantised")
    raise ValueError(
        f"{text} is not read here. Use an AWQ, GPTQ, FP8 or GGUF release, or the plain one with "
        f"{' or '.join(QUANTISATIONS)}."
    )


def attention_backend(text: str) -> Outcome:
    if text in _OUR_BACKENDS:
        return {"attention_backend": text}
    if text.isupper() or text.startswith(("flash", "triton_")):
        return NoEffect("the kernels are SpecStream's own")
    raise checks.invalid("it", text, f"one of {', '.join(_OUR_BACKENDS)}")


def generation_config(text: str) -> Outcome:
    if text == "auto":
        return NoEffect("the model's generation_config.json is read by default")
    if text == "vllm":
        return {"default_sampling": NEUTRAL_SAMPLING}
    raise ValueError("no other folder is read. Give its values in --override-generation-config.")


def override_generation_config(text: str) -> Outcome:
    given = checks.json_object("it", text)
    _refuse_other_keys(given, NEUTRAL_SAMPLING, "Send the others in each request")
    return {"default_sampling": given}


def hf_overrides(text: str) -> Outcome:
    given = checks.json_object("it", text)
    inner = checks.json_object("text_config", given.pop("text_config", {}))
    given |= inner
    _refuse_other_keys(given, _ROPE_KEYS, "Change the others in a copy of config.json")
    if len(given) > 1 or None in given.values():
        raise ValueError("give one of rope_scaling and rope_parameters, as a JSON object.")
    return {"rope_scaling": next(iter(given.values()))} if given else NoEffect("it is empty")


def speculative_config(text: str) -> Outcome:
    given = {key: value for key, value in checks.json_object("it", text).items() if value is not None}
    keys = (key for key in given if not _SPECULATION_TUNING.match(key))
    _refuse_other_keys(keys, _SPECULATION_KEYS, "Leave out the others")
    ours = _drafter(given.get("method"), given.get("model"))
    if "num_speculative_tokens" in given:
        ours["widths"] = widths(given["num_speculative_tokens"])
    return ours


def speculative_model(text: str) -> Outcome:
    return _drafter(None, text)


def widths(tokens: Any) -> str:
    """As a most: the engine verifies fewer where that is faster. A width also counts the last committed token."""
    tokens = count(tokens) if isinstance(tokens, str) else tokens
    widest = checks.integer("num_speculative_tokens", tokens, 1, MAX_WIDTH - 1) + 1
    return ",".join(str(width) for width in (*(each for each in _USUAL_WIDTHS if each < widest), widest))


def _drafter(method: Any, model: Any) -> dict[str, Any]:
    if method is None:
        method = "ngram" if model in ("ngram", "[ngram]") else "draft_model" if model else "mtp"
    drafter = "mtp" if str(method).endswith("_mtp") else _DRAFTERS.get(str(method))
    if drafter is None:
        raise ValueError(f"there is no {method} here. Use mtp, ngram, suffix or draft_model, or leave the flag out.")
    if drafter != "model":
        return {"drafter": drafter}
    if not isinstance(model, str):
        raise ValueError("the method draft_model needs a model.")
    return {"draft_model": model}


def _refuse_other_keys(keys: Iterable[str], known: Collection[str], remedy: str) -> None:
    if others := [key for key in keys if key not in known]:
        raise ValueError(f"it can set {', '.join(known)}, but not {', '.join(others)}. {remedy}.")
