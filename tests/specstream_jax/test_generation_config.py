"""generation_config.json, from the file to the output, with a draft that knows nothing of it."""

import json
from dataclasses import replace

import pytest

from specstream_jax import SamplingParams
from tests import tiny

SUPPRESSED = [token for token in range(272) if not 65 <= token < 69]  # all but four letters
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("model")))
    settings = {
        "suppress_tokens": SUPPRESSED[:100],
        "bad_words_ids": [[token] for token in SUPPRESSED[100:]],
        "stop_strings": list("abcd"),
    }
    (folder / "generation_config.json").write_text(json.dumps(settings))
    options = tiny.ALONE | {"drafter": "model", "draft_model": str(tiny.TINY / "qwen3"), "widths": [4]}
    with tiny.load(folder, tiny.few_buckets(), **options) as llm:
        yield llm


@pytest.mark.parametrize(
    "params", [GREEDY, replace(GREEDY, temperature=2.0, repetition_penalty=1.5, logit_bias={3: 100, 200: 100})]
)
def test_suppressed_tokens_never_come(llm, params):
    [result] = llm.generate([3, 5], params)
    assert len(result.token_ids) == 12
    assert set(result.token_ids).isdisjoint(SUPPRESSED)


def test_stop_strings_are_the_default_of_stop(llm):
    [default] = llm.generate([3, 5], replace(GREEDY, ignore_eos=False))
    assert (default.text, default.finish_reason) == ("", "stop")
    [own] = llm.generate([3, 5], replace(GREEDY, ignore_eos=False, stop="z"))
    assert (len(own.text), own.finish_reason) == (12, "length")
