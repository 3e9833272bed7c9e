"""Continue a prompt, answer a question about files, or answer a file of requests."""

import contextlib
import functools
from pathlib import Path

from absl import flags

from launch import console, documents, flag_sets
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.core.text_files import read_text
from specstream_jax.files.requests import RequestFile
from specstream_jax.files.resuming import open_results


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, SamplingParams)
    flag_sets.define(values, "prompt", None, "The text to continue, or the question about --document.")
    flag_sets.define(values, "prompt_file", None, "A file that holds the text to continue.")
    flag_sets.define(values, "chat", False, "Send the prompt as a user's message, through the chat template.", bool)
    documents.define_flags(values)
    flag_sets.define_template_kwargs(values)
    flag_sets.define(values, "input", None, "JSON Lines of requests: a prompt and sampling fields, or OpenAI's batch.")
    flag_sets.define(values, "output", None, "For the results of --input, one JSON line each. A run resumes there.")


def run(values: flags.FlagValues) -> int:
    options, params = flag_sets.options(values), flag_sets.sampling_params(values)
    template_kwargs = flag_sets.template_kwargs(values)
    chat = bool(values.chat or values.document or values.system)
    if values.input is not None and (values.document or values.system):
        raise ValueError("--document and --system go with --prompt. With --input, put their text in each request.")
    if values.document and values.prompt is None and values.prompt_file is None:
        raise ValueError("--document needs a question. Add --prompt, or use `specstream chat`.")
    if sum(source is not None for source in (values.prompt, values.prompt_file, values.input)) != 1:
        raise ValueError("Give exactly one of --prompt, --prompt_file and --input.")
    if (values.input is None) != (values.output is None):
        raise ValueError("--input and --output go together. A single prompt's text goes to stdout.")
    if values.input is not None:
        requests = RequestFile(Path(values.input).expanduser(), params, template_kwargs, values.chat)
        return _answer_file(options, requests, Path(values.output).expanduser())
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(params, name) is not None:
            raise ValueError(f"--{name} has nowhere to go beside streamed text. Use --input and --output.")
    if template_kwargs and not chat:
        raise ValueError("--chat_template_kwargs needs the chat template. Add --chat.")
    prompt = values.prompt if values.prompt is not None else read_text(values.prompt_file)
    if not prompt:
        raise ValueError("The prompt is empty. Give at least one token.")
    opening = documents.Opening(values, params, template_kwargs)

    from specstream_jax.api.llm_engine import LLMEngine

    check = functools.partial(opening.check, question=prompt)
    with contextlib.closing(LLMEngine(options, before_loading=check)) as llm_engine:
        maker = llm_engine.requests
        truncated = params.truncate_prompt_tokens is not None
        ids: list[int]
        if chat:
            ids = maker.encode_chat(opening.ask(prompt), None, template_kwargs, truncated=truncated)
        else:
            ids = maker.encode(prompt, truncated=truncated)
        maker.make_choices(ids, params, count=1)  # bad settings are refused before the long read
        opening.read(llm_engine)
        for choice in range(params.n):
            [request] = maker.make_choices(ids, params.for_choice(choice), count=1)
            console.write_stream(delta.text for delta in llm_engine.stream(request))
            console.say_speed(request.result(), llm_engine.engine.stats())
    return 0


def _answer_file(options: Options, requests: RequestFile, output: Path) -> int:
    with contextlib.closing(open_results(output, requests)) as results:
        from specstream_jax.files.answering import answer_file

        if work := answer_file(options, requests, results):
            stats, seconds = work
            speed = f"{stats.output_tokens / seconds:.1f} tokens/s; {console.describe_rounds(stats)}"
            console.say(f"[{results.written - results.failed} answered; {speed}]")
    if results.failed:
        count = f"{results.failed} of {results.written}"
        console.say(f"specstream: {count} requests failed; see {output}. The first: {results.first_error}")
    return int(bool(results.failed))
