"""Continue a prompt, or answer a file of requests."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from launch import console, flag_sets
from specstream_jax.files.requests import RequestFile
from specstream_jax.files.text import read_text
from specstream_jax.options import Options
from specstream_jax.progress import report_progress
from specstream_jax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from specstream_jax.engine.request import Request
    from specstream_jax.pipeline import Pipeline


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, SamplingParams)
    flag_sets.define(values, "prompt", None, "The text to continue.")
    flag_sets.define(values, "prompt_file", None, "A file that holds the text to continue.")
    flag_sets.define(values, "chat", False, "Send the prompt as a user's message, through the chat template.", bool)
    flag_sets.define_template_kwargs(values)
    flag_sets.define(values, "input", None, "JSON Lines of prompt, prompt_ids or messages, id and sampling fields.")
    flag_sets.define(values, "output", None, "A new file for the results of --input, one JSON line each.")


def run(values: flags.FlagValues) -> int:
    options, params = flag_sets.options(values), flag_sets.sampling_params(values)
    template_kwargs = flag_sets.template_kwargs(values)
    if sum(source is not None for source in (values.prompt, values.prompt_file, values.input)) != 1:
        raise ValueError("Give exactly one of --prompt, --prompt_file and --input.")
    if (values.input is None) != (values.output is None):
        raise ValueError("--input and --output go together. A single prompt's text goes to stdout.")
    if values.input is not None:
        return _answer_file(
            options, RequestFile(values.input, params, template_kwargs, values.chat), Path(values.output)
        )
    if params.logprobs is not None:
        raise ValueError("--logprobs has nowhere to go beside streamed text. Use --input and --output.")
    if template_kwargs and not values.chat:
        raise ValueError("--chat_template_kwargs needs the chat template. Add --chat.")
    prompt = values.prompt if values.prompt is not None else read_text(values.prompt_file)
    if not prompt:
        raise ValueError("The prompt is empty. Give at least one token.")

    with contextlib.closing(_load(options)) as pipeline:
        maker, message = pipeline.requests, [{"role": "user", "content": prompt}]
        ids = maker.encode_chat(message, None, template_kwargs) if values.chat else maker.encode(prompt)
        request = maker.make(ids, params)
        console.write_stream(delta.text for delta in pipeline.stream(request))
        console.say_speed(request.result(), pipeline.engine.stats())
    return 0


def _load(options: Options) -> "Pipeline":
    from specstream_jax.pipeline import Pipeline

    return Pipeline(options)


def _answer_file(options: Options, lines: RequestFile, output: Path) -> int:
    """Writes each result as it ends, and goes on past a bad line."""
    if output.is_dir() or (output.is_file() and output.stat().st_size):
        raise ValueError(f"{output} exists. Choose another --output, or delete it.")
    total, ids, failures = lines.count(), {}, []  # type: ignore[var-annotated]
    with output.open("w", encoding="utf-8") as results, contextlib.closing(_load(options)) as pipeline:
        written, start = 0, time.perf_counter()

        def write(line_id: Any, fields: dict[str, Any]) -> None:
            nonlocal written
            if "error" in fields:
                failures.append(fields["error"])
            print(json.dumps({"id": line_id} | fields), file=results, flush=True)
            written += 1
            report_progress("Answering", written, total, "request")

        def requests() -> Iterator["Request"]:
            for line in lines:
                try:
                    request = line.request(pipeline.requests)
                except ValueError as error:
                    write(line.id, {"error": str(error)})
                else:
                    ids[request] = line.id
                    yield request

        for request in pipeline.run(requests()):
            write(ids.pop(request), _fields(request))
        stats = pipeline.engine.stats()
    speed = stats.output_tokens / (time.perf_counter() - start)
    console.say(f"[{written - len(failures)} answered; {speed:.1f} tokens/s; {console.describe_rounds(stats)}]")
    if failures:
        console.say(f"specstream: {len(failures)} of {total} requests failed; see {output}. The first: {failures[0]}")
    return int(bool(failures))


def _fields(request: "Request") -> dict[str, Any]:
    if request.error:
        return {"error": str(request.error)}
    result = vars(request.result())
    names = ("text", "token_ids", "finish_reason", "seed", "logprobs", "top_logprobs")
    return {name: result[name] for name in names if result[name] is not None}
