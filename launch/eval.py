"""Score a model on GSM8K, LongBench v2 or MRCR. The same command resumes an interrupted run."""

from absl import flags

from launch import console, flag_sets
from specstream_jax.core.options import Options
from specstream_jax.core.text_files import read_text
from specstream_jax.evaluation.datasets import DATASETS


def define_flags(values: flags.FlagValues) -> None:
    lengths = ", ".join(f"{dataset.max_tokens} for {name}" for name, dataset in DATASETS.items())
    flag_sets.define_fields(values, Options)
    flag_sets.define(values, "dataset", None, f"One of {', '.join(DATASETS)}.")
    flag_sets.define(values, "input", None, "The data set's file, or a copy of its repository. By default the hub's.")
    flag_sets.define(values, "output", None, "The file of answers, one JSON line each. If it exists, it is resumed.")
    flag_sets.define(values, "limit", None, "Ask only the first so many questions that fit.", int)
    flag_sets.define(values, "max_tokens", None, f"Most tokens of a reply. By default {lengths}.", int)
    flag_sets.define(
        values, "prompt_template", None, "A file with the prompt's wording, such as LongBench's 0shot.txt."
    )
    flag_sets.define(values, "chat_template_kwargs", None, 'JSON for the template: {"enable_thinking": true}.')


def run(values: flags.FlagValues) -> None:
    options = flag_sets.options(values)
    if values.dataset is None:
        raise ValueError(f"No data set was given. Set --dataset to one of {', '.join(DATASETS)}.")
    if not values.output:
        raise ValueError(f"The answers need a file, so that a run can resume. Add --output={values.dataset}.jsonl.")

    from specstream_jax.evaluation.run import evaluate

    summary = evaluate(
        options,
        values.dataset,
        values.output,
        source=values.input,
        limit=values.limit,
        max_tokens=values.max_tokens,
        prompt_template=None if values.prompt_template is None else read_text(values.prompt_template),
        template_kwargs=flag_sets.template_kwargs(values),
    )
    console.say(f"The answers are in {values.output}.")
    print(summary.describe())
