"""Compares the modes of a remote draft, one request at a time, and shows where a round's time goes.

    PYTHONPATH=. python scripts/benchmarks/compare_draft_modes.py --model=M --draft_address=PORT --widths=4 --input=FILE

The modes share one engine and take turns on every request. Takes the engine's flags, and prints a Markdown table.
"""

import contextlib
import dataclasses
import sys
from collections import Counter, defaultdict

from absl import flags

from launch import flag_sets
from scripts.benchmarks.compare_widths import read_requests
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.bench.engine_client import warm_up
from specstream_jax.bench.settings import Settings
from specstream_jax.core.options import Options
from specstream_jax.draft_worker.drafters import SerialDrafter, SpectreDrafter
from specstream_jax.drafting.width import Load, Measurement, WidthController

MODES = ("serial", "ordinary", "hybrid")


class Recording(WidthController):
    def __init__(self, width: int, totals: Counter[str]) -> None:
        super().__init__([width])
        self._totals = totals

    def record(self, width: int, load: Load, measurement: Measurement) -> None:
        [(_, path)] = measurement.offers
        self._totals.update(
            rounds=1, tokens=len(path), wait=measurement.draft_seconds, verify=measurement.verify_seconds
        )


def main(arguments: list[str]) -> None:
    values = flags.FlagValues()
    flag_sets.define_fields(values, Options, without=["draft_mode"])
    flag_sets.define_fields(values, Settings, without=_all_but("input", "num_requests", "max_tokens"))
    flag_sets.parse_flags(values, arguments)
    options, settings = flag_sets.options(values), Settings(**flag_sets.given(values, Settings))
    if options.placement != "remote" or len(options.widths or ()) != 1:
        raise ValueError(__doc__)
    requests, totals = read_requests(options, settings, settings.max_tokens), defaultdict(Counter)
    with contextlib.closing(LLMEngine(options)) as llm_engine:
        engine, link = llm_engine.engine, llm_engine.engine.drafter.link
        warm_up(engine, llm_engine.requests, [llm_engine.requests.max_context])
        for index, request in enumerate(requests):
            for mode in MODES[index % len(MODES) :] + MODES[: index % len(MODES)]:
                engine.drafter = SerialDrafter(link) if mode == "serial" else SpectreDrafter(link, mode)
                engine.widths = Recording(options.widths[0], totals[mode])
                engine.reset_stats()
                list(llm_engine.run([llm_engine.requests.make(request.tokens, request.params)]))
                totals[mode].update(link.counts)
    print("| Mode | Tokens/s | Accept length | Waiting for drafts (ms) | Verifying (ms) | Parallel rounds |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for mode, total in totals.items():
        speed = total["tokens"] / (total["wait"] + total["verify"])
        tokens, wait, verify, parallel = (
            total[name] / total["rounds"] for name in ("tokens", "wait", "verify", "parallel_rounds")
        )
        print(f"| {mode} | {speed:.2f} | {tokens:.2f} | {1e3 * wait:.0f} | {1e3 * verify:.0f} | {parallel:.0%} |")
    print(f"\nA draft step took {1e3 * link.step_seconds:.0f} ms at the end.")


def _all_but(*names: str) -> list[str]:
    return [field.name for field in dataclasses.fields(Settings) if field.name not in names]


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ValueError, flags.Error) as error:
        sys.exit(str(error))
