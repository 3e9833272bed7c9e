"""The masks themselves, with no model. The server's tests show that speculation keeps the tokens."""

import json
import shutil
import threading

import jsonschema
import numpy as np
import pytest
import tokenizers

from specstream_jax import SamplingParams
from specstream_jax.api.grammar import needs_grammar
from specstream_jax.api.grammar.masks import Masks
from specstream_jax.text.calls.hermes import CALL, END_CALL
from specstream_jax.text.reply import END_THINK, THINK, ReplyParser, Thinking
from specstream_jax.text.tools import tool_rule
from tests.specstream_jax.engine.grammars import Model, function, json_format

SCHEMA = {
    "type": "object",
    "properties": {
        "name é": {"$ref": "#/$defs/short"},
        "tags": {"type": "array", "items": {"enum": ["red", "reddish", "blue"]}, "uniqueItems": True, "minItems": 2},
    },
    "required": ["name é", "tags"],
    "additionalProperties": False,
    "$defs": {"short": {"type": "string", "maxLength": 6}},
}
FORMAT = json_format(SCHEMA)
GOOD = '{"name é": "x", "tags": ["red", "blue"]}'
TOOLS = [function("f", SCHEMA, strict=True), function("g", SCHEMA)]


def call(name, arguments):
    return f'{CALL}\n{{"name": "{name}", "arguments": {arguments}}}\n{END_CALL}'


@pytest.fixture(scope="module")
def qwen3(test_data):
    return Model(test_data / "models" / "tokenizers" / "qwen3", 151_936)


@pytest.fixture(scope="module", params=["bytes", "qwen3", "internlm2"])
def model(request):
    if request.param == "bytes":
        return Model(request.getfixturevalue("talking_model"), 272)
    if request.param == "qwen3":
        return request.getfixturevalue("qwen3")
    return Model(request.getfixturevalue("test_data") / "models" / "tokenizers" / "internlm2", 92_544)


@pytest.fixture(scope="module", params=["one token", "special", "bytes", "straddling"])
def marked(request, talking_model, tmp_path_factory):
    """The same model, for each way to spell the markup."""
    folder = shutil.copytree(talking_model, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tags = [THINK, END_THINK, CALL, END_CALL]
    added = {"bytes": [], "straddling": ["<th", "ink>\n", ">\n", ">{", ">x", ".<"]}.get(request.param, tags)
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=request.param == "special") for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Model(folder, 272)


def test_whatever_is_allowed_fits_the_schema(model):
    for seed in range(8):
        tokens = model.wander(model.constraint(FORMAT), seed)
        assert all(model.tokenizer.token_bytes(token) and token not in model.tokenizer.special_ids for token in tokens)
        jsonschema.validate(json.loads(model.text(tokens)), SCHEMA)


def check_speculation(model, tokens, *arguments):
    plain = model.constraint(*arguments)
    expected = [model.allowed(plain, tokens[:length]) for length in range(len(tokens) + 1)]
    speculating, forbidden = model.constraint(*arguments), model.size - 1
    for length in range(0, len(tokens) + 1, 2):
        for dead_end in ([forbidden], [*tokens[length:], model.end, 9], [*tokens[length : length + 1], forbidden, 9]):
            model.allowed(speculating, tokens[:length], dead_end)
        for end in reversed(range(length, min(length + 5, len(tokens) + 1))):
            assert np.array_equal(model.allowed(speculating, tokens[:length], tokens[length:end]), expected[end])


def test_a_nodes_mask_is_the_same_committed_or_proposed(model):
    check_speculation(model, model.wander(model.constraint(FORMAT), 0), FORMAT)


def test_the_same_holds_across_markup(marked):
    tokens = marked.tokenizer.encode(f"{THINK}\nHm.{END_THINK}\nSo.{call('f', GOOD)} Done.")
    check_speculation(marked, tokens, None, tool_rule(TOOLS, "auto"), Thinking.POSSIBLE)


def test_a_required_call_has_valid_arguments(model):
    text = model.text(model.wander(model.constraint(None, tool_rule(TOOLS, "required", parallel=False)), 0))
    (found,) = ReplyParser(Thinking.OVER, True).push(text, last=True)
    jsonschema.validate(json.loads(found.arguments), SCHEMA)


def test_a_thought_is_free_but_cannot_end_the_reply(qwen3):
    thought = qwen3.tokenizer.encode("<think>Any words</think>")
    constraint = qwen3.constraint(FORMAT, thinking=Thinking.POSSIBLE)
    assert thought[0] in qwen3.allowed(constraint, [])
    assert thought[0] not in qwen3.allowed(qwen3.constraint(FORMAT), [])
    assert set(range(qwen3.size)) - set(qwen3.allowed(constraint, [], thought[:-1]).tolist()) == {qwen3.end}
    after = qwen3.allowed(constraint, thought[:1], thought[1:])
    assert {qwen3.tokenizer.decode([token]).strip()[:1] for token in after} == {"", "{"}


