"""Runs one workload in this process and, streamed, through a server. Exits with 1 if the server is 5% slower."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Callable

from scripts import loopback
from specstream_jax import LLM, SamplingParams

MOST_LOSS = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--max_num_seqs", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48, help="of each prompt, and of each output")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    # With no prefix cache, every repeat does the same work.
    options = {"model": arguments.model, "max_num_seqs": arguments.max_num_seqs, "prefix_cache": False}
    options |= {"max_context": 2 * arguments.tokens, "chunk_tokens": 128}
    settings = {"max_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}
    prompts = [random.Random(seed).choices(range(3, 256), k=arguments.tokens) for seed in range(arguments.requests)]

    async def through(port: int) -> int:
        calls = (loopback.complete(port, {"prompt": prompt, "stream": True, **settings}) for prompt in prompts)
        return sum(len(tokens) for _, tokens in await asyncio.gather(*calls))

    with loopback.serving(options) as port, LLM(**options) as llm:
        ways: dict[str, Callable[[], int]] = {
            "in_process": lambda: sum(
                len(each.token_ids) for each in llm.generate(prompts, SamplingParams(**settings))
            ),
            "server": lambda: asyncio.run(through(port)),
        }
        speeds: dict[str, list[float]] = {name: [] for name in ways}
        for repeat in range(1 + arguments.repeats):  # in turns, so that a drift of the machine hits both
            for name, run in ways.items():
                start = time.perf_counter()
                if run() != arguments.requests * arguments.tokens:
                    sys.exit(f"Some requests failed: {name}.")
                if repeat:  # the first compiles
                    speeds[name].append(round(arguments.requests * arguments.tokens / (time.perf_counter() - start), 1))
    ratio = statistics.median(speeds["server"]) / statistics.median(speeds["in_process"])
    print(json.dumps({"tokens_per_s": speeds, "ratio_of_medians": round(ratio, 3)}))
    return int(ratio < 1 - MOST_LOSS)


if __name__ == "__main__":
    sys.exit(main())
