"""Starts a server with an empty compilation cache, and counts what it compiles: until /health answers, and in all.

PYTHONPATH=. python scripts/benchmarks/cold_start.py --model=HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import os
import tempfile
import time
from pathlib import Path

from scripts import loopback

PROMPT_TOKENS = (1, 3, 7, 15, 30, 60, 120, 250, 600, 3000)  # the last is offloaded
SETTINGS = ({"temperature": 0}, {"temperature": 1, "top_p": 0.9, "logprobs": 2, "presence_penalty": 1})
OPEN_LIMIT, TOTAL_LIMIT = 20, 40


async def ask_all_sizes(port: int) -> None:
    """Each alone, and then all at once."""
    bodies = []
    for index, length in enumerate(PROMPT_TOKENS):
        prompt = [100 + (index + place) % 50 for place in range(length)]
        bodies.append({"prompt": prompt, "max_tokens": 40, "ignore_eos": True, **SETTINGS[index % 2]})
    answers = [await loopback.complete(port, body) for body in bodies]
    answers += await asyncio.gather(*(loopback.complete(port, body) for body in bodies * 3))
    if any(status != 200 for status, _ in answers):
        raise SystemExit("A request failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    options = {"model": parser.parse_args().model, "residency": "offload"}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        start = time.perf_counter()
        with loopback.serving(options) as port:
            seconds = time.perf_counter() - start
            at_open = len(list(Path(folder).glob("*-cache")))
            asyncio.run(ask_all_sizes(port))
            in_all = len(list(Path(folder).glob("*-cache")))
    print(f"The port opened after {seconds:.1f} s and {at_open} programs (limit {OPEN_LIMIT}).")
    print(f"After requests of all sizes there were {in_all} (limit {TOTAL_LIMIT}).")
    raise SystemExit(at_open > OPEN_LIMIT or in_all > TOTAL_LIMIT)


if __name__ == "__main__":
    main()
