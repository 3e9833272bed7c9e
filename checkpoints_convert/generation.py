"""What a checkpoint says about generating: where to stop, how to sample, and what never to say."""

from pathlib import Path
from typing import Any

from checkpoints_convert.settings import Settings, is_number

GENERATION_FILE = "generation_config.json"

# Settings that change the output and are not implemented, each with the value at which it does nothing.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "length_penalty": 1,
    "max_length": 20,  # transformers' own default, which its older releases wrote into every file
    "max_new_tokens": None,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def read_generation_settings(folder: Path, config: Settings) -> Settings:
    """Models from before generation_config.json have these settings in config.json."""
    path = folder / GENERATION_FILE
    return Settings.read(path) if path.exists() else config


def stop_token_ids(settings: Settings) -> frozenset[int]:
    value = settings.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not _are_ids(ids):
        raise settings.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(int(token) for token in ids if token >= 0)  # Some configs write -1 for "none".


def stop_strings(settings: Settings) -> tuple[str, ...]:
    value = settings.get("stop_strings", [])
    strings = value if isinstance(value, list) else [value]
    if not all(isinstance(string, str) and string for string in strings):
        raise settings.invalid("stop_strings", "a string or a list of strings, none of them empty")
    return tuple(strings)


def sampling_defaults(settings: Settings) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        if (value := settings.get(key)) is None:
            continue
        if not is_number(value):
            raise settings.invalid(key, "a number")
        defaults[key] = int(value) if key == "top_k" else float(value)
    if not settings.flag("do_sample", True):
        defaults["temperature"] = 0.0
    return defaults


def suppressed_token_ids(settings: Settings, vocab_size: int) -> frozenset[int]:
    suppressed = settings.get("suppress_tokens", [])
    if not _are_ids(suppressed):
        raise settings.invalid("suppress_tokens", "a list of token ids")
    bad_tokens = {word[0] for word in _bad_words(settings) if len(word) == 1}
    bad_tokens -= stop_token_ids(settings)  # transformers lets no bad word keep a reply from ending
    return frozenset(int(token) for token in bad_tokens.union(suppressed) if 0 <= token < vocab_size)


def longer_bad_words(settings: Settings, vocab_size: int) -> tuple[tuple[int, ...], ...]:
    words = (tuple(map(int, word)) for word in _bad_words(settings) if len(word) > 1)
    return tuple(word for word in words if 0 <= min(word) <= max(word) < vocab_size)


def ignored_settings(settings: Settings) -> list[str]:
    """The keys that would change the output, and are not obeyed."""
    return [key for key, neutral in _NOT_IMPLEMENTED.items() if settings.get(key, neutral) != neutral]


def _bad_words(settings: Settings) -> list[list[int]]:
    words = settings.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(map(_are_ids, words)):
        raise settings.invalid("bad_words_ids", "a list of lists of token ids")
    return words


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(is_number(token) and token == int(token) for token in value)
