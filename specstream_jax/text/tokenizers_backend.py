"""tokenizer.json, and vocab.json with merges.txt, through the tokenizers library."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoints_convert.gguf.bpe import QWEN2_WORDS
from specstream_jax.text.added_tokens import AddedToken
from specstream_jax.text.backend import SPACE_MARK
from specstream_jax.text.config import TokenizerConfig
from specstream_jax.text.files import TokenizerFileError, damaged, read_json, read_text, reading

# Qwen3.5 counts combining marks as letters.
_QWEN3_5_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_QWEN_WORDS = {"Qwen2Tokenizer": QWEN2_WORDS, "Qwen3_5Tokenizer": _QWEN3_5_WORDS}


class TokenizersBackend:
    """Encodes with the library. `spec` has the layout of tokenizer.json, which every version of it reads."""

    # As in transformers 5, only the post-processor of a tokenizer.json adds them, whatever the config says.
    add_bos = False
    add_eos = False

    def __init__(self, spec: Mapping[str, Any], path: Path, config: TokenizerConfig) -> None:
        with reading(path):
            vocab = spec["model"]["vocab"]
            self.pieces: Mapping[int, str] = (
                {i: piece for piece, i in vocab.items()}
                if isinstance(vocab, dict)
                else {i: piece for i, (piece, _score) in enumerate(vocab)}
            )
            own = [AddedToken.from_json(entry["id"], entry) for entry in spec.get("added_tokens") or []]
            self.added_tokens: Sequence[AddedToken] = config.resolve_added_tokens(self.pieces, own)
            self.byte_level, self.dummy_prefix = _read_decoder(spec.get("decoder"), path)
            # A fine-tune often saves its trainer's truncation and padding, which must not touch a prompt.
            added = [asdict(token) for token in self.added_tokens]
            self._json = json.dumps({**spec, "added_tokens": added, "truncation": None, "padding": None})
            self._encode = _build_encoder(self._json, self.added_tokens, plain=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode(text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        return self._encode_plain(text, False)

    @cached_property
    def _encode_plain(self) -> Callable[[str, bool], list[int]]:
        # A second instance, since before 1.0 this is a setting that all threads would share.
        return _build_encoder(self._json, self.added_tokens, plain=True)


def read_tokenizer_json(path: Path, config: TokenizerConfig) -> TokenizersBackend:
    return TokenizersBackend(read_json(path), path, config)


def read_vocab_and_merges(path: Path, config: TokenizerConfig) -> TokenizersBackend:
    """These files do not say how a text is split into words, so that follows from the tokenizer's class."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": config.flag("add_prefix_space"), "trim_offsets": False}
    spec: dict[str, Any] = {"version": "1.0", "decoder": {**byte_level, "use_regex": False}}
    if config.tokenizer_class in _QWEN_WORDS:
        # Qwen3.5's config names Qwen2's class, and gives its own pattern beside it.
        pattern = config.settings.get("pretokenize_regex") or _QWEN_WORDS[config.tokenizer_class]
        words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        spec["normalizer"] = {"type": "NFC"}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [words, {**byte_level, "use_regex": False}]}
    elif config.tokenizer_class == "GPT2Tokenizer":
        spec["pre_tokenizer"] = {**byte_level, "use_regex": True}
    else:
        raise TokenizerFileError(
            f"{path} can be read for a tokenizer_class of {', '.join(_QWEN_WORDS)} or GPT2Tokenizer, but "
            f"{config.path} gives {config.tokenizer_class or 'none'}. Add the model's tokenizer.json to the folder."
        )
    vocab = read_json(path)
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": _read_merges(path.with_name("merges.txt"), vocab)}
    backend = TokenizersBackend(spec, path, config)
    backend.add_bos = config.flag("add_bos_token")
    backend.add_eos = config.flag("add_eos_token")
    return backend


def _read_merges(path: Path, vocab: Mapping[str, int]) -> list[list[str]]:
    merges, unmade = [], set(vocab)
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        pair = line.split()
        if not pair or line.startswith("#version:"):
            continue
        if len(pair) != 2 or pair[0] not in vocab or pair[1] not in vocab or pair[0] + pair[1] not in vocab:
            raise damaged(path, f"line {number}, {line[:60]!r}, is not a pair of tokens that vocab.json joins")
        merges.append(pair)
        unmade.discard(pair[0] + pair[1])
    # A file that was cut short would load, and silently give other ids.
    lost = [token for token in unmade if any(token[:i] in vocab and token[i:] in vocab for i in range(1, len(token)))]
    if lost:
        raise damaged(path, f"it is incomplete, as no line makes vocab.json's token {min(lost)!r}")
    return merges


def _build_encoder(spec: str, added_tokens: Sequence[AddedToken], *, plain: bool) -> Callable[[str, bool], list[int]]:
    import tokenizers

    try:
        library: Any = tokenizers.Tokenizer.from_str(spec)
    except Exception as error:
        # The position is one in `spec`, not in the user's file.
        raise ValueError(str(error).partition(" at line ")[0]) from error
    library.encode_special_tokens = plain
    for token in added_tokens:
        # The library numbers added tokens itself, whatever the file says.
        if (actual := library.token_to_id(token.content)) != token.id:
            raise ValueError(f"{token.content!r} is listed with id {token.id}, but the vocabulary puts it at {actual}")
    # Unlike `encode`, this computes no offsets and lets other threads run.
    return lambda text, add: library.encode_batch_fast([text], add_special_tokens=add)[0].ids


def _read_decoder(decoder: Mapping[str, Any] | None, path: Path) -> tuple[bool, bool]:
    """Whether the pieces are byte-level, and whether decoding takes a leading space off."""
    byte_level = dummy_prefix = False
    for step in _steps(decoder):
        match step:
            case {"type": "ByteLevel"}:
                byte_level = True
            case {"type": "Metaspace", "replacement": mark} if mark == SPACE_MARK:
                dummy_prefix = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            case {"type": "Strip", "content": " ", "start": 1, "stop": 0}:
                dummy_prefix = True
            case {"type": "Replace", "pattern": {"String": mark}, "content": " "} if mark == SPACE_MARK:
                pass
            case {"type": "ByteFallback" | "Fuse"}:
                pass
            case _:
                raise TokenizerFileError(
                    f"The decoder {json.dumps(step)} of {path} is not supported. "
                    "Use a byte-level or SentencePiece tokenizer."
                )
    return byte_level, dummy_prefix


def _steps(decoder: Mapping[str, Any] | None) -> Iterator[Any]:
    if decoder and decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _steps(step)
    else:
        yield decoder
