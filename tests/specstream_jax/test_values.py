"""The values that a request's fields may have. The engine's tests sample with those at the ends of each range."""

import numpy as np
import pytest

from specstream_jax import SamplingParams
from specstream_jax.text.tools import tool_rule


@pytest.mark.parametrize("value", [16, 16.0, np.int64(16), np.float32(16)])
def test_a_whole_number_of_any_type(value):
    assert repr(SamplingParams(max_tokens=value).max_tokens) == "16"


@pytest.mark.parametrize(
    "field",
    [
        {"max_tokens": 16.5},
        {"max_tokens": float("inf")},
        {"max_tokens": float("nan")},
        {"repetition_penalty": 1e-45},
        {"logit_bias": {str(2**61 - 1): 1}},
        {"logit_bias": {"9" * 5000: 1}},
    ],
    ids=lambda field: str(field)[:40],
)
def test_a_refusal_names_the_field(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} must be"):
        SamplingParams(**field)


@pytest.mark.parametrize("stop", ["", [], [""]])
def test_ways_to_say_no_stop(stop):
    assert SamplingParams(stop=stop).stop == ()


def test_a_json_schema_without_a_schema_is_any_object():
    params = SamplingParams(response_format={"type": "json_schema", "json_schema": {"name": "x"}})
    assert params.response_format == {"type": "json_object"}


def test_strict_is_true_false_or_null():
    def strict(value):
        return tool_rule([{"type": "function", "function": {"name": "f", "strict": value}}], None).strict

    assert [strict(True), strict(False), strict(None)] == [{"f"}, set(), set()]
    with pytest.raises(ValueError, match=r"tools\[0\].function.strict must be true or false"):
        strict("yes")
