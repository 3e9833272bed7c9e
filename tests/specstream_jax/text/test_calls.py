"""Each format of calls, as the reply's parser reads it."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specstream_jax.text.calls import HERMES, INTERNLM, LLAMA3, QWEN_XML
from specstream_jax.text.calls.interface import MoreArguments, ToolCall
from specstream_jax.text.reply import Content, Reasoning, ReplyParser, Thinking
from specstream_jax.text.tools import ToolRule
from tests.specstream_jax.text.replies import parse, xml_call

STRING = {"type": "string"}
NULLABLE = {"anyOf": [STRING, {"type": "null"}]}
CALL = xml_call("f", s="x")
UNOPENED = CALL.removeprefix("<tool_call>\n")
PARSED = ToolCall("f", '{"s": "x"}')
BARE = '{"name": "f", "parameters": {"s": "x"}}'
ACTION = f"<|action_start|><|plugin|>\n{BARE}<|action_end|>"


def rule(call_format=QWEN_XML, schema=STRING, parallel=True):
    parameters = {"properties": {"s": schema}, "$defs": {"count": {"type": "integer"}}}
    return ToolRule({"f": parameters}, False, parallel, call_format=call_format)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("10", "true", "", '"a"', '{"a": 1}', "\n a\\n\t\n", "<b>&amp;</b>")),
        (STRING, "a\n</parameter> b </tool_call> <parameter=t>", "a\n</parameter> b </tool_call> <parameter=t>"),
        ({"type": "integer"}, "10", 10),
        ({"type": "integer"}, "ten", "ten"),
        ({"type": "number"}, " 1.5 ", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/$defs/count"}, "10", 10),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '["</parameter><parameter=t>",\n 1]', ["</parameter><parameter=t>", 1]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        *(({"type": "array"}, text, text) for text in ("[a, b]", "['a'", "[{1}]", "[" * 300 + "''" + "]" * 300)),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
        (NULLABLE, "None", None),
        (NULLABLE, "null", None),
        (NULLABLE, "12", "12"),
        (NULLABLE, "nullify", "nullify"),
        ({"type": ["string", "integer"]}, "1234567", 1234567),
        ({"type": ["string", "integer"]}, "1234567 a", "1234567 a"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/s"}, "[1]", [1]),
        ({"type": 7, "anyOf": "?"}, "a", "a"),
    ],
)
def test_the_schema_types_a_value(schema, text, value):
    for pieces in ([xml_call("f", s=text)], xml_call("f", s=text)):
        (call,) = parse(pieces, tools=rule(schema=schema))
        assert call == ToolCall("f", json.dumps({"s": value}))


@pytest.mark.parametrize(
    ("call_format", "text", "parts"),
    [
        (QWEN_XML, f"So.\n\n{CALL}\n{CALL}", ["So.", PARSED, PARSED]),
        (QWEN_XML, xml_call("f"), [ToolCall("f", "{}")]),
        (QWEN_XML, xml_call("g", a=1, b="c"), [ToolCall("g", '{"a": 1, "b": "c"}')]),
        (QWEN_XML, CALL.replace("\n", ""), [PARSED]),
        (QWEN_XML, CALL.removesuffix("</tool_call>") + CALL[:-4], [PARSED, PARSED]),
        (QWEN_XML, f"<tool_call>{BARE}</tool_call>", [PARSED]),
        (QWEN_XML, CALL[:40], [CALL[:40]]),
        (QWEN_XML, CALL.replace("</function>", "") + CALL, [CALL.replace("</function>", ""), PARSED]),
        (QWEN_XML, f"So.\n\n{UNOPENED}\n{CALL}", ["So.", PARSED, PARSED]),
        (QWEN_XML, UNOPENED.removesuffix("</tool_call>") * 2, [PARSED, PARSED]),
        (QWEN_XML, f"Write {UNOPENED}", [f"Write {UNOPENED}"]),
        (QWEN_XML, UNOPENED.replace("=f>", "=g>"), [UNOPENED.replace("=f>", "=g>")]),
        (HERMES, CALL, [PARSED]),
        (INTERNLM, f"So.{ACTION}{ACTION}", ["So.", PARSED, PARSED]),
        (
            INTERNLM,
            "<|action_start|><|interpreter|>1<|action_end|>",
            ["<|action_start|><|interpreter|>1<|action_end|>"],
        ),
        (LLAMA3, f"\n{BARE}; {BARE}\n{BARE} Done.", [PARSED, PARSED, PARSED, "Done."]),
        (LLAMA3, BARE.replace('"name"', '"type": "function", "name"'), [PARSED]),
        (LLAMA3, f"Write {BARE}; so.", [f"Write {BARE}; so."]),
        (LLAMA3, BARE.replace('"f"', '"Ann"'), [BARE.replace('"f"', '"Ann"')]),
        (LLAMA3, f'{{"example": {BARE}}}', [f'{{"example": {BARE}}}']),
    ],
)
def test_parts(call_format, text, parts):
    assert parse([text], tools=rule(call_format)) == parse(text, tools=rule(call_format)) == parts


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"Hm.\n{CALL}", [Reasoning("Hm."), PARSED]),
        (f"Hm.\n{CALL}\n{CALL}\n</think>\n\n", [Reasoning("Hm."), PARSED, PARSED]),
        (f"Hm.\n{CALL}\n</think>\n\nWait.", [Reasoning("Hm."), PARSED, "Wait."]),
        (f"Hm.\n{CALL}\n</think>\n\n{CALL}", [Reasoning(f"Hm.\n{CALL}"), PARSED]),
        (f"Hm.\n{CALL}\n</think>\n\n{UNOPENED}", [Reasoning(f"Hm.\n{CALL}"), PARSED]),
        (f"Hm.\n{CALL}\nNo.</think>Yes.", [Reasoning(f"Hm.\n{CALL}\nNo."), "Yes."]),
        ("Use <tool_call></think>Yes.", [Reasoning("Use <tool_call>"), "Yes."]),
        (f"{CALL[:39]}</think>Yes.", [Reasoning(CALL[:38]), "Yes."]),
        (f"</think>{CALL}\n</think>", [PARSED]),
    ],
)
def test_a_call_in_a_thought_counts_if_it_ends_the_thought(text, parts):
    assert parse([text], Thinking.OPEN, tools=rule()) == parse(text, Thinking.OPEN, tools=rule()) == parts


THREE = ToolRule(
    {"f": {"properties": {"s": STRING, "t": STRING, "n": {"type": "integer"}}}}, False, True, call_format=QWEN_XML
)
CLOSE = "</parameter>\n"
MERGED = "a\n<parameter=t>\nb"


@pytest.mark.parametrize("missing", [{0}, {1}, {2}, {0, 1}, {0, 1, 2}])
def test_values_without_their_end_tags_are_told_apart(missing):
    *values, end = xml_call("f", s="a\nb", n=2, t="c").split(CLOSE)
    text = "".join(value + CLOSE * (index not in missing) for index, value in enumerate(values)) + end
    for pieces in ([text], text, f"{text}\n"):
        assert parse(pieces, tools=THREE) == [ToolCall("f", '{"s": "a\\nb", "n": 2, "t": "c"}')]


@pytest.mark.parametrize(
    ("values", "strict"),
    [
        ({"s": MERGED, "t": "c"}, ""),
        ({"t": "c", "s": MERGED}, ""),
        ({"t": MERGED}, ""),
        ({"s": "a\n<parameter=other>\nb", "n": 1}, ""),
        ({"s": "a <parameter=t>\nb"}, ""),
        ({"s": "a\n</function>\n</tool_call>\n", "n": 1}, ""),
        ({"s": MERGED}, "f"),
    ],
)
def test_tags_in_a_closed_value_stay_text(values, strict):
    text = xml_call("f", **values)
    for pieces in ([text], text):
        assert parse(pieces, tools=THREE._replace(strict=frozenset(strict))) == [ToolCall("f", json.dumps(values))]


def test_a_call_that_no_grammar_held_to_its_strict_schema_is_text():
    assert parse(UNOPENED, tools=rule()._replace(strict=frozenset("f"))) == [UNOPENED]


def test_without_parallel_calls_the_first_whole_one_counts():
    text = f"<tool_call>x{CALL}{xml_call('g')}"
    assert parse(text, tools=rule(parallel=False)) == ["<tool_call>x", PARSED]


OPENINGS = [
    (QWEN_XML, CALL.partition("x\n")[0]),
    (HERMES, "<tool_call>" + BARE.partition("x")[0]),
    (INTERNLM, ACTION.partition("x")[0]),
    (LLAMA3, BARE.partition("x")[0]),
]


@pytest.mark.parametrize(("call_format", "opening"), OPENINGS)
def test_arguments_come_as_they_are_written_and_are_not_copied_again(call_format, opening):
    parser = ReplyParser(Thinking.OVER, True, rule(call_format))
    assert parser.push(opening + "a") == [ToolCall("f", '{"s": "a')]
    assert parser.push("\tb" * 50_000) == [MoreArguments("\\tb" * 50_000)]
    tracemalloc.start()
    parts = parser.push("c")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert parts == [MoreArguments("c")]
    assert peak < 10_000


def test_an_answer_in_json_is_not_held_back():
    assert ReplyParser(Thinking.OVER, True, rule(LLAMA3)).push('{"age') == [Content('{"age', 0)]


XML_PIECES = ["<tool_call>", "<function=f>", "<parameter=s>", "</parameter>", "</function>", "</tool_call>"]
PIECES = [*XML_PIECES, CALL, UNOPENED, CALL[:39], BARE, BARE[:-4], ACTION, "</think>", *'\n\n <{};"a', "null"]
SLIPS = [*XML_PIECES, "\n<parameter=t>\n", "\n<parameter=n>", "\n</function>\n</tool_call>", "</think>", *"\n 1"]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(Thinking), st.sampled_from([QWEN_XML, INTERNLM, LLAMA3]))
def test_how_the_text_is_cut_changes_nothing(pieces, thinking, call_format):
    text = "".join(pieces)
    whole, by_character = (parse(each, thinking, tools=rule(call_format, NULLABLE)) for each in ([text], text))
    assert whole == by_character


@given(st.lists(st.sampled_from(SLIPS)), st.sampled_from(Thinking))
def test_nor_does_it_where_end_tags_are_missing(pieces, thinking):
    text = CALL.replace("x\n</parameter>", "".join(pieces))
    assert parse([text], thinking, tools=THREE) == parse(text, thinking, tools=THREE)
