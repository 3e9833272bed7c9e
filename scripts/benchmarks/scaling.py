"""Measures how prefill and decoding grow with the history, on a small model with random weights.

One request is decoded at each length. Its prompt extends the one before, whose KV the prefix cache keeps, so the
prefill times add up to that of the whole prompt.

    PYTHONPATH=. python scripts/benchmarks/scaling.py --residency=offload
"""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from scripts.gpu_parts import configs
from specstream_jax import SamplingParams
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.engine.assembly import build_engine, plan_for_this_machine
from specstream_jax.engine.engine import Engine

SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
ROUNDS = 33
GREEDY = SamplingParams(temperature=0, top_k=0, top_p=1, min_p=0, seed=0)


def measure(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Seconds to the first token, and the median for each later one."""
    request, times = Request(prompt, GREEDY, len(prompt) + ROUNDS), [0.0]
    engine.add(request)
    while not request.done:
        times += [0.0] * bool(request.output_length)
        start = time.perf_counter()
        engine.step()
        times[-1] += time.perf_counter() - start
    return times[0], statistics.median(times[1:])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--residency", default="offload", choices=("offload", "gpu_first"))
    parser.add_argument("--doublings", type=int, default=5, choices=range(9), help="from 4,096 tokens")
    given = parser.parse_args(arguments)
    lengths = [4096 << doubling for doubling in range(given.doublings + 1)]
    model = configs.with_random_weights(configs.QWEN3_32B | SMALL | {"max_position_embeddings": lengths[-1] + ROUNDS})
    options = Options(model="random", drafter="none", residency=given.residency, max_num_seqs=1)
    engine = build_engine(options, plan_for_this_machine(options, model.config, None), model, None)
    text, before = np.random.default_rng(0).integers(SMALL["vocab_size"], size=lengths[-1]).tolist(), (0.0, 0.0)
    with contextlib.closing(engine):
        engine.warm_up.now()
        print("| Tokens | Prefill, s | Exponent | A token, ms | Exponent |\n| ---: | ---: | ---: | ---: | ---: |")
        for length in lengths:
            more, token = measure(engine, text[:length])
            now = before[0] + more, token
            growth = [f"{math.log2(new / old):.2f}" if old else "" for new, old in zip(now, before, strict=True)]
            print(f"| {length:,} | {now[0]:.2f} | {growth[0]} | {1e3 * token:.2f} | {growth[1]} |", flush=True)
            before = now


if __name__ == "__main__":
    main()
