"""`specstream train_streams` as a function. It imports JAX only when it is called."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.cuda_notices import import_jax_quietly
from specstream_jax.core.options import Options
from specstream_jax.training.options import MODEL_OPTIONS, TrainingOptions
from specstream_jax.training.outcome import TrainedStreams


def train_streams(
    model: str | os.PathLike[str],
    input: str | os.PathLike[str] | Iterable[str | Mapping[str, Any]],
    output: str | os.PathLike[str],
    *,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    prompt_columns: str | Sequence[str] = (),
    completion_column: str | None = None,
    **options: Any,
) -> TrainedStreams:
    """Trains speculative streams, and writes them to the folder `output`. The same call resumes an interrupted one.

    `input` is a file of JSON Lines or CSV, or a list of prompts or of dicts like that file's lines.
    The options are the flags of `specstream train_streams`: mode, steps, streams, stream_layers, own_completions,
    max_tokens, batch_tokens, learning_rate and seed, and the model's revision, tokenizer, chat_template, dtype,
    max_context, rope_scaling and gpu_memory_utilization.

    The result's losses, accuracy and settings are also kept in the folder, as training.json.
    """
    of_training = [field.name for field in dataclasses.fields(TrainingOptions)]
    checks.known_names("option", options, [*of_training, *MODEL_OPTIONS])
    training = TrainingOptions(**{name: options.pop(name) for name in of_training if name in options})
    checked = Options.from_keywords(model=model, **options)
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise checks.invalid("output", output, "the path of a folder")
    if chat_template_kwargs is not None:
        chat_template_kwargs = checks.json_object("chat_template_kwargs", chat_template_kwargs)
    if isinstance(input, str | os.PathLike):
        path, records = input, None
    elif isinstance(input, Iterable) and not isinstance(input, Mapping | bytes) and not hasattr(input, "columns"):
        path, records = "input", [{"prompt": each} if isinstance(each, str) else each for each in input]
    else:  # A dict or a data frame would give its names as prompts.
        raise checks.invalid("input", input, "a file's path, or a list of prompts or of dicts")

    import_jax_quietly()
    from specstream_jax.files.requests import RequestFile
    from specstream_jax.training.columns import Columns
    from specstream_jax.training.trainer import train

    file = RequestFile(path, template_kwargs=chat_template_kwargs, prompts_are_messages=checks.boolean("chat", chat))
    names = prompt_columns.split(",") if prompt_columns and isinstance(prompt_columns, str) else prompt_columns
    folder = Path(output).expanduser().resolve()
    return train(checked, training, file, folder, Columns(names, completion_column), records)
