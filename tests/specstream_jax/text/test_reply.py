import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specstream_jax.text.reply import Reasoning, ReplyParser, Thinking, ToolCall
from tests.specstream_jax.text.replies import parse

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
UNCLOSED = CALL.removesuffix("</tool_call>")
PARSED = ToolCall("f", '{"a": 1}')


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>\nHm.\n</think>\n\nYes. ", [Reasoning("Hm."), "Yes. "]),
        ("<think>\n\n</think>\n\nYes", ["Yes"]),
        ("<think>cut short </thi", [Reasoning("cut short </thi")]),
        (" a <think>b</think>", [" a <think>b</think>"]),
        ("<thi", ["<thi"]),
        (f"<think>{CALL}</think>", [Reasoning(CALL)]),
        (f"Wait.\n{CALL}\n{CALL}\n", ["Wait.", PARSED, PARSED]),
        (CALL.replace("1", '"</tool_call>"'), [ToolCall("f", '{"a": "</tool_call>"}')]),
        ('<tool_call>{"name": "f"}</tool_call>', [ToolCall("f", "{}")]),
        (f"<tool_call>no</tool_call>\n{CALL}", ["<tool_call>no</tool_call>", PARSED]),
        (CALL.replace("1", r'"\\\"</tool_call>\\"'), [ToolCall("f", r'{"a": "\\\"</tool_call>\\"}')]),
        (CALL.replace("arguments", "parameters"), [PARSED]),
        (CALL.replace('"arguments"', '"arguments": {}, "parameters"'), [PARSED]),
        (CALL.replace('{"a": 1}', r'"{\"a\": 1}"'), [PARSED]),
        (CALL.replace('{"a": 1}', "null"), [ToolCall("f", "{}")]),
        (CALL.replace("1", '"x\ny"'), [ToolCall("f", r'{"a": "x\ny"}')]),
        (UNCLOSED, [PARSED]),
        (CALL[:-3], [PARSED]),
        (UNCLOSED + CALL, [PARSED, PARSED]),
        (" " * 40 + "<think>", [" " * 40 + "<think>"]),
    ],
)
def test_parts(text, parts):
    assert parse([text]) == parse(text) == parts


@pytest.mark.parametrize(
    "text",
    [
        UNCLOSED[:-2],
        UNCLOSED + "<thi",
        CALL.replace("arguments", "args"),
        CALL.replace('"f"', '"f", "parameters": {"b": 2}'),
        CALL.replace("1", "NaN"),
        CALL.replace('{"a": 1}', "[]"),
        CALL.replace('"f"', '"f'),
        "a <tool_c",
    ],
)
def test_a_malformed_call_is_text(text):
    assert parse("So\n" + text) == ["So\n" + text]


def test_a_thought_that_the_template_opened():
    assert (
        parse("Hm.</think>Yes", Thinking.OPEN)
        == parse("<think>\nHm.</think>Yes", Thinking.OPEN)
        == [Reasoning("Hm."), "Yes"]
    )


PIECES = st.lists(
    st.sampled_from(["<think>", "</think>", CALL, "<tool_call>", "</tool_call>", '"', "\n", "a", "<", "\\"])
)


@given(PIECES, st.sampled_from(Thinking))
def test_how_the_text_is_cut_changes_nothing(pieces, thinking):
    text = "".join(pieces)
    assert parse([text], thinking) == parse(text, thinking) == parse(pieces, thinking)


@given(PIECES.filter(bool))
def test_a_model_without_markup_is_passed_through(pieces):
    assert parse(pieces, Thinking.OVER, find_calls=False) == ["".join(pieces)]


@pytest.mark.parametrize(
    ("opening", "piece"),
    [('<tool_call>{"name": "f", "arguments": {"a": "', "</tool_call>"), ("<think>a", "\n"), ("a", " "), ("", " ")],
)
def test_no_text_is_kept_where_each_push_would_copy_it(opening, piece):
    parser = ReplyParser(Thinking.POSSIBLE, find_calls=True)
    for each in [opening, *[piece] * 40_000]:
        parser.push(each)
    tracemalloc.start()
    parser.push(piece)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000
