"""/v1/responses from a body to its events, against the types of OpenAI's client. Tokens are given, so no model runs."""

import json

import openai
import pydantic
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.request import SampledToken
from specstream_jax.engine.opening import open_models
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.fields import blaming_the_client
from specstream_jax.protocols.responses.adapter import Responses
from specstream_jax.protocols.routes import dialect_at
from specstream_jax.text.messages import MAX_MESSAGES, MAX_VALUES
from tests.specstream_jax.serving.servers import SMALL, serving
from tests.specstream_jax.text.replies import xml_call

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
END = "<|im_end|>"
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{{ verbosity }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
LARK = 'start: "BEGIN" /(.|\\n)*/'
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": LARK}}
DOCS = {"type": "namespace", "name": "mcp__docs__", "description": "Manuals.", "tools": [WEATHER, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
HI = [{"role": "user", "content": "Hi"}]
# What Codex CLI sends with every request.
CODEX = {
    "instructions": "Be brief.",
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": None,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "high"},
    "client_metadata": {"x-codex-installation-id": "1"},
}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def checked(events):
    """The last response. Events must fit the client's types and its accumulator, and add up to the items."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    client = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        client.handle_event(EVENT.validate_python(event, strict=True))
    response = events[-1]["response"]
    ids = [item["id"] for item in response["output"]]
    assert len(set(ids)) == len(ids)
    for index, item in enumerate(response["output"]):
        added, *middle, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert done["item"] == item
        assert {added["item"]["id"], *(event["item_id"] for event in middle)} == {item["id"]}
        assert added["item"].get("call_id") == item.get("call_id")
        if middle and item["status"] == "completed":
            text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
            assert "".join(event.get("delta", "") for event in middle) == text
    return response


@pytest.fixture(scope="module")
def maker(talking_model):
    target, _, *text = open_models(Options.from_keywords(model=talking_model, chat_template=TEMPLATE))
    return RequestMaker(target, *text, 4096, 4096)


def prepared(maker, **fields):
    body = {"input": HI} | fields
    with blaming_the_client(body):
        adapter = Responses(body, maker, "m")
        adapter.prepare()
    return adapter


def prompt(maker, **fields):
    (request,) = prepared(maker, **fields).generation.requests
    return b"".join(map(maker.tokenizer.token_bytes, request.tokens)).decode()


def streamed(maker, text, **fields):
    ids = maker.tokenizer.encode(text, add_special_tokens=False)
    adapter = prepared(maker, stream=True, max_output_tokens=len(ids), **fields)
    (request,) = adapter.generation.requests
    events = list(adapter.opening_events())
    for token in ids:
        request.extend([SampledToken(token)])
        events += adapter.events(adapter.generation.read(0, request.take_delta()))
    return [*events, *adapter.closing_events()]


def answer(maker, text, stream, **fields):
    if stream:
        return checked(streamed(maker, text, **fields))
    ids = maker.tokenizer.encode(text, add_special_tokens=False)
    adapter = prepared(maker, max_output_tokens=len(ids), **fields)
    (request,) = adapter.generation.requests
    request.extend(list(map(SampledToken, ids)))
    response = json.loads(b"".join(adapter.answer({0: request.take_delta()})))
    Response.model_validate(response, strict=True)
    return response


def replayed(response):
    """As Codex sends items back."""
    return [{key: value for key, value in item.items() if key not in ("id", "status")} for item in response["output"]]


@both_ways
def test_a_reply_comes_as_items_and_goes_back_as_the_same_tokens(maker, stream):
    text = f"<think>Hm.</think>Wait.{call('weather', city='Oslo')}{call('patch', input='a')}{END}"
    fields = {"tools": [WEATHER, PATCH], "instructions": "Be brief."}
    response = answer(maker, text, stream, **fields)
    thought, message, function, custom = response["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert message["content"][0]["text"] == "Wait."
    assert (function["name"], function["arguments"]) == ("weather", '{"city": "Oslo"}')
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a")
    assert response["status"] == "completed"
    assert response["usage"]["output_tokens"] == len(text) - len(END) + 1
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>Hm.</think>")
    results = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"},
    ]
    expected = f"{prompt(maker, **fields)}{text}<|im_start|>tool\nRain{END}<|im_start|>tool\nDone{END}"
    for items in (response["output"], replayed(response)):
        assert prompt(maker, input=[*HI, *items, *results], **fields).startswith(expected)


def test_codexs_fields_and_developer_role_are_taken(maker):
    items = [said("developer", "Ask first."), said("user", "Hi"), said("assistant", "Yes?"), said("user", "Go")]
    text = prompt(maker, input=items, **CODEX | {"reasoning": {"effort": "low", "summary": "auto"}})
    assert text.startswith("lowhigh<|im_start|>system\nBe brief.")
    assert "developer" not in text
    assert text.index("Ask first.") < text.index("user\nHi") < text.index("assistant\nYes?") < text.index("user\nGo")
    later = prompt(maker, input=[*items, said("developer", "Now act.")], **CODEX | {"reasoning": {"effort": "low"}})
    assert later.startswith(text.removesuffix("assistant\n"))
    assert "Now act." in later


@both_ways
def test_hosted_tools_are_passed_over_and_namespaces_flattened(maker, stream):
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "image_generation"}]
    assert prompt(maker, tools=hosted, input=[*HI, {"type": "web_search_call"}], tool_choice="auto") == prompt(maker)
    fields = {"tools": [WEATHER, *hosted, DOCS]}
    text = call("mcp__docs__weather", city="Oslo") + call("weather", city="Oslo") + END
    response = answer(maker, text, stream, **fields)
    assert response["tools"] == [WEATHER, DOCS]
    assert [(item["name"], item.get("namespace")) for item in response["output"]] == [
        ("weather", "mcp__docs__"),
        ("weather", None),
    ]
    again = prompt(maker, input=[*HI, *replayed(response)], **fields)
    assert text in again
    assert '"name": "mcp__docs__patch"' in again
    assert "Manuals." in again


def test_a_custom_tools_text_is_unquoted_as_it_comes(maker):
    text = 'BEGIN\n+"é" \\ 😀\t\\u0041'
    events = streamed(maker, call("patch", input=text) + END, tools=[PATCH])
    assert checked(events)["output"][0]["input"] == text
    assert [event["delta"] for event in events if "delta" in event] == list(text)
    assert json.dumps(LARK)[1:-1] in prompt(maker, tools=[PATCH])


@both_ways
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (call("patch", diff="a"), "a"),
        (call("patch", note="b", input="a"), "a"),
        (call("patch", a=1), '{"a": 1}'),
        (xml_call("patch", input='a\n"b"'), 'a\n"b"'),
    ],
)
def test_a_custom_tool_gets_its_text_however_it_was_wrapped(maker, stream, text, expected):
    assert answer(maker, text + END, stream, tools=[PATCH])["output"][0]["input"] == expected


def test_a_call_that_is_cut_short_cannot_be_run(maker):
    text = call("patch", input="delete old/file").partition("/file")[0]
    events = streamed(maker, text, tools=[PATCH])
    response = checked(events)
    unfinished, message = response["output"]
    assert events[-1]["type"] == "response.incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (unfinished["status"], unfinished["input"]) == ("incomplete", "")
    assert (message["status"], message["content"][0]["text"]) == ("incomplete", text)


def test_a_tools_image_gets_a_placeholder(maker):
    output = [{"type": "input_text", "text": "Here:"}, IMAGE]
    items = [
        *HI,
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": ""},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    text = prompt(maker, input=items, tools=[WEATHER])
    assert "tool\nHere:\n[An image was left out" in text
    assert "AAAA" not in text


@both_ways
def test_the_local_shell_and_tool_search_are_run_by_the_client(maker, stream):
    tools = [{"type": "local_shell"}, SEARCH]
    text = call("local_shell", command=["ls"]) + call("tool_search", city="Oslo") + END
    response = answer(maker, text, stream, tools=tools)
    shell, search = response["output"]
    assert shell["action"] == {"type": "exec", "command": ["ls"], "env": {}}
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    items = [
        *HI,
        *replayed(response),
        {"type": "function_call_output", "call_id": shell["call_id"], "output": "a.txt"},
        {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client", "tools": [DOCS]},
    ]
    assert text in prompt(maker, input=items, tools=tools)
    (found,) = answer(maker, call("mcp__docs__patch", input="a") + END, stream, input=items, tools=tools)["output"]
    assert (found["type"], found["namespace"]) == ("custom_tool_call", "mcp__docs__")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole history"),
        ({"conversation": "conv_1"}, "conversation", "send the whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "send the whole history"),
        ({"input": [{"id": "msg_1"}]}, "input", "send the whole history"),
        ({"background": True}, "background", "stream it"),
        ({"messages": HI}, "messages", "Use input"),
        ({"n": 2}, "n", "not supported"),
        ({"input": None}, "input", "missing"),
        ({"input": []}, "input", "no message"),
        ({"input": HI * (MAX_MESSAGES + 1)}, "input", "the limit"),
        ({"input": ["Hi"]}, "input", "input[0] must be an item"),
        ({"input": [{"type": []}]}, "input", "input[0].type"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input", "input[0].role"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "input[0].content[0] is an image"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input", "input[0].name"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools", "tools[0].name"),
        ({"tools": [{"type": "apply_patch"}]}, "tools", "as a function"),
        ({"tools": [DOCS, WEATHER | {"name": "mcp__docs__weather"}]}, "tools", "Rename one"),
        ({"tools": [PATCH | {"format": {"type": "json"}}]}, "tools", "tools[0].format"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice", "that the client runs"),
        ({"reasoning": {"effort": "lots"}}, "reasoning", "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"contains": {}}}}}, "text", "cannot be enforced"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"max_output_tokens": 5000}, None, "lower max_output_tokens"),
    ],
)
def test_refusals_name_the_field_and_the_remedy(maker, fields, param, words):
    with pytest.raises(ApiError) as caught:
        prepared(maker, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert words in caught.value.message


@pytest.fixture(scope="module")
def server(talking_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    (folder / "chat.jinja").write_text(TEMPLATE)
    flags = SMALL | {"device_kv_bytes": 4 << 20, "host_kv_bytes": 0, "chat_template": folder / "chat.jinja"}
    with serving(talking_model, folder, **flags) as server:
        yield server


def create(server, stream, script="", **fields):
    fields |= {"model": "m", "temperature": 0, "extra_body": {"seed": server.script(script)}}
    if not stream:
        return Response.model_validate_json(server.client.responses.with_raw_response.create(**fields).text)
    with server.client.responses.stream(**fields) as events:
        return events.get_final_response()


def raw_events(server, **fields):
    status, text = server.call("/v1/responses", {"input": "Hi", "stream": True} | fields)
    assert status == 200, text
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


@both_ways
def test_the_official_client_runs_a_tool_loop_with_the_second_turn_cached(server, stream):
    fields = {"tools": [WEATHER], "instructions": f"Streamed: {stream}"}
    first = create(server, stream, f"<think>Hm.</think>{call('weather', city='Oslo')}{END}", input=HI, **fields)
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain"}
    second = create(server, stream, f"It rains.{END}", input=[*HI, *first.output, result], **fields)
    assert second.output_text == "It rains."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


@pytest.mark.slow
def test_formats_and_choices_of_tools_bind_the_model(server):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY | {"type": "object"}}}
    assert json.loads(create(server, False, "{", input="Hi", text=text).output_text) == {"city": "Oslo"}
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "^[0-9]{3}$"},
    }
    fields = {"input": "Hi", "tools": [WEATHER, digits], "parallel_tool_calls": False}
    (pin,) = create(server, False, "<t", tool_choice={"type": "custom", "name": "pin"}, **fields).output
    assert (len(pin.input), pin.input.isdigit()) == (3, True)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    (weather,) = create(server, True, "<t", tool_choice=allowed, **fields).output
    assert json.loads(weather.arguments) == {"city": "Oslo"}


@pytest.mark.slow
def test_logprobs_cover_the_text(server):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    events = raw_events(server, seed=server.script(f"<think>a</think>Yes é{END}"), **fields)
    (part,) = checked(events)["output"][1]["content"]
    assert b"".join(bytes(each["bytes"]) for each in part["logprobs"]).decode() == part["text"] == "Yes é"
    assert [each for event in events if "delta" in event for each in event.get("logprobs", [])] == part["logprobs"]
    assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}


def test_a_silent_stream_is_kept_alive_by_events(server):
    events = raw_events(server, seed=server.script(f"<th{END}", pause=0.15))
    assert checked(events)["output"][0]["content"][0]["text"] == "<th"
    assert sum(event["type"] == "response.in_progress" for event in events) > 1


def test_failures_reach_both_codex_and_the_official_client(server):
    too_long = {"input": "Hi", "max_output_tokens": 10**6}
    assert raw_events(server, **too_long)[-1]["response"]["error"]["code"] == "context_length_exceeded"
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="maximum context length") as caught:
            create(server, stream, **too_long)
        assert caught.value.code == "context_length_exceeded"
    events = raw_events(server, seed=server.script("Hi", fault="No way on."))
    assert [EVENT.validate_python(event).type for event in events][-2:] == ["error", "response.failed"]
    assert "No way on." in events[-1]["response"]["error"]["message"]
    assert server.call("/v1/responses", {"input": "Hi"}, key="wrong")[0] == 401


def test_the_gateway_can_end_a_stream_whose_replica_died():
    dialect = dialect_at("/v1/responses")
    name, data = dialect.frame(dialect.error_event(ApiError(503, "It died."))).split(b"\ndata: ")
    assert (name, json.loads(data)["error"]["message"]) == (b"event: error", "It died.")


def test_a_keep_alive_does_not_repeat_the_request(maker):
    data = prepared(maker, stream=True, instructions="a" * 1000, metadata={"key": "b" * 1000}).keep_alive()
    assert len(data) < 500
    assert EVENT.validate_json(data.partition(b"data: ")[2]).response.status == "in_progress"


def test_what_a_stream_repeats_is_limited(maker):
    with pytest.raises(ApiError, match="metadata holds more than"):
        prepared(maker, metadata={"key": [0.5] * (MAX_VALUES + 1)})


def test_an_event_with_all_the_logprobs_is_written_in_short_steps():
    part = {"logprobs": [{"token": "a", "logprob": -1.0}] * 10_000}
    event = {"type": "response.completed", "response": {"output": [{"content": []}, {"content": [part]}]}}
    pieces = list(Responses.DIALECT.frame_in_pieces(event))
    assert b"".join(pieces) == Responses.DIALECT.frame(event)
    assert max(map(len, pieces)) < 10_000
