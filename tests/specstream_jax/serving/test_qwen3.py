"""Thinking and tools on Qwen3's real tokenizer and template."""

import json
import shutil

import jsonschema
import numpy as np
import pytest

from tests import tiny
from tests.specstream_jax.serving.servers import FORMAT, HI, SCHEMA, SMALL, gather, serving

VOCAB, END = 151_936, "<|im_end|>"
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def server(test_data, tmp_path_factory):
    def widen(name, tensor):
        return np.random.default_rng(0).normal(0, 0.1, (VOCAB, tensor.shape[1])) if len(tensor) == 272 else tensor

    folder = tiny.variant(tmp_path_factory.mktemp("qwen3"), change=widen, vocab_size=VOCAB, eos_token_id=151_645)
    for path in (test_data / "models" / "tokenizers" / "qwen3").iterdir():
        shutil.copyfile(path, folder / path.name)
    flags = SMALL | {"device_kv_bytes": 2 << 20, "host_kv_bytes": 0}
    with serving(folder, folder, {"ALL_BUCKETS": "1"}, **flags) as server:
        yield server


def valid(reply):
    """The client builds its types without checking them."""
    return type(reply).model_validate_json(reply.to_json(), strict=True)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(server, request):
    """Has the model write `text`. Returns the message, the finish reason and the prompt, and sets `ask.usage`."""

    def ask(messages, text, template_kwargs=None, **fields):
        extra = {"return_token_ids": True, "chat_template_kwargs": template_kwargs, "cache_salt": str(request.param)}
        call = {"model": "m", "messages": messages, "seed": server.script(text), "temperature": 0, "extra_body": extra}
        call |= {"stream": True, "stream_options": {"include_usage": True}} if request.param else {}
        answer = server.client.chat.completions.create(**call, **fields)
        if request.param:
            chunks = [valid(chunk) for chunk in answer]
            ask.usage = chunks[-1].usage
            (message,), ids = gather(chunks), chunks[0].prompt_token_ids
            assert [call.index for call in message["tool_calls"]] == list(range(len(message["tool_calls"])))
            reason = message["finish_reason"]
            message["tool_calls"] = [call.model_dump(exclude={"index"}) for call in message["tool_calls"]]
        else:
            ask.usage = valid(answer).usage
            assert "refusal" in answer.choices[0].message.model_fields_set
            (choice,), ids = answer.choices, answer.prompt_token_ids
            message, reason = choice.message.model_dump(), choice.finish_reason
        assert message.get("reasoning") == message.get("reasoning_content")
        message = {"role": "assistant"} | {
            key: message.get(key) or None for key in ("content", "reasoning", "tool_calls")
        }
        return message, reason, json.loads(server.call("/detokenize", {"tokens": ids})[1])["prompt"]

    return ask


def call(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


def calls(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def results(message, *texts):
    pairs = zip(message["tool_calls"], texts, strict=True)
    return [message, *({"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in pairs)]


def test_a_tool_loop_of_three_turns(ask):
    first = f"<think>\nTwo cities.\n</think>\n\n{call('weather', city='Oslo')}\n{call('weather', city='北京')}{END}"
    message, reason, opening = ask(HI, first, tools=TOOLS)
    assert (message["content"], message["reasoning"], reason) == (None, "Two cities.", "tool_calls")
    assert calls(message) == [("weather", {"city": "Oslo"}), ("weather", {"city": "北京"})]
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    before = ask.usage
    assert before.completion_tokens_details.reasoning_tokens == len(
        ["<think>", "\n", "Two", " cities", ".\n", "</think>"]
    )

    history, second = [*HI, *results(message, "snow", "sun")], f"And the time.\n{call('clock')}{END}"
    message, reason, prompt = ask(history, second, tools=TOOLS)
    assert prompt.startswith(opening + first)  # the model reads back what it wrote, so its KV can be reused
    assert ask.usage.prompt_tokens_details.cached_tokens > before.prompt_tokens
    assert ask.usage.completion_tokens_details.reasoning_tokens == 0
    assert "snow\n</tool_response>\n<tool_response>\nsun" in prompt
    assert (message["content"], calls(message), reason) == ("And the time.", [("clock", {})], "tool_calls")

    message, reason, last = ask([*history, *results(message, "noon")], f"Snow at noon.{END}", tools=TOOLS)
    assert last.startswith(prompt + second)
    assert (message["content"], message["tool_calls"], reason) == ("Snow at noon.", None, "stop")


def test_a_malformed_call_comes_back_as_text(ask):
    text = '<tool_call>\n{"name": weather}\n</tool_call>'
    message, reason, _ = ask(HI, text + END, tools=TOOLS)
    assert (message["content"], message["tool_calls"], reason) == (text, None, "stop")


def test_with_thinking_off_the_answer_is_content(ask):
    message, _, prompt = ask(HI, f"Hello{END}", {"enable_thinking": False})
    assert prompt.endswith("</think>\n\n")
    assert (message["content"], message["reasoning"]) == ("Hello", None)


def test_json_comes_after_the_thought(ask):
    message, reason, _ = ask(HI, "<think>\nNot JSON.\n</think>\n\nNor this.", response_format=FORMAT)
    assert (message["reasoning"], reason) == ("Not JSON.", "stop")
    jsonschema.validate(json.loads(message["content"]), SCHEMA)


def test_a_required_call_is_made_though_the_model_would_talk(ask):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    message, reason, _ = ask(HI, "<think>\nNo.\n</think>\n\nI would rather not.", **fields)
    assert (message["content"], message["reasoning"], reason) == (None, "No.", "tool_calls")
    assert [name for name, _ in calls(message)] in (["weather"], ["clock"])


def test_a_stop_string_bounds_the_answer_and_not_the_thought(ask):
    message, reason, _ = ask(HI, f"<think>\nOne.\nTwo.\n</think>\n\nYes.\nNo.{END}", stop="\n")
    assert (message["reasoning"], message["content"], reason) == ("One.\nTwo.", "Yes.", "stop")


def test_logprobs_join_up_to_the_content(server):
    seed = server.script(f"<think>\nHm.\n</think>\n\nSwift 社区非常活跃{END}")
    fields = {"model": "m", "messages": HI, "seed": seed, "logprobs": True, "top_logprobs": 1, "stop": "常活"}
    (choice,) = valid(server.client.chat.completions.create(**fields)).choices
    (streamed,) = gather(map(valid, server.client.chat.completions.create(**fields, stream=True)))
    assert choice.message.content == streamed["content"] == "Swift 社区非"
    for entries in (choice.logprobs.content, streamed["logprobs"]):
        assert [entry.token for entry in entries] == ["Swift", " ", "社", "区", "非"]
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Swift 社区非"
