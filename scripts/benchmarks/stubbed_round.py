"""The host's time for a decoding round of 64 requests, with every program replaced by one that returns at once.

    JAX_PLATFORMS=cpu PYTHONPATH=. python scripts/benchmarks/stubbed_round.py

The model has Qwen3-8B's layers, heads and vocabulary, and a GPU's programs. Uploads and reads are real,
and the work lists are the XLA backend's.
The drafter's width is fixed at 4, since times like these would choose 1.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from checkpoints_convert import random_checkpoint
from pallas_kernels.runtime import Program
from scripts.gpu_parts import configs
from specstream_jax import SamplingParams
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.engine.assembly import build_engine, plan_for_this_machine
from specstream_jax.executor.program_set import GPU

REQUESTS = 64
TOKENS = 300  # that prompts and outputs are drawn from: few, so that suffixes match
CONFIG = configs.QWEN3_8B | {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
QWEN3_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({"drafter": "none"}, {}),
    "default drafter": ({"widths": [4]}, {}),
    "repetition penalty": ({"widths": [4]}, {"repetition_penalty": 1.05}),
    "plain, repetition penalty": ({"drafter": "none"}, {"repetition_penalty": 1.05}),
}


@functools.cache
def _results(program: Program) -> Iterator[Any]:
    """Random tokens, and zeros for all else."""
    random = np.random.default_rng(0)
    specs = program.jitted.eval_shape(*program.arguments)

    def made_up(spec: Any) -> jax.Array:
        values = random.integers(TOKENS, size=spec.shape) if spec.dtype == np.int32 else np.zeros(spec.shape)
        return jax.device_put(values.astype(spec.dtype))

    samples = "sampling" in program.name
    return itertools.cycle([jax.tree.map(made_up, specs) for _ in range(97 if samples else 1)])


_take = jax.jit(lambda *_: None, keep_unused=True)


def _stub(program: Program, *arguments: Any) -> Any:
    """A call still uploads its NumPy arguments."""
    if uploads := [each for each in arguments if isinstance(each, np.ndarray | np.generic)]:
        _take(*uploads)
    return next(_results(program))


def round_seconds(engine: Any, requests: list[Any], rounds: int) -> float:
    for request in requests:
        engine.add(request)
    times: list[float] = []
    while len(times) < rounds:
        all_decode = all(request.output_length for request in requests)
        start = time.perf_counter()
        served = engine.step()
        if all_decode:
            times.append((time.perf_counter() - start) * len(requests) / len(served))
    return statistics.median(times)


def measure(model: Path, case: str, prompt_tokens: int, rounds: int) -> float:
    given, sampling = CASES[case]
    options = Options(model=str(model), host_kv_bytes=0, **given)
    target = random_checkpoint(model)
    plan = plan_for_this_machine(options, target.config, None, GPU)
    maker = RequestMaker(target, None, None, target.config.context_length, plan.longest_request)
    prompts = np.random.default_rng(1).integers(TOKENS, size=(REQUESTS, prompt_tokens)).tolist()
    params = SamplingParams(ignore_eos=True, **QWEN3_SAMPLING, **sampling)
    with contextlib.closing(build_engine(options, plan, target, None)) as engine:
        seconds = round_seconds(engine, [maker.make(prompt, params) for prompt in prompts], rounds)
    _results.cache_clear()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt_tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    stub = mock.patch.object(Program, "__call__", _stub)
    with tempfile.TemporaryDirectory() as folder, stub:
        jax.config.update("jax_compilation_cache_dir", folder)  # these times must not become a cost table
        model = configs.write(CONFIG, Path(folder, "model"))
        for case in args.cases:
            print(f"{case}: {1e3 * measure(model, case, args.prompt_tokens, args.rounds):.2f} ms", flush=True)


if __name__ == "__main__":
    main()
