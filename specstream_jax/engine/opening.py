"""Opens the models that options name, and reads no more of them than is needed to check them."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from checkpoints_convert import (
    Checkpoint,
    ModelConfig,
    add_streams,
    arrays_of,
    find_folder,
    gguf,
    open_checkpoint,
    quantise,
    quantised_config,
    read_config,
)
from checkpoints_convert.hub import SIDE_FILES, find_tokenizer
from checkpoints_convert.streams import read_streams_config
from specstream_jax.core.options import Options
from specstream_jax.core.text_files import checksum
from specstream_jax.engine import runtime
from specstream_jax.text import ChatTemplate, Tokenizer, check_draft_tokenizer, load_chat_template, load_tokenizer

Opener = Callable[..., Checkpoint]


class Models(NamedTuple):
    """Opened and checked, with no weights read yet."""

    target: Checkpoint
    draft: Checkpoint | None
    tokenizer: Tokenizer | None
    template: ChatTemplate | None


def open_models(options: Options, opener: Opener = open_checkpoint) -> Models:
    target = opener(options.model, revision=options.revision, rope_scaling=options.rope_scaling)
    draft = None
    tokenizer, template = load_text(options, target.folder)
    if options.speculative_streams:
        _start_jax_before_orbax(options)
        target = add_streams(target, options.speculative_streams, drafts=options.uses_streams)
    target = quantise(target, options.quantization)  # after the streams, which know the plain model
    if options.uses_draft_model:
        draft = opener(options.draft_model, rope_scaling=options.rope_scaling)
        if tokenizer and (draft_tokenizer := load_tokenizer(draft.folder)):
            check_draft_tokenizer(tokenizer, draft_tokenizer)
    return Models(target, draft, tokenizer, template)


def read_configs(options: Options) -> tuple[ModelConfig, ModelConfig | None]:
    """The target's and the draft's, as `open_models` would find them, with no weights downloaded."""
    target = read_config(find_folder(options.model, options.revision, weights=False), options.rope_scaling)
    draft = None
    if options.speculative_streams and options.uses_streams:
        target = dataclasses.replace(target, streams=read_streams_config(options.speculative_streams))
    if options.draft_model and options.uses_draft_model:
        draft = read_config(find_folder(options.draft_model, weights=False), options.rope_scaling)
    return quantised_config(target, options.quantization), draft


def load_text(options: Options, model_folder: Path) -> tuple[Tokenizer | None, ChatTemplate | None]:
    folder = find_tokenizer(options.tokenizer) if options.tokenizer else model_folder
    tokenizer = load_tokenizer(folder)
    if tokenizer is None and (options.tokenizer or options.chat_template):
        raise ValueError(f"{folder} holds no tokenizer. Set tokenizer to a hub name or a folder that has one.")
    if tokenizer is None:
        return None, None
    return tokenizer, load_chat_template(folder, tokenizer, options.chat_template, options.default_chat_template_kwargs)


def model_checksum(options: Options) -> str:
    """A name may come to mean another model. Its small files and a sample of its weights tell, and cost little."""
    checkpoint = open_checkpoint(options.model, options.revision, options.rope_scaling)
    _start_jax_before_orbax(options)
    if options.speculative_streams and read_streams_config(options.speculative_streams).main_rank:
        checkpoint = add_streams(checkpoint, options.speculative_streams)
    folders = [checkpoint.folder, *([find_tokenizer(options.tokenizer)] if options.tokenizer else [])]
    files = [str(file) for folder in folders for pattern in SIDE_FILES for file in sorted(folder.glob(pattern))]
    files += filter(os.path.isfile, [os.path.expanduser(options.chat_template or "")])
    digest = hashlib.sha256(checksum(files).encode())
    digest.update((options.quantization or "").encode())
    if options.default_chat_template_kwargs:
        digest.update(json.dumps(options.default_chat_template_kwargs, sort_keys=True, default=repr).encode())
    for file in filter(gguf.is_gguf, folders):  # it holds its own config and tokenizer
        digest.update(gguf.metadata_digest(file))
    for part in (checkpoint.read_shared(), *map(checkpoint.read_layer, (0, checkpoint.config.layers - 1))):
        for _, tensor in sorted(part.items()):
            for array in arrays_of(tensor):
                digest.update(array.flat[:65536].tobytes())
    return digest.hexdigest()[:16]


def _start_jax_before_orbax(options: Options) -> None:
    """Reading with Orbax would start JAX without the options' limits. A draft's own process sets those later."""
    if options.placement != "process":
        runtime.start_jax(options)
