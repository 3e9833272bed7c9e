"""Which schemas are served, refused, or too large. pydantic and jsonschema judge the replies."""

import datetime
import decimal
import enum
import json
import pathlib
import re
import threading
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from specstream_jax.api.grammar import budget, compiler, trial
from specstream_jax.text.reply import Thinking
from specstream_jax.text.tools import tool_rule
from tests.specstream_jax.engine.grammars import Model, function, json_format


@pytest.fixture(scope="module")
def model(talking_model):
    return Model(talking_model, 272)


def replies(model, schema, count=6):
    for seed in range(count):
        text = model.text(model.wander(model.constraint(json_format(schema)), seed, haste=0.3))
        jsonschema.validate(json.loads(text), schema)
        yield text


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def chain(links, link=lambda to: to):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"type": "boolean"}}}


class Closed(pydantic.BaseModel, extra="forbid"):
    pass


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"
    BLUE = "blue"


class Leaf(Closed):
    kind: Literal["leaf"] = "leaf"
    size: int = 3


class Branch(Closed):
    kind: Literal["branch", "bough"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")] | None = None


class BlackCat(Closed):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(Closed):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"


Cat = Annotated[BlackCat | WhiteCat, pydantic.Field(discriminator="colour")]
Digit = Annotated[int, pydantic.Field(ge=-1, le=11)]


@pytest.mark.parametrize(
    "fields",
    [
        {"tree": Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]},
        {"pet": Annotated[Cat | Leaf, pydantic.Field(discriminator="kind")]},
        {"colours": set[Colour], "digits": frozenset[Digit], "pairs": set[tuple[bool, bool]], "words": set[str]},
        {
            "pair": tuple[int, str],
            "by_colour": dict[Colour, bool],
            "by_id": dict[uuid.UUID, int],
            "any": dict[str, int],
        },
        {"path": pathlib.Path, "secret": pydantic.SecretStr, "data": bytes, "id": uuid.UUID, "at": datetime.time},
        {
            "id": Annotated[int, pydantic.Field(ge=-(2**63), le=2**64 - 1)],
            "x": Annotated[float, pydantic.Field(lt=1e308)],
        },
    ],
    ids=["recursive union", "union of unions", "sets", "records", "formats", "wide ranges"],
)
def test_pydantic_accepts_the_replies(model, fields):
    kind = pydantic.create_model("Reply", __base__=Closed, **{name: (each, ...) for name, each in fields.items()})
    for text in replies(model, kind.model_json_schema()):
        kind.model_validate_json(text)


