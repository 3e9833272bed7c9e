"""Compares the decode speed of the width controller with that of each fixed width, one request at a time.

    PYTHONPATH=. python scripts/benchmarks/compare_widths.py --model=M --draft_model=D --input=FILE [--widths=1,2,4]

All contenders share one engine, so the prefix cache spares all but the first the prefill of each prompt. They take
turns on every request, in an order that rotates, so that a drift in the machine's speed falls on all alike. As for
any lone request, the controller starts cold each time and follows the cost table. Takes the engine's flags, and prints
a Markdown table.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence

from absl import flags

from launch import console, flag_sets
from pallas_kernels.runtime import Program
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.bench.engine_client import EngineClient, warm_up
from specstream_jax.bench.load import Exchange, drive
from specstream_jax.bench.report import Run, summarize
from specstream_jax.bench.settings import Settings
from specstream_jax.bench.workloads import load_workload
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.drafting.width import WidthController
from specstream_jax.engine.opening import open_models
from specstream_jax.executor import ProgramSet

DYNAMIC = "dynamic"


@dataclasses.dataclass
class Contender:
    controller: WidthController
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)
    rounds: int = 0

    @property
    def speed(self) -> float:
        return summarize(Run("", 1, self.exchanges, {}))["decode_tokens_per_s"] or 0.0


def read_requests(options: Options, settings: Settings, most_tokens: int | None) -> list[Request]:
    target, _, tokenizer, template = open_models(options)
    context = options.max_context or target.config.context_length
    maker, requests = RequestMaker(target, tokenizer, template, context, context), []
    for line in load_workload(settings, lambda: maker.need_tokenizer("ShareGPT")):
        if most_tokens:
            line.record["max_tokens"] = min(line.record["max_tokens"], most_tokens)
        requests.append(line.request(maker))
    return requests


def compete(llm_engine: LLMEngine, originals: Sequence[Request]) -> dict[str, Contender]:
    engine, widths = llm_engine.engine, llm_engine.plan.widths.resident
    contenders = {str(width): Contender(WidthController([width])) for width in widths}
    contenders[DYNAMIC] = Contender(WidthController(widths))
    names = list(contenders)
    for index, original in enumerate(originals):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            contender, request = contenders[name], llm_engine.requests.make(original.tokens, original.params)
            engine.widths = contender.controller
            contender.exchanges += drive(EngineClient(engine, [request]), [0.0], 1)
            contender.rounds += request.rounds
            if request.error:
                raise request.error
        speeds = ", ".join(f"{name}: {contender.speed:.2f}" for name, contender in contenders.items())
        console.say(f"Tokens/s after {index + 1} of {len(originals)} requests. {speeds}")
    return contenders


def print_table(contenders: dict[str, Contender]) -> None:
    best = max(contender.speed for name, contender in contenders.items() if name != DYNAMIC)
    if not best:
        raise ValueError("No request went past its first token, so nothing was decoded. Raise max_tokens.")
    reference = next(iter(contenders.values())).exchanges
    print("| Width | Decode tokens/s | Of the best fixed | Accept length | Outputs equal to the first row's |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for name, contender in contenders.items():
        speed, exchanges = contender.speed, contender.exchanges
        accept = sum(exchange.output_tokens - 1 for exchange in exchanges) / max(contender.rounds, 1)
        same = sum(own.output == first.output for own, first in zip(exchanges, reference, strict=True))
        print(f"| {name} | {speed:.2f} | {speed / best:.1%} | {accept:.2f} | {same} of {len(exchanges)} |")


def main(arguments: list[str], program_set: ProgramSet | None = None) -> None:
    values = flags.FlagValues()
    flag_sets.define_fields(values, Options)
    flag_sets.define(values, "input", None, "JSON Lines of requests, as for specstream bench.")
    flag_sets.define(values, "num_requests", None, "Use only so many of the first requests.", int)
    flag_sets.define(values, "max_tokens", None, "Cut every request's output to so many tokens.", int)
    if "--help" in arguments or "-h" in arguments:
        return print(f"{__doc__}\n{values.get_help(include_special_flags=False)}")
    flag_sets.parse_flags(values, arguments)
    options = flag_sets.options(values)
    if not options.uses_draft_model or values.input is None:
        raise ValueError("Widths are compared with a draft, on a file of requests. Set --draft_model and --input.")
    settings = Settings(input=values.input, num_requests=values.num_requests, max_tokens=values.max_tokens)
    requests = read_requests(options, settings, values.max_tokens)
    with contextlib.closing(LLMEngine(options, program_set=program_set)) as llm_engine:
        warm_up(llm_engine.engine, llm_engine.requests, [llm_engine.requests.max_context])
        compiled = Program.compiled
        print_table(compete(llm_engine, requests))
        if Program.compiled > compiled:
            print(f"\n{Program.compiled - compiled} programs were compiled inside the timed part.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ValueError, flags.Error) as error:
        sys.exit(str(error))
