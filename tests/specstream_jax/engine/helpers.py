"""What the tests of whole engines ask for, and what they compare."""

import dataclasses

from specstream_jax import SamplingParams

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


def but(params=GREEDY, **changes):
    return dataclasses.replace(params, **changes)


def outputs(results):
    return [(result.token_ids, result.text, result.finish_reason) for result in results]


def held(llm):
    return llm.stats().device_kv_used_bytes, llm.stats().host_kv_used_bytes
