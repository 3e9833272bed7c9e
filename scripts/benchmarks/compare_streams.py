"""Tokens a pass and decoding speed of trained streams, with and without pruning, against plain decoding."""

import argparse
import csv
from typing import Any

from specstream_jax import LLM, Result, SamplingParams


def read_prompts(path: str, count: int) -> list[str]:
    """Evenly spaced, since neighbours in a data set are often alike."""
    with open(path, encoding="utf-8", newline="") as file:
        prompts = list(dict.fromkeys(row[0] for row in list(csv.reader(file))[1:]))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def answer(llm: LLM, prompts: list[str], max_tokens: int) -> list[Result]:
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return llm.chat(conversations, SamplingParams(max_tokens=max_tokens, temperature=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "speculative_streams", "input"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--count", type=int, default=100, help="prompts, from the first column of a CSV file")
    parser.add_argument("--max_tokens", type=int, default=64)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--timed", action="store_true", help="one request at a time, after an untimed one")
    parser.add_argument("--settings", nargs="+", default=["plain", "8,2", "8,1"], help="plain, or width,prune_ratio")
    # A width of 0 lets the controller choose.
    given = parser.parse_args()
    prompts, first, first_speed = read_prompts(given.input, given.count), list[Result](), 0.0
    common: dict[str, Any] = {"speculative_streams": given.speculative_streams, "max_context": 512, "host_kv_bytes": 0}
    for setting in given.settings:
        width, _, ratio = setting.partition(",")
        options = {"widths": int(width) or None, "prune_ratio": float(ratio)} if ratio else {"drafter": "none"}
        with LLM(given.model, dtype=given.dtype, max_num_seqs=1 if given.timed else 8, **common, **options) as llm:
            if given.timed:
                llm.warm_up()
                answer(llm, ["Hi"], 8)
            llm.reset_stats()
            results, passes = answer(llm, prompts, given.max_tokens), llm.stats().accept_length
        seconds = sum(result.total_seconds - result.first_token_seconds for result in results)
        speed = sum(len(result.token_ids) - 1 for result in results) / seconds
        first, first_speed = first or results, first_speed or speed
        same = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(results, first, strict=True))
        timing = f", {speed:.1f} tokens/s, {speed / first_speed:.2f} of the first" * given.timed
        print(f"{setting}: {passes:.2f} tokens a pass{timing}, {same} of {len(first)} as the first", flush=True)
    print(
        *(f"{prompt}\n  {result.text!r}" for prompt, result in list(zip(prompts, first, strict=True))[::25]), sep="\n"
    )


if __name__ == "__main__":
    main()
