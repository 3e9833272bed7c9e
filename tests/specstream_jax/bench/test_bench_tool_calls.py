import pytest

from specstream_jax.bench.by_url import _read_stream
from specstream_jax.bench.load import Exchange
from specstream_jax.bench.report import Run, make_report, make_row
from specstream_jax.bench.settings import Settings


@pytest.mark.parametrize(("arguments", "held"), [('{"a": 1}', True), ("", False)])
def test_a_whole_tool_call_is_no_first_token(arguments, held):
    exchange, usage = Exchange(0, 0.0), {"prompt_tokens": 5, "completion_tokens": 30}
    call = {"delta": {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}}
    _read_stream([{"choices": [call]}, {"choices": [{"finish_reason": "tool_calls"}], "usage": usage}], exchange)
    report = make_report(Settings(random_prompt_tokens=5), {}, [make_row(Run("server", None, [exchange], {}), [0])])
    assert report["output_tokens"] == 30
    assert (report["mean_ttft_ms"] is None) == (report["mean_tpot_ms"] is None) == held
    assert any("whole tool call" in note for note in report["notes"]) == held