def test_the_answer_starts_where_the_thought_ends(marked):
    def can_say(text, thinking=Thinking.POSSIBLE, tools=None):
        return marked.can_say(marked.constraint(FORMAT, tools, thinking), text)

    assert can_say(GOOD)
    assert can_say(f"{THINK}\n<b> {CALL}.{END_THINK}\n\n{GOOD}")
    assert can_say(f"Hm{END_THINK}{GOOD}", Thinking.OPEN)
    assert not can_say(f"Hm{END_THINK}x{GOOD}", Thinking.OPEN)
    assert not can_say(f"{THINK}Hm")
    assert not can_say(f"<thing>{GOOD}")
    assert can_say(call("g", GOOD), tools=tool_rule(TOOLS, "required"))  # both tags start alike


def test_under_auto_text_is_free_and_a_strict_call_is_not(marked):
    def can_say(text, parallel=True):
        return marked.can_say(marked.constraint(None, tool_rule(TOOLS, "auto", parallel), Thinking.POSSIBLE), text)

    repeats = GOOD.replace("blue", "red")
    assert can_say("Any <b>text</b>, or <tool_call")
    assert can_say(f'So.{call("f", GOOD)} Then {{" this.{call("f", GOOD)}\n{call("g", "{}")} Done.')
    assert can_say(f"\n{THINK}I could write {CALL}x.{END_THINK}No.")
    for wrong in (call("f", "{}"), call("f", repeats), call("h", "{}"), f"{CALL}x", CALL):
        assert not can_say(f"So.{wrong}")
        assert not can_say(f'{call("f", GOOD)} {{" {wrong}')
    assert not can_say(f"{call('f', GOOD)}\n{call('f', GOOD)}", parallel=False)


def test_under_none_no_call_can_begin(marked):
    def can_say(tokens):
        return marked.can_say(marked.constraint(None, tool_rule(TOOLS, "none")), tokens)

    assert can_say(f"Any <b>text</b>. {END_CALL}")
    assert not can_say(f"So.{CALL}\n")
    assert not can_say([marked.end, *marked.tokenizer.encode(CALL)])  # as with ignore_eos
    assert not can_say([token for character in CALL for token in marked.tokenizer.encode(character)])


def test_allowed_tools_narrows_the_choice(marked):
    choice = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "g"}}]}
    tools = tool_rule(TOOLS, {"type": "allowed_tools", "allowed_tools": choice})
    assert needs_grammar(SamplingParams(), tools)
    assert marked.can_say(marked.constraint(None, tools), call("g", "{}"))
    assert not marked.can_say(marked.constraint(None, tools), call("f", GOOD))
    assert not needs_grammar(SamplingParams(), tool_rule(TOOLS[1:], "auto"))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^(.{1,80}\n?){1,40}$"},
        {"type": "string", "pattern": r"^([A-Za-z ,]{1,200}\.? ?){3,30}$"},
        {"type": "object", "properties": {f"f{i}": {"type": "string"} for i in range(700)}},
    ],
    ids=["lines", "sentences", "700 optional properties"],
)
def test_costly_masks_are_computed(qwen3, schema):
    value = "One line, and more. Then two." if schema["type"] == "string" else {"f3": "a", "f699": "b"}
    constraint = qwen3.constraint(json_format(schema))
    assert qwen3.can_say(constraint, json.dumps(value))


def test_a_round_does_not_wait_for_a_slow_mask(talking_model, monkeypatch):
    model, go_on, compute = Model(talking_model, 272), threading.Event(), Masks.at
    tokens = model.tokenizer.encode(GOOD)
    expected = model.allowed(model.constraint(FORMAT), tokens[:1])
    monkeypatch.setattr(Masks, "at", lambda masks, path: (not path or go_on.wait()) and compute(masks, path))
    constraint = model.constraint(FORMAT)
    try:
        assert model.allowed(constraint, []).size and constraint.ready([], patient=False)
        assert not model.allowed(constraint, [], tokens[:1]).size
        assert not constraint.ready(tokens[:1], patient=False)
    finally:
        go_on.set()
    assert constraint.ready(tokens[:1], patient=True)
    assert np.array_equal(model.allowed(constraint, tokens[:1]), expected)


def test_a_mask_that_raises_fails_only_its_own_reply(talking_model, monkeypatch):
    model = Model(talking_model, 272)
    failing, other = model.constraint(FORMAT), model.constraint(FORMAT)
    with monkeypatch.context() as patch:
        patch.setattr(Masks, "at", lambda masks, path: 1 / 0)
        assert failing.ready([], patient=True) and not model.allowed(failing, []).size
    assert "response_format cannot be enforced" in failing.fault([])
    assert model.can_say(other, GOOD)