@pytest.mark.parametrize(
    ("pattern", "limits"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", {}),
        (
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            {"max_digits": 5, "decimal_places": 2},
        ),
    ],
)
def test_the_decimals_of_pydantic_2_12(model, pattern, limits):
    kind = pydantic.TypeAdapter(Annotated[decimal.Decimal, pydantic.Field(**limits)])
    schema = {"type": "string", "pattern": pattern}
    for text in replies(model, schema, 20):
        kind.validate_json(text)
    assert model.can_say(model.constraint(json_format(schema)), '"-123.45"')


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
NUMBERS = {"type": "array", "items": [{"type": "integer"}, {"type": "null"}], "additionalItems": False}
KEY = {"$defs": {"key": {"type": "string", "propertyNames": {"$ref": "#/$defs/key"}}}}
SERVED = {
    "zod's e-mail": ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@example.org"),
    "zod's duration": ({"type": "string", "pattern": DURATION}, "P1DT2H"),
    "zod's record": ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": NUMBERS}, {}),
    "zod's optional": (record(a={"anyOf": [{"not": {}}, {"type": "boolean"}]}), {"a": True}),
    "zod's shared part": (record(a={"type": "boolean"}, b={"$ref": "#/properties/a"}), {"a": True, "b": False}),
    "password": ({"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)[\w\<]{4,8}$"}, "a<B1"),
    "keys": ({"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": {"const": 1}}, {"xy": 1}),
    "keys that cite themselves": (record(a={"const": {}, "propertyNames": {"$ref": "#/$defs/key"}}) | KEY, {"a": {}}),
    "one of two types": ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": record()}}, None),
    "anchor": (record(a={"$ref": "#it"}) | {"$defs": {"b": {"$anchor": "it", "const": 1}}}, {"a": 1}),
    "$id": ({"$id": "urn:x", "$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"const": 1}}}, 1),
    "inner $id": ({"$ref": "b.json", "$defs": {"b": {"$id": "b.json", "const": 1}}}, 1),
    "keywords as names": (record(pattern={"const": {"not": 1}}, id=True), {"pattern": {"not": 1}, "id": 2}),
    "whole floats": ({"type": "string", "maxLength": 2.0, "default": float("nan")}, "ab"),
    "long chain": (chain(2_400), True),
}


@pytest.mark.parametrize("name", SERVED)
def test_served_schemas(model, name):
    schema, example = SERVED[name]
    if "record" in name:
        schema = schema | {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert model.can_say(model.constraint(json_format(schema)), json.dumps(example))
    assert name == "long chain" or list(replies(model, schema))  # jsonschema would overflow its stack


@pytest.mark.parametrize(
    "draft", [jsonschema.Draft4Validator, jsonschema.Draft6Validator, jsonschema.Draft201909Validator]
)
def test_older_drafts(model, draft):
    above = {"minimum": 0, "exclusiveMinimum": True} if draft is jsonschema.Draft4Validator else {"exclusiveMinimum": 0}
    schema = record(pair={"$ref": "#/definitions/pair"}, one={"type": "integer", "maximum": 1, **above})
    schema |= {"$schema": draft.META_SCHEMA["$schema"], "definitions": {"pair": NUMBERS}}
    assert {json.loads(text)["one"] for text in replies(model, schema)} == {1}


@pytest.mark.parametrize("text", ["2024-02-29", "2000-02-29", "1900-02-29", "2023-04-31", "0000-01-01", "0001-12-31"])
def test_dates_are_those_of_the_calendar(model, text):
    try:
        exists = bool(datetime.date.fromisoformat(text))
    except ValueError:
        exists = False
    constraint = model.constraint(json_format({"type": "string", "format": "date-time"}))
    assert model.can_say(constraint, f'"{text}T23:59:59.5+01:00"') == exists


def test_keywords_that_ask_for_nothing_are_passed_over(model):
    unset = dict.fromkeys(["items", "enum", "minimum", "pattern", "anyOf", "$ref", "additionalProperties"])
    schema = json_format(record(a={"type": "string", "required": True} | unset, b={"const": None}))
    assert model.can_say(model.constraint(schema), '{"a": "x", "b": null}')
    assert not model.can_say(model.constraint(schema), '{"a": 1, "b": null}')
    assert not model.can_say(model.constraint(schema), '{"a": "x", "b": 1}')


def test_a_calls_text_is_not_taken_for_the_answers_set(model):
    tools = tool_rule([function("run", record(code={"type": "string"}))], "auto")
    constraint = model.constraint(json_format(record(tags={"type": "array", "uniqueItems": True})), tools)
    call = json.dumps({"name": "run", "arguments": {"code": "x =" + " " * 20 + "{a: 1}"}})
    assert model.can_say(constraint, f"<tool_call>\n{call}\n</tool_call>")


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        ("1", "1.0", False),
        ("1", "true", True),
        (str(2**60), str(2**60 + 1), True),
        ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}', False),
        pytest.param("[" * 1100 + "]" * 1100, "1", True, id="deep", marks=pytest.mark.slow),
    ],
)
def test_a_sets_members_are_compared_as_values(model, first, second, differ):
    constraint = model.constraint(json_format({"type": "array", "uniqueItems": True}))
    assert model.can_say(constraint, f"[{first}, {second}]") == differ


def test_a_set_holds_every_order_and_no_repeat(model):
    schema = {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "ab", 1, 12, [0]]}}
    assert model.can_say(model.constraint(json_format(schema)), '["ab", 12, "a", [0], 1]')
    for repeat in ('["a", "a"]', "[1, 12, 1]", "[[0], [0]]"):
        assert not model.can_say(model.constraint(json_format(schema)), repeat)
    assert all(len(json.loads(text)) == 5 for text in replies(model, schema | {"minItems": 5}))
    beside = record(once=schema, often={"type": "array"})
    assert model.can_say(model.constraint(json_format(beside)), '{"once": [1], "often": [1, 1]}')


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"not": {"const": 1}}, "not at #/properties/a is not supported"),
        ({"if": {"const": 1}, "then": False}, "if at #/properties/a"),
        ({"type": "array", "contains": {}}, "contains at #/properties/a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf at #/properties/a: its members may overlap"),
        ({"pattern": "(?<!x)y"}, "pattern at #/properties/a has a look-behind"),
        ({"items": {"pattern": "a{2,1}"}}, "pattern at #/properties/a/items: regex parse error"),
        ({"properties": {"b": {}, "c": {}}, "minProperties": 2}, "minProperties at #/properties/a"),
        ({"propertyNames": {"format": "uri"}}, "propertyNames at #/properties/a"),
        ({"propertyNames": {"anyOf": [{"$ref": "#/properties/a"}]}}, "propertyNames at #/properties/a"),
        ({"$ref": "http://[x"}, "$ref at #/properties/a"),
        ({"const": 2**53 + 1}, "const at #/properties/a"),
        ({"$ref": "https://example.org/schema"}, "$ref at #/properties/a names https://example.org/schema"),
        ({"type": "text"}, "type at #/properties/a must be"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "property 'a' is unsatisfiable"),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_keyword_and_its_place(model, part, message):
    with pytest.raises(ValueError, match=rf"^response_format cannot be enforced: .*{re.escape(message)}"):
        model.constraint(json_format(record(a=part)))


