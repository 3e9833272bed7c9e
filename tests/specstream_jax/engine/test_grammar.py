"""The masks themselves, with no model. The server's tests show that speculation keeps the tokens."""

import json

import jsonschema
import numpy as np
import pytest

from specstream_jax.api.grammar import Grammars
from specstream_jax.text import load_tokenizer
from specstream_jax.text.reply import ReplyParser, Thinking
from specstream_jax.text.tools import tool_rule

SCHEMA = {
    "type": "object",
    "properties": {"name é": {"$ref": "#/$defs/short"}, "ok": {"type": "boolean"}},
    "required": ["name é", "ok"],
    "additionalProperties": False,
    "$defs": {"short": {"type": "string", "maxLength": 6}},
}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


class Model:
    def __init__(self, folder, size):
        self.tokenizer, self.size = load_tokenizer(folder), size
        self.end = self.tokenizer.vocabulary()["<|im_end|>"]
        self.grammars = Grammars(self.tokenizer, size, {self.tokenizer.eos_token_id, self.end})

    def constraint(self, response_format=FORMAT, tools=None, thinking=Thinking.OVER):
        return self.grammars.compile(response_format, tools, thinking).constraint(0)

    def allowed(self, constraint, tokens, path=()):
        allowed = constraint.edit(tokens, path).allowed
        return np.arange(self.size) if allowed is None else np.flatnonzero(allowed)

    def wander(self, constraint, seed):
        """Any allowed token is as likely as another, until a stop token is allowed."""
        tokens, random = [], np.random.default_rng(seed)
        while self.end not in (allowed := self.allowed(constraint, tokens)):
            tokens.append(int(random.choice(allowed)))
        return tokens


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


def test_whatever_is_allowed_fits_the_schema(model):
    for seed in range(8):
        tokens = model.wander(model.constraint(), seed)
        assert all(model.tokenizer.token_bytes(token) and token not in model.tokenizer.special_ids for token in tokens)
        jsonschema.validate(json.loads(model.tokenizer.decode(tokens)), SCHEMA)


def test_a_nodes_mask_is_the_same_committed_or_proposed(model):
    tokens, plain = model.wander(model.constraint(), 0), model.constraint()
    expected = [model.allowed(plain, tokens[:length]) for length in range(len(tokens) + 1)]
    speculating, forbidden = model.constraint(), model.size - 1
    for length in range(0, len(tokens) + 1, 2):
        for dead_end in ([forbidden], [*tokens[length:], model.end, 9], [*tokens[length : length + 1], forbidden, 9]):
            model.allowed(speculating, tokens[:length], dead_end)
        for end in reversed(range(length, min(length + 5, len(tokens) + 1))):
            assert np.array_equal(model.allowed(speculating, tokens[:length], tokens[length:end]), expected[end])


def test_a_required_call_has_valid_arguments(model):
    tools = tool_rule([{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "required")
    text = model.tokenizer.decode(model.wander(model.constraint(None, tools), 0))
    (call,) = ReplyParser(Thinking.OVER, True).push(text, last=True)
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


def test_a_thought_is_free_but_cannot_end_the_reply(qwen3):
    thought, constraint = (
        qwen3.tokenizer.encode("<think>Any words</think>"),
        qwen3.constraint(thinking=Thinking.POSSIBLE),
    )
    assert thought[0] in qwen3.allowed(constraint, [])
    assert thought[0] not in qwen3.allowed(qwen3.constraint(), [])
    assert set(range(qwen3.size)) - set(qwen3.allowed(constraint, [], thought[:-1]).tolist()) == {qwen3.end}
    after = qwen3.allowed(constraint, thought[:1], thought[1:])
    assert {qwen3.tokenizer.decode([token]).strip()[:1] for token in after} == {"", "{"}


def test_a_keyword_that_cannot_be_enforced_is_named(model):
    schema = {"type": "array", "uniqueItems": True}
    with pytest.raises(ValueError, match=r"response_format.*uniqueItems"):
        model.constraint({"type": "json_schema", "json_schema": {"schema": schema}})


def test_a_pattern_with_look_ahead_is_passed_over_only_in_a_tool(qwen3):
    schema = {"properties": {"pattern": {"type": "string", "pattern": "^(?!x)[0-9]+$"}}, "required": ["pattern"]}
    tools = tool_rule([{"type": "function", "function": {"name": "f", "parameters": schema}}], "required", True)
    qwen3.constraint(None, tools)
    with pytest.raises(ValueError, match="look-ahead"):
        qwen3.constraint({"type": "json_schema", "json_schema": {"schema": schema}})
