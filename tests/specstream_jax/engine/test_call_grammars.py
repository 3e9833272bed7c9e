"""Forced and strict calls in each format. What a grammar allows must be read back as arguments that fit."""

import json

import jsonschema
import pytest

from specstream_jax.text.calls import INTERNLM, LLAMA3, QWEN_XML
from specstream_jax.text.reply import Thinking
from specstream_jax.text.tools import tool_rule
from tests.specstream_jax.engine.grammars import Model, function, json_format
from tests.specstream_jax.text.replies import parse, xml_call

TAGS = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "name é": {"$ref": "#/$defs/short"},
        "either": {"anyOf": [{"$ref": "#/$defs/short"}, {"type": "integer", "minimum": 10, "maximum": 99}]},
        "tags": TAGS,
        "day": {"type": ["string", "null"], "format": "date"},
        "listed": {"enum": ["1", 2, None]},
    },
    "required": ["name é", "tags"],
    "additionalProperties": False,
    "$defs": {"short": {"type": "string", "maxLength": 3}},
}
GOOD = {"name é": "x", "tags": '["a", "b"]'}
TOOLS = [function("f", SCHEMA, strict=True)]
BARE = '{"name": "f", "parameters": {"name é": "x", "tags": []}}'

# A parameter's schema, with texts that it allows and texts that it does not.
VALUES = [
    ({"type": "string"}, ["", '{"a":\n1}\n', "</tool_call>"], ["a</parameter>"]),
    ({"type": "string", "pattern": r"(^a/\d$)|b"}, ["a/1", "cbc"], ["a/1c", "a/٣"]),
    ({"type": ["string", "array", "null"], "maxLength": 100_000}, ["a<b", "[1]", "null"], ["[a"]),
    ({"type": "integer", "maximum": 5}, ["5"], ["6", "a"]),
    ({"type": ["string", "integer"], "maximum": 5}, ["5", "6 apples"], ["6"]),
    ({"type": ["string", "null"], "minLength": 2}, ["null", "nullify"], ["a"]),
    ({"oneOf": [{"const": "a"}, {"const": "b"}]}, ["b"], ['"b"']),
    ({"$ref": "#/$defs/tree"}, ["a", '["a", []]'], ["[1]"]),
    ({"type": "string", "format": "email"}, ["a.b@c.de"], ["a..b@c.de"]),
    ({"type": "string", "format": "uri"}, ["https://a.b/c?d=%20#e", "urn:a:b"], ["a b"]),
    ({"type": "string", "format": "hostname"}, ["a-b.c"], ["-a"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    ({"type": "string", "format": "duration"}, ["P1DT2H"], ["PT"]),
]


@pytest.fixture(scope="module")
def model(talking_model):
    return Model(talking_model, 272)


def rule(call_format, choice, tools=TOOLS, parallel=True):
    return tool_rule(tools, choice, parallel).written_in(call_format)


@pytest.mark.parametrize("call_format", [QWEN_XML, INTERNLM, LLAMA3], ids=["xml", "internlm", "llama3"])
def test_a_forced_call_fits_its_schema(model, call_format):
    tools = rule(call_format, "required")
    for seed in range(6):
        text = model.text(model.wander(model.constraint(None, tools), seed))
        (call,) = parse([text], tools=tools)
        jsonschema.validate(json.loads(call.arguments), SCHEMA, format_checker=jsonschema.FormatChecker())


def test_a_bare_value_is_held_to_its_schema(model):
    properties = {f"p{index}": schema for index, (schema, _, _) in enumerate(VALUES)}
    tree = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]}
    tools = rule(
        QWEN_XML, "required", [function("f", {"properties": properties, "$defs": {"tree": tree}}, strict=True)]
    )
    for key, (_, good, bad) in zip(properties, VALUES, strict=True):
        said = [
            text for text in good + bad if model.can_say(model.constraint(None, tools), xml_call("f", **{key: text}))
        ]
        assert said == good


def test_xml_under_auto_and_in_a_thought(model):
    tools = rule(QWEN_XML, "auto", [*TOOLS, function("g", SCHEMA)])

    def can_say(text, tools=tools):
        return model.can_say(model.constraint(None, tools, Thinking.OPEN), text)

    repeats = GOOD | {"tags": '["a", "a"]'}
    assert can_say(f"Hm.</think>So.{xml_call('f', **GOOD)}\n{xml_call('g', **repeats)} Done.")
    assert not can_say(f"Hm.</think>{xml_call('f', **repeats)}")
    assert not can_say(f"Hm.{xml_call('f')}")
    assert not can_say(f"Hm.{xml_call('f', **GOOD)}", rule(QWEN_XML, "none"))
    for end in ("", "\n</think>\n\n", "\n" + xml_call("f", **GOOD)):
        assert can_say(f"Hm.\n{xml_call('f', **GOOD)}{end}", rule(QWEN_XML, "required"))


def test_only_the_start_of_llamas_answer_is_a_call(model):
    def can_say(text, choice="auto", response_format=None):
        return model.can_say(model.constraint(response_format, rule(LLAMA3, choice)), text)

    assert can_say(f"\n{BARE}; {BARE}")
    assert can_say('Like {"this"}')
    assert not can_say(' {"name": "f", "parameters": {}}')
    assert not can_say(BARE, "none")
    named = json_format({"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False})
    assert can_say('{"name": "Ann"}', response_format=named)
    assert can_say(BARE, response_format=named)


@pytest.mark.parametrize("schema", [{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"minProperties": 1}])
def test_what_parameters_cannot_hold_is_refused_only_if_strict(model, schema):
    with pytest.raises(ValueError, match=r"tools\['f'\] cannot be enforced: .* at # is not supported"):
        model.constraint(None, rule(QWEN_XML, "required", [function("f", schema, strict=True)]))
    assert model.can_say(
        model.constraint(None, rule(QWEN_XML, "required", [function("f", schema)])), xml_call("f", a=1)
    )
