"""/v1/messages, through Anthropic's client. Claude Code's requests are as its docs and public bug reports give them."""

import json
import uuid

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.specstream_jax.serving.servers import HI, KEY, OTHER_KEY, SMALL, eventually, serving

END = "<|im_end|>"
# Like Qwen3.5's, it refuses a later system message.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}{% for m in messages %}"
    "{{ raise_exception('System first.') if m.role == 'system' and not loop.first }}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CHUNK = SMALL["chunk_tokens"]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(talking_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = SMALL | {"device_kv_bytes": 900_000, "host_kv_bytes": "64MiB", "max_body_bytes": "1MiB"}
    with serving(talking_model, folder, chat_template=folder / "template.jinja", **flags) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=120)
        yield server


def ask(server, text, stream=False, messages=HI, beta=False, extra=(), **fields):
    """The reply in which the model writes `text`. It is checked against the client's types, and so is each event."""
    api = server.anthropic.beta.messages if beta else server.anthropic.messages
    call = {"model": "m", "max_tokens": 200, "messages": messages, **fields}
    call["extra_body"] = {"seed": server.script(text), **dict(extra)}
    if not stream:
        response = api.with_raw_response.create(**call)
        Message.model_validate(response.http_response.json(), strict=True)
        return response.parse()
    with api.stream(**call) as events:
        first = next(events).message.usage.model_copy()
        reply = events.get_final_message()
    assert first.input_tokens == reply.usage.input_tokens > 0
    assert first.cache_read_input_tokens == reply.usage.cache_read_input_tokens
    return reply


def raw_events(server, **fields):
    status, text = server.call("/v1/messages", {"max_tokens": 200, "messages": HI, "stream": True} | fields)
    assert status == 200, text
    events = []
    for frame in text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.cache_creation_input_tokens


def text_block(text, **more):
    return {"type": "text", "text": text, **more}


@both_ways
def test_a_tool_loop_finds_its_first_turn_cached(server, stream):
    call = {"system": f"You are {uuid.uuid4()}.", "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    first = ask(server, f"<think>Look.</think>Wait.{CALL}{CALL}{END}", stream, **call)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Look.", "Wait.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Oslo"})] * 2
    assert uses[0].id != uses[1].id and thought.signature
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens
    assert prompt_tokens(first) == server.anthropic.messages.count_tokens(model="m", messages=HI, **call).input_tokens

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun"} for use in uses]
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(server, f"Sunny.{END}", stream, history, **call)
    assert ([block.text for block in second.content], second.stop_reason) == (["Sunny."], "end_turn")
    assert second.usage.output_tokens == len("Sunny.") + 1
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) + first.usage.output_tokens - 2 * CHUNK


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True], ids=["whole", "streamed"])
def test_claude_codes_turns_each_find_the_one_before_cached(server, stream):
    user = json.dumps({"device_id": "d", "account_uuid": "", "session_id": str(uuid.uuid4())})
    history = [{"role": "user", "content": [text_block("Weather?")]}]
    known = 0
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cc_version=2.1.301.f23; cc_entrypoint=cli; cch={turn:05};"
        reminder = f"<total_tokens>{9 - turn} left</total_tokens>"
        reply = ask(
            server,
            f"<think>I should look at the weather there, and then answer.</think>{CALL}{END}",
            stream,
            [*history, {"role": "system", "content": [text_block(reminder, **CACHED)]}],
            beta=True,
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
            system=[text_block(billing), text_block("You code.", **CACHED)],
            tools=[WEATHER | CACHED, SEARCH],
            max_tokens=32_000,
            metadata={"user_id": user},
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra={"safeguards": [{"type": "dangerous_tool_use"}]},
        )
        thought, use = reply.content
        assert (thought.thinking, reply.stop_reason) == ("", "tool_use")
        # That takes in the last reply, whose thought only the signature held.
        assert reply.usage.cache_read_input_tokens > known - 2 * CHUNK
        known = prompt_tokens(reply) + reply.usage.output_tokens
        result = {"type": "tool_result", "tool_use_id": use.id, "content": [IMAGE] if turn else "Sun"}
        history += [{"role": "system", "content": reminder}, {"role": "assistant", "content": reply.content}]
        history.append({"role": "user", "content": [result]})


def test_end_users_and_keys_are_kept_apart(server):
    def cached(user, key=KEY):
        client = server.anthropic.with_options(api_key=key)
        call = {"model": "m", "max_tokens": 0, "messages": HI, "system": "A secret. " * 10}
        reply = client.messages.create(**call, metadata={"user_id": user})
        assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
        return reply.usage.cache_read_input_tokens > 0

    assert [cached("a"), cached("a"), cached("b"), cached("a", OTHER_KEY)] == [False, True, False, False]


@both_ways
def test_why_a_reply_stopped(server, stream):
    reply = ask(server, "One, two; three", stream, stop_sequences=["!", "; "])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One, two", "stop_sequence", "; ")
    reply = ask(server, "One, two", stream, max_tokens=3)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One", "max_tokens", None)
    reply = ask(server, CALL, stream, max_tokens=len(CALL) - 17, tools=[WEATHER])
    assert reply.stop_reason == "max_tokens"


