"""The routes' text handling, with no engine."""

from concurrent.futures import CancelledError

import pytest

from checkpoints_convert import open_checkpoint
from specstream_jax.api.grammar.budget import Budget
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.engine.opening import load_text
from specstream_jax.protocols import generation
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.completions import Completion
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.tokens import detokenize, tokenize

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def maker(talking_model):
    checkpoint = open_checkpoint(str(talking_model))
    return RequestMaker(checkpoint, *load_text(Options(model=str(talking_model)), checkpoint.folder), 1024, 512)


def test_tokenize_takes_a_chat_as_the_chat_route_does(maker):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    answer = tokenize(body | {"add_special_tokens": False}, maker)
    assert answer == tokenize(body, maker)
    assert answer["max_model_len"] == 512


def test_every_route_refuses_a_huge_text_by_its_characters(maker):
    text = "word " * 10_000
    for kind, body in [(Completion, {"prompt": text}), (Chat, {"messages": [{"role": "user", "content": text}]})]:
        with pytest.raises(ValueError, match=r"characters.*maximum context length is 1024"):
            kind(body, maker, "m").prepare()
        with pytest.raises(ValueError, match=r"characters.*maximum context length is 1024"):
            tokenize(body, maker)


def test_the_token_routes_have_a_limit(maker):
    token = maker.tokenizer.encode("a")[0]
    assert detokenize({"tokens": [token] * 20_000}, maker) == {"prompt": "a" * 20_000}
    with pytest.raises(ValueError, match="at most 262,144"):
        detokenize({"tokens": [token] * 262_145}, maker)


def test_a_calls_size_is_bounded_before_its_requests_are_made(maker, monkeypatch):
    monkeypatch.setattr(generation, "MAX_PROMPT_TOKENS", 600)
    monkeypatch.setattr(generation, "MAX_LISTED_IDS", 20)
    fits = {"prompt": [[5] * 100] * 2, "n": 3, "logit_bias": dict.fromkeys(map(str, range(10)), 1)}
    call = Completion(fits, maker, "m")
    call.prepare()
    assert len(call.generation.requests) == 6
    for more, message, made in [({"n": 4}, "n times", 4), ({"stop_token_ids": [1]}, "prompts times", 0)]:
        call = Completion(fits | more, maker, "m")
        with pytest.raises(ValueError, match=message):
            call.prepare()
        assert len(call.generation.requests) == made


def test_a_hang_up_stops_the_preparation_between_prompts(maker, monkeypatch):
    call = Completion({"prompt": ["a"] * 100}, maker, "m")
    made = []

    def make_choices(prompt, *more):
        made.append(prompt)
        call.generation.cancelled.set()
        return []

    monkeypatch.setattr(maker, "make_choices", make_choices)
    with pytest.raises(CancelledError):
        call.prepare()
    assert len(made) == 1


def test_fields_of_openais_that_ask_for_nothing_are_taken(maker):
    idle = {"best_of": 2, "verbosity": "medium", "prompt_cache_options": {"ttl": "30m"}}
    assert Completion({"prompt": "a", "n": 2} | idle, maker, "m").generation.choices == 2
    with pytest.raises(ApiError, match="best_of is not supported"):
        Completion({"prompt": "a"} | idle, maker, "m")


def test_no_field_smuggles_json_past_the_bodys_limits(maker):
    with pytest.raises(ValueError, match="stream_options must be a JSON object"):
        Completion({"prompt": "a", "stream_options": "{}"}, maker, "m")
    with pytest.raises(ValueError, match=r"chat_template_kwargs .* must be a dict"):
        tokenize({"messages": HI, "chat_template_kwargs": "{}"}, maker)


def test_only_a_request_with_a_grammar_waits_behind_other_schemas(maker):
    def waits(strict=False, **more):
        tools = [{"type": "function", "function": {"name": "f", "strict": strict}}]
        return Chat({"messages": HI, "tools": tools} | more, maker, "m").constrained

    assert not waits() and not waits(response_format={"type": "text"})
    assert waits(strict=True) and waits(tool_choice="required") and waits(response_format={"type": "json_object"})


def test_a_calls_schema_is_read_once_for_all_its_prompts(maker, monkeypatch):
    measure, measured = Budget.measure, []
    monkeypatch.setattr(Budget, "measure", lambda *arguments: measured.append(1) or measure(*arguments))
    call = Completion({"prompt": ["a", "b", "c"], "response_format": {"type": "json_object"}}, maker, "m")
    call.prepare()
    assert len(measured) == 1 and all(request.logits_processors for request in call.generation.requests)
