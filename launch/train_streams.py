"""Train speculative streams, which draft with no draft model. The same command resumes an interrupted run."""

from pathlib import Path

from absl import flags

from launch import console, flag_sets
from specstream_jax.core.options import Options
from specstream_jax.files.requests import RequestFile
from specstream_jax.training.columns import Columns
from specstream_jax.training.options import MODEL_OPTIONS, TrainingOptions


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options, only=MODEL_OPTIONS)
    flag_sets.define_fields(values, TrainingOptions)
    flag_sets.define(values, "input", None, "JSON Lines or CSV of prompts, with or without their completions.")
    flag_sets.define(values, "prompt_columns", None, "Those of --input that make the prompt, as in context,question.")
    flag_sets.define(values, "completion_column", None, "With --prompt_columns, the one that holds the completion.")
    flag_sets.define(values, "output", None, "The folder to write, for --speculative_streams.")
    flag_sets.define(values, "chat", False, "Send each prompt as a user's message, through the chat template.", bool)
    flag_sets.define_template_kwargs(values)


def run(values: flags.FlagValues) -> None:
    options, training = flag_sets.options(values), TrainingOptions(**flag_sets.given(values, TrainingOptions))
    if not values.input or not values.output:
        raise ValueError("Give --input and --output.")
    pairs = RequestFile(
        values.input, template_kwargs=flag_sets.template_kwargs(values), prompts_are_messages=values.chat
    )
    columns = Columns(values.prompt_columns.split(",") if values.prompt_columns else (), values.completion_column)
    from specstream_jax.training.trainer import train

    trained = train(options, training, pairs, Path(values.output).expanduser().resolve(), columns)
    console.say(f"Wrote {trained.parameters:,} parameters. To draft with them: --speculative_streams={values.output}")