def test_a_client_is_not_told_to_run_half_a_call(server):
    broken = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", oops}}</tool_call>'
    reply = ask(server, broken + CALL + END, True, tools=[WEATHER])
    assert [block.type for block in reply.content] == ["tool_use", "text", "tool_use"]
    assert reply.stop_reason == "end_turn"


@pytest.mark.slow
def test_the_end_of_the_context(server):
    longest = server.client.models.retrieve("m").max_model_len
    empty = server.anthropic.messages.count_tokens(model="m", messages=[{"role": "user", "content": ""}]).input_tokens

    def of_length(tokens):
        return ask(server, "abcdef", messages=[{"role": "user", "content": "x" * (tokens - empty)}], max_tokens=32_000)

    reply = of_length(longest - 2)
    assert (reply.content[0].text, reply.stop_reason) == ("ab", "model_context_window_exceeded")
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {longest} tokens > {longest - 1} maximum"
    ):
        of_length(longest)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        of_length(100 * longest)


@pytest.mark.slow
def test_a_forced_call_and_a_format(server):
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (use,) = ask(server, "", tools=[WEATHER], tool_choice=choice).content
        assert use.input == {"city": "Oslo"}
    reply = ask(server, "", output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(reply.content[0].text) == {"city": "Oslo"}


def test_a_last_message_of_the_assistants_is_continued(server):
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    reply = ask(server, f" late.{END}", messages=begun)
    assert reply.content[0].text == " late."
    assert prompt_tokens(reply) == len("1user\nHi21assistant\nIt is")


def test_events_come_in_order_with_pings_between(server):
    seed = server.script(f"<think>a</think>b{CALL}{END}")
    events = raw_events(server, seed=seed, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
    events = [EVENT.validate_python(event, strict=True) for event in events if event["type"] != "ping"]
    outline = [(event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert {"type": "ping"} in raw_events(server, seed=server.script(f"ab{END}", pause=0.25))


def test_a_failure_in_a_stream_is_an_error_event(server):
    last = raw_events(server, seed=server.script("a", fault="No way on."))[-1]
    assert "No way on." in ErrorResponse.model_validate(last).error.message


def test_a_disconnection_cancels(server):
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    seed = server.script("a" * 500, pause=0.05)
    call = {"model": "m", "max_tokens": 500, "messages": HI, "extra_body": {"seed": seed}}
    with server.anthropic.messages.stream(**call) as events:
        next(events)
    assert eventually(lambda: server.metric("vllm:request_success_total", finished_reason="abort") - before) == 1


@pytest.mark.parametrize("path", ["/v1/messages?beta=true", "/v1/messages/count_tokens?beta=true"])
def test_every_refusal_has_anthropics_shape(server, path):
    def refusal(body, key=KEY, path=path):
        status, text = server.call(path, body, key)
        assert json.loads(text)["type"] == "error"
        return status, json.loads(text)["error"]["type"]

    body = {"max_tokens": 1, "messages": HI}
    assert refusal(body, key="wrong") == (401, "authentication_error")
    assert refusal(body | {"model": "claude-haiku-4-5"}) == (404, "not_found_error")
    assert refusal(body, path="/v1/messages/batches") == (404, "not_found_error")
    assert refusal(b"{") == (400, "invalid_request_error")
    with pytest.raises(anthropic.APIStatusError) as refused:
        server.anthropic.post(path, body=body | {"system": " " * (1 << 20)}, cast_to=object)
    assert (refused.value.status_code, refused.value.body["error"]["type"]) == (413, "request_too_large")


def test_either_header_may_hold_the_key(server):
    def count(api_key, token):
        headers = {"X-Api-Key": api_key, "Authorization": f"Bearer {token}"}
        return server.anthropic.messages.count_tokens(model="m", messages=HI, extra_headers=headers).input_tokens

    assert count(KEY, "wrong") == count("wrong", KEY) > 0
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        count("wrong", "wrong")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": []}, "messages must be"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0] must be"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0] is an image"),
        ({"messages": [{"role": "user", "content": [{"type": []}]}]}, "messages[0].content[0] must be"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "content[0].tool_use_id"),
        ({"system": 3}, "system must be"),
        ({"thinking": True}, "thinking must be"),
        ({"stop_sequences": "a"}, "stop_sequences must be"),
        ({"output_config": {"effort": "all"}}, "output_config.effort"),
        ({"tools": [{"name": "f"}]}, "tools[0] must be"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "server tool"),
        ({"tools": [WEATHER], "tool_choice": "auto"}, "tool_choice must be"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ],
)
def test_a_bad_field_is_named(server, fields, named):
    status, text = server.call("/v1/messages", {"max_tokens": 1, "messages": HI} | fields)
    assert status == 400 and named in ErrorResponse.model_validate_json(text).error.message