@pytest.mark.parametrize("part", [{"not": {"const": 1}}, {"pattern": "(?<!x)y"}, {"pattern": "a{2,1}"}])
def test_only_a_strict_tool_is_refused_for_a_keyword(model, part):
    loose = model.constraint(None, tool_rule([function("f", record(a=part))], "required"))
    assert model.can_say(loose, '<tool_call>\n{"name": "f", "arguments": {"a": "z"}}\n</tool_call>')
    with pytest.raises(ValueError, match=r"^tools\['f'\] cannot be enforced: \w+ at #/properties/a"):
        model.constraint(None, tool_rule([function("f", record(a=part), strict=True)], "auto"))


def doubling(levels):
    schema = {"type": "boolean"}
    for _ in range(levels):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (lambda: chain(5_000), r"2,500 \$ref targets"),
        (lambda: {"properties": dict.fromkeys(map(str, range(10_001)), True)}, "10,000 properties"),
        (lambda: {"enum": list(range(20_001))}, "20,000 enum values"),
        (lambda: {"const": "a" * 4_000_001}, "4,000,000 characters"),
        (lambda: {"pattern": "a" * 20_001}, "20,000 characters"),
        (lambda: doubling(40), "250,000 JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_llguidance_never_sees_the_schema(model, monkeypatch, schema, limit):
    monkeypatch.delattr(compiler, "trial")
    with pytest.raises(ValueError, match=f"^response_format has .*more than {limit}"):
        model.constraint(json_format(schema()))


def optional(count):
    return {"type": "object", "properties": {f"f{i}": {"const": 1} for i in range(count)}}


@pytest.mark.slow
def test_a_slow_schema_is_stopped(model, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 1)
    with pytest.raises(ValueError, match=r"^response_format takes more than 1 s"):
        model.constraint(json_format(optional(10_000)))


def test_a_crash_of_the_compiler_only_refuses_the_schema(model, monkeypatch):
    wait = trial._wait
    monkeypatch.setattr(trial, "_wait", lambda child, check: child.kill() or wait(child, check))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^response_format takes more than 10 s or 2 GiB"):
            model.constraint(json_format(optional(8_000)))
        monkeypatch.setattr(compiler, "trial", None)  # the refusal is remembered


def test_cancelling_kills_the_compiler(model, monkeypatch):
    cancelled, children, wait = threading.Event(), [], trial._wait

    def cancel_and_wait(child, check):
        children.append(child)
        cancelled.set()
        return wait(child, check)

    monkeypatch.setattr(trial, "_wait", cancel_and_wait)
    with pytest.raises(CancelledError):
        model.grammars.compile(json_format(optional(9_000)), None, Thinking.OVER, cancelled)
    assert [child.returncode for child in children] == [-9]


def test_a_schema_is_compiled_once_for_each_salt(model, monkeypatch):
    tried = []
    monkeypatch.setattr(compiler, "trial", lambda *arguments: tried.append(1) or trial.trial(*arguments))

    def compile_with(salt):
        return model.grammars.compile(json_format(optional(3)), None, Thinking.OVER, salt=salt)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_with, ["a", "b"] * 4))
    assert len(tried) == 2


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "array", "uniqueItems": True, "items": {"type": "boolean"}, "minItems": 3}, "uniqueItems"),
        ({"$ref": "#/properties/a"}, "no value fits"),
    ],
)
def test_a_dead_end_names_its_cause(model, part, message):
    with pytest.raises((AssertionError, ValueError), match=f"response_format cannot be .*{message}"):
        model.wander(model.constraint(json_format(record(z={"type": "boolean"}, a=part))), 0)


@pytest.mark.slow
def test_openais_largest_schema(model):
    """5,000 properties, 10 levels, 1,000 enum values and 120,000 characters."""
    date = {"type": "string", "format": "date-time"}
    schema = record(**{f"property_number_{i:05}": date if i else {"type": "boolean"} for i in range(4_990)})
    schema = record(choice={"enum": [f"value_{i:09}" for i in range(1_000)]}, rest=schema)
    for _ in range(8):
        schema = record(inner=schema)
    start = model.tokenizer.encode(
        '{"inner": ' * 8 + '{"choice": "value_000000999", "rest": {"property_number_00000": '
    )
    assert {model.text([token]) for token in model.allowed(model.constraint(json_format(schema)), start)} == {"t", "f"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema",
    [
        chain(60, lambda to: {"allOf": [record(a=to, b=to), record(a=to, b=to)]}),
        {"allOf": [{"anyOf": [{"required": [f"{i}a"]}, {"required": [f"{i}b"]}]} for i in range(60)]},
        chain(2_400, lambda to: {"items": {"items": to, "minItems": 1}, "allOf": [to]}),
        {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
    ],
    ids=["intersections", "alternatives", "depth", "regex"],
)
def test_a_small_schema_that_explodes_is_refused(model, schema):
    with pytest.raises((AssertionError, ValueError), match=r"response_format .* the schema"):
        model.wander(model.constraint(json_format(schema)), 0)
