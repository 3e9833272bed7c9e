"""Times the loading of a model's weights with and without the hash of the disk tier's key.

Exits with 1 if the hash slows it by 10% or more. The files are in the page cache, which is the hash's worst case.
"""

import argparse
import json
import statistics
import sys
import time

from specstream_jax.core.options import Options
from specstream_jax.engine import runtime
from specstream_jax.engine.assembly import sharded_configs
from specstream_jax.engine.opening import open_models
from specstream_jax.models import load_weights, weight_bytes
from specstream_jax.models.digest import WeightDigest

MOST_SLOWDOWN = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    options = Options(model=arguments.model, quantization=arguments.quantization, drafter="none")
    checkpoint = open_models(options).target
    model, _ = sharded_configs(options, checkpoint.config, None, runtime.start_jax(options))

    def seconds(hashes: bool) -> float:
        runtime.return_freed_memory()
        start = time.perf_counter()
        digest = WeightDigest() if hashes else None
        weights = load_weights(model, checkpoint, "the model", digest)
        if digest:
            digest.finish()
        elapsed = time.perf_counter() - start
        del weights  # only now, since freeing is no part of loading
        return elapsed

    seconds(hashes=True)
    pairs = [(seconds(hashes=False), seconds(hashes=True)) for _ in range(arguments.repeats)]
    plain, hashed = map(statistics.median, zip(*pairs, strict=True))
    slowdown = hashed / plain - 1
    figures = {"weight_bytes": weight_bytes(model), "plain_seconds": plain, "hashed_seconds": hashed}
    print(json.dumps(figures | {"slowdown": slowdown}))
    return int(slowdown >= MOST_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
