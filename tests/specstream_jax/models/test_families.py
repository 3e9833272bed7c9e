"""Every family and kind of RoPE against its reference code's float32 output, with the history offloaded."""

import json

import numpy as np
import pytest

from checkpoints_convert import convert
from specstream_jax import SamplingParams
from tests import tiny

FAMILIES = sorted({folder.name for folder in tiny.TINY.iterdir()} - set(tiny.QUANTISED))
# These differ from another family only in what is the same on every device, so one number of devices is enough.
ROPE_VARIANTS = {"dynamic_ntk": [4], "linear_rope": [1], "llama3_rope": [2], "qwen3_yarn": [1]}
LLAMA_SHAPED = {"granite": [2], "granitemoehybrid": [1], "internlm3": [1], "mistral": [1], "smollm3": [1]}
# Slow to compile, so these are only the cases that the engine's test_hybrids.py lacks.
HYBRIDS = {"qwen3_5": [2], "qwen3_5_moe": [], "qwen3_next": [4]}
QUICK_VARIANTS = {*ROPE_VARIANTS, "granite", "smollm3"}
PARAMS = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)


def check(name, model=None, program_set=None, **options):
    expected = tiny.expected(name)
    options = {"max_context": expected.get("max_context"), "max_num_seqs": 1} | options
    with tiny.load(
        model or tiny.TINY / name,
        program_set or tiny.few_buckets(),
        residency="offload",
        tail_tokens=16,
        chunk_tokens=16,
        **options,
    ) as llm:
        [result] = llm.generate(expected["prompt_ids"], PARAMS)
        assert result.token_ids == expected["greedy_ids"]
        np.testing.assert_allclose(result.logprobs, expected["greedy_logprobs"], atol=1e-3)
        assert llm.stats().streamed_bytes > 0
        return llm.stats()


@pytest.mark.slow
def test_qwen3_through_the_pallas_kernel():
    check("qwen3", attention_backend="pallas", program_set=tiny.small_gpu(buckets=(32,)))


def cases():
    variants = ROPE_VARIANTS | LLAMA_SHAPED | HYBRIDS
    for name in FAMILIES:
        for count in variants.get(name, [1, 2, 4]):
            quick = name in QUICK_VARIANTS if name in variants else count == 1
            yield pytest.param(name, count, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "devices"), list(cases()))
def test_as_saved_and_converted(name, devices, tmp_path_factory):
    converted = tmp_path_factory.getbasetemp() / f"converted-{name}"
    if not converted.exists():
        convert(tiny.TINY / name, converted)
    check(name, tensor_parallel=devices)
    check(name, converted, tensor_parallel=devices)


def test_the_first_converted_format_still_runs():
    check("qwen3_moe", tiny.TINY.parent / "converted_v1")


@pytest.mark.slow
def test_a_draft_whose_heads_do_not_divide_among_the_devices():
    assert check("llama", draft_model=tiny.TINY / "llama", widths=4, tensor_parallel=2).accept_length > 3.5


def test_rope_scaling_turns_yarn_on_without_editing_files(tmp_path):
    config = json.loads((tiny.TINY / "qwen3_yarn" / "config.json").read_text())
    scaling = dict(config["rope_parameters"])
    default = {"rope_type": "default", "rope_theta": scaling.pop("rope_theta")}
    check(
        "qwen3_yarn", tiny.variant(tmp_path, of="qwen3_yarn", rope_parameters=default), rope_scaling=json.dumps(scaling)
    )


def test_each_device_holds_and_streams_only_its_own_heads():
    with tiny.load(
        tiny.TINY / "qwen3",
        tiny.few_buckets(),
        tensor_parallel=2,
        residency="offload",
        tail_tokens=16,
        chunk_tokens=16,
        max_num_seqs=1,
    ) as llm:
        stream, executor = llm.stream(tiny.random_prompt(64), PARAMS), tiny.engine_of(llm).executor
        next(stream)
        offloaded = executor.cache.histories[0].chunks[0].host[0]
        matrices = [
            array
            for group in (executor.weights.shared, *executor.weights.layers)
            for array in group.values()
            if array.ndim > 1
        ]
        for array in (offloaded, executor._store.pool[0], executor._staging.current[0], *matrices):
            assert [shard.data.size for shard in array.addressable_shards] == [array.size // 2] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_near_float32(dtype):
    expected = tiny.expected("qwen3")
    with tiny.load(
        tiny.TINY / "qwen3", tiny.few_buckets(), dtype=dtype, residency="offload", tail_tokens=16, chunk_tokens=16
    ) as llm:
        [result] = llm.generate(expected["prompt_ids"], PARAMS)
    assert result.token_ids[:4] == expected["greedy_ids"][:4]
    np.testing.assert_allclose(result.logprobs[:4], expected["greedy_logprobs"][:4], atol=0.1)
