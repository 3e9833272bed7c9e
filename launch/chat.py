"""Talk with a model in the terminal, about files if you like. Ctrl-C stops an answer, and Ctrl-D leaves."""

import contextlib

from absl import flags

from launch import console, documents, flag_sets, terminal
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

_START_OVER = f"Type {terminal.CLEAR} to forget the conversation and keep any documents."


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)
    flag_sets.define_fields(values, SamplingParams, without=["logprobs", "prompt_logprobs"])
    documents.define_flags(values)
    flag_sets.define_template_kwargs(values)


def run(values: flags.FlagValues) -> None:
    options, params = flag_sets.options(values), flag_sets.sampling_params(values)
    template_kwargs = flag_sets.template_kwargs(values)
    opening = documents.Opening(values, params, template_kwargs)
    from specstream_jax.api.llm_engine import LLMEngine

    with contextlib.closing(LLMEngine(options, compiles_ahead=True, before_loading=opening.check)) as llm_engine:
        maker = llm_engine.requests
        # What would fail on every turn fails now, before anything is typed.
        maker.make(maker.encode_chat(opening.ask("Hi"), None, template_kwargs), params)
        opening.read(llm_engine)
        messages: list[documents.Message] = []
        for text in terminal.turns():
            if text.strip() == terminal.CLEAR:
                messages = []
                console.say("[the conversation starts over]")
                continue
            turn = [*messages, {"role": "user", "content": text}] if messages else opening.ask(text)
            llm_engine.engine.reset_stats()
            try:
                request = maker.make(maker.encode_chat(turn, None, template_kwargs), params)
                with contextlib.closing(llm_engine.stream(request)) as deltas:
                    console.write_stream(delta.text for delta in deltas)
            except (ValueError, MemoryError) as error:
                console.say(f"specstream: {error} {_START_OVER}" if messages else f"specstream: {error}")
            except KeyboardInterrupt:
                console.say("\n[stopped; this turn is left out of the conversation]")
            else:
                result = request.result()
                messages = [*turn, {"role": "assistant", "content": result.text}]
                console.say_speed(result, llm_engine.engine.stats())
                if len(request.tokens) >= maker.max_model_len:
                    console.say(f"The conversation has filled all {maker.max_model_len:,} tokens. {_START_OVER}")
