"""Runs a tiny model on the CPU through a GPU's programs, and notes what the host does in each round."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import jax
import numpy as np
from jax._src.array import ArrayImpl

from pallas_kernels.runtime import Program
from specstream_jax import SamplingParams
from tests import tiny

_MODEL = tiny.TINY / "qwen3"
DRAFTERS = {
    "plain": {},
    "suffix": {"drafter": "suffix", "widths": 8},
    "a chain of 8": {"draft_model": _MODEL, "proposal_shape": "chain", "widths": 9},  # with its root
}
_LENGTH = {"max_tokens": 24, "ignore_eos": True}
_REQUESTS = (
    SamplingParams(temperature=0, **_LENGTH),
    SamplingParams(temperature=0.6, top_k=20, top_p=0.95, logprobs=2, seed=0, **_LENGTH),
)


@dataclass
class Round:
    reads: int = 0  # calls that wait for the device
    programs: Counter = field(default_factory=Counter)  # calls, by name
    draft_tokens: int = 0


def rounds_with(drafter):
    """Those of a greedy request and a sampled one, from the prefill on."""
    # Every token occurs in it, so the suffix drafter always finds a match.
    prompt = [*range(272), *tiny.random_prompt(8)]
    options = {"host_kv_bytes": 0, "max_num_seqs": len(_REQUESTS), **DRAFTERS[drafter]}
    rounds = []
    with tiny.load(_MODEL, tiny.small_gpu(buckets=(32,)), **options) as llm:
        engine = tiny.engine_of(llm)
        engine.warm_up.load_costs()
        for params in _REQUESTS:
            engine.add(llm._llm_engine.requests.make(prompt, params))
        while engine.busy:
            drafted = engine.stats().draft_tokens
            with noting() as noted:
                engine.step()
            noted.draft_tokens = engine.stats().draft_tokens - drafted
            rounds.append(noted)
    return rounds


@contextlib.contextmanager
def noting():
    """Sees every way in which Python can get at the value of a device array, or wait for one."""
    noted = Round()
    depth = 0

    def counting(read):
        def counted(*arguments, **keywords):
            nonlocal depth
            if not depth:  # one read may be made of others
                noted.reads += any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments[:1]))
            depth += 1
            try:
                return read(*arguments, **keywords)
            finally:
                depth -= 1

        return counted

    def called(program, *arguments, call=Program.__call__):
        noted.programs[program.name] += 1
        return call(program, *arguments)

    readers = {
        jax: ("device_get", "block_until_ready"),
        ArrayImpl: ("block_until_ready",),
        np: ("asarray", "array"),  # on a CPU these take the buffer, and go around `_value`
    }
    with contextlib.ExitStack() as patches:
        for owner, names in readers.items():
            for name in names:
                patches.enter_context(mock.patch.object(owner, name, counting(getattr(owner, name))))
        patches.enter_context(mock.patch.object(ArrayImpl, "_value", property(counting(ArrayImpl._value.fget))))
        patches.enter_context(mock.patch.object(Program, "__call__", called))
        yield noted
