"""Prefill and plain decoding through the real engine, with all KV on the device."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from checkpoints_convert import layer_shapes, random_checkpoint
from pallas_kernels.runtime import Program
from scripts.gpu_parts import configs, loads, program_sets
from scripts.gpu_parts.drawn_weights import draw_weights
from specstream_jax import SamplingParams
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.diagnostics.findings import Finding, Skip
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.engine.assembly import Parts, build_engine, plan_for_this_machine
from specstream_jax.engine.engine import Engine
from specstream_jax.executor import ExecutorShape
from specstream_jax.models import layer_specs, shared_specs, spec_bytes

_MOST_KV_BYTES = 8 << 30  # a check's allocator grows piece by piece, and may not reach the whole card
_SETTLING_ROUNDS = 4
_SPARE_TOKENS = 64  # that the first requests of a batch may decode while the last are prefilled


def measure_engine() -> Iterator[Finding]:
    return _measure("engine", loads.setting(first_device().platform == "gpu"))


def measure_hybrid() -> Iterator[Finding]:
    return _measure("hybrid", loads.hybrid_setting(first_device().platform == "gpu"))


def _measure(subject: str, setting: loads.Setting) -> Iterator[Finding]:
    on_gpu = first_device().platform == "gpu"
    config, cases, rounds = setting
    max_tokens = _SPARE_TOKENS + rounds
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = random_checkpoint(configs.write(config, Path(folder)))
    # No drafter: random weights repeat themselves, and copying from the text would be credited with that.
    options = Options(
        model="random",
        drafter="none",
        host_kv_bytes=0,
        prefix_cache=not checkpoint.config.recurrent_layers,  # which would need host memory for its snapshots
        max_context=max(load.prompt_tokens for load in cases) + max_tokens,
    )
    program_set, most_kv_bytes = (None, _MOST_KV_BYTES) if on_gpu else (program_sets.SMALL, 1 << 20)
    try:
        plan = plan_for_this_machine(options, checkpoint.config, None, program_set)
    except ValueError as reason:
        raise Skip(f"the model does not fit this card. {reason}") from None
    if plan.device_kv_bytes > most_kv_bytes:
        options = dataclasses.replace(options, device_kv_bytes=most_kv_bytes)
        plan = plan_for_this_machine(options, checkpoint.config, None, program_set)
    maker = RequestMaker(checkpoint, None, None, plan.target.model.max_context, plan.longest_request)
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    with contextlib.closing(build_engine(options, plan, checkpoint, None, Parts(weights=draw_weights))) as engine:
        engine.warm_up.now(offloading=False)
        run = functools.partial(_run, engine, maker, params, np.random.default_rng(0))
        for load in cases:
            if load.requests * (load.prompt_tokens + max_tokens) > plan.device_tokens:
                reason = f"only {plan.device_tokens:,} tokens of KV fit this card"
                yield Finding(loads.title(subject, load), "skipped", reason)
                continue
            run(load, rounds=1)  # a program's first call loads its kernels, and records its CUDA graphs
            compiled = Program.compiled
            finding = loads.report(subject, load, *run(load, rounds), **_work(plan.target, load))
            if Program.compiled > compiled or engine.stats().preemptions:
                raise RuntimeError(f"The engine compiled or preempted while it was timed: {finding}")
            yield finding


def _run(
    engine: Engine,
    maker: RequestMaker,
    params: SamplingParams,
    random: np.random.Generator,
    load: loads.Load,
    rounds: int,
) -> tuple[float, float]:
    """The seconds until every request has a token, and then those in which all get one more."""
    prompts = random.integers(engine.executor.vocab_size, size=(load.requests, load.prompt_tokens)).tolist()
    requests = [maker.make(prompt, params) for prompt in prompts]

    def step() -> int:
        engine.step()
        if ended := [request for request in requests if request.done]:
            raise ended[0].error or RuntimeError("A request ended before it was timed.")
        return sum(request.output_length for request in requests)

    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    while not all(request.output_length for request in requests):
        step()
    prefill_seconds = time.perf_counter() - start
    *_, before = (step() for _ in range(_SETTLING_ROUNDS))
    start = time.perf_counter()
    *_, after = (step() for _ in range(rounds))
    seconds = time.perf_counter() - start
    for request in requests:
        engine.remove(request)
    return prefill_seconds, seconds * load.requests / (after - before)


def _work(shape: ExecutorShape, load: loads.Load) -> dict[str, float]:
    """The least that each token costs, from which the card's limits give a ceiling."""
    model = shape.model
    config = model.config
    in_layers = sum(math.prod(each) for index in range(config.layers) for each in layer_shapes(config, index).values())
    shared = shared_specs(model)
    head = shared.get("head", shared["embedding"])
    weight_bytes = spec_bytes([head, *(layer_specs(model, block) for block in range(model.kv_layers))])
    scores = model.kv_layers * config.query_heads * config.head_dim * load.prompt_tokens  # two products over half of it
    own_bytes = load.prompt_tokens * shape.layout.token_bytes + 2 * shape.state_bytes  # the state is also written
    return {
        "decode_bytes_per_token": weight_bytes / load.requests + own_bytes,
        "prefill_flops_per_token": 2 * (in_layers + scores),
    }
