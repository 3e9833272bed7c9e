"""What the tests of whole engines ask for, and what they compare."""

import dataclasses

from hypothesis import strategies as st

from specstream_jax import SamplingParams
from tests.specstream_jax.engine.grammars import json_format

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


def but(params=GREEDY, **changes):
    return dataclasses.replace(params, **changes)


WORDS = but(ignore_eos=False, response_format=json_format({"type": "string", "pattern": "^[a-z]{20}$"}))

sampling = st.builds(
    SamplingParams,
    max_tokens=st.integers(1, 20),
    temperature=st.sampled_from([0, 0.7, 1.3]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    min_p=st.sampled_from([0, 0.05]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    seed=st.integers(0, 2**64 - 1),
)


def outputs(results):
    return [(result.token_ids, result.text, result.finish_reason) for result in results]


def held(llm):
    return llm.stats().device_kv_used_bytes, llm.stats().host_kv_used_bytes
