"""Counts how often rounding makes the default engine leave plain decoding's greedy tokens, and by how close a tie.

    PYTHONPATH=. python scripts/benchmarks/near_ties.py --model=MODEL --input=REQUESTS.jsonl

After each difference it goes on from plain decoding's token, so that every position is compared.
"""

import argparse
from collections.abc import Iterator

from specstream_jax import LLM, SamplingParams
from specstream_jax.files.requests import RequestFile


def gaps(llm: LLM, prompt: list[int], expected: list[int], top: list[list[tuple[int, float]]]) -> Iterator[float]:
    """For each difference, how much less likely plain decoding found the other token, in nats."""
    done = 0
    while done < len(expected):
        params = SamplingParams(max_tokens=len(expected) - done, temperature=0, ignore_eos=True)
        for delta in llm.stream(prompt + expected[:done], params):
            same = [token == wanted for token, wanted in zip(delta.token_ids, expected[done:], strict=False)]
            if all(same):
                done += len(same)
                continue
            place = done + same.index(False)
            logprobs = dict(top[place])
            yield logprobs[expected[place]] - logprobs.get(delta.token_ids[place - done], float("-inf"))
            done = place + 1
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True, nargs="+")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--max_tokens", type=int, default=256)
    args = parser.parse_args()
    with LLM(args.model, dtype=args.dtype, drafter="none") as plain:
        maker = plain._llm_engine.requests
        prompts = [list(line.prompt(maker)) for path in args.input for line in RequestFile(path)]
        params = SamplingParams(max_tokens=args.max_tokens, temperature=0, logprobs=5)
        results = [plain.generate([prompt], params)[0] for prompt in prompts]
    found: list[float] = []
    with LLM(args.model, dtype=args.dtype) as llm:
        for prompt, result in zip(prompts, results, strict=True):
            found += gaps(llm, prompt, result.token_ids, result.top_logprobs or [])
    tokens = sum(len(result.token_ids) for result in results)
    print(f"{len(found)} of {tokens} tokens differ. The widest gap was {max(found, default=0):.3f} nats.")


if __name__ == "__main__":
    main()
