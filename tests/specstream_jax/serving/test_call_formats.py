"""From a template to the calls that a client gets. Tokens are handed to the requests, so no model runs."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from tokenizers import Tokenizer

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.request import SampledToken
from specstream_jax.engine.opening import open_models
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.tokens import tokenize
from specstream_jax.text.tools import tool_rule
from tests.specstream_jax.text.replies import xml_call

HI = [{"role": "user", "content": "Hi"}]
END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ARGUMENTS = '{"zip": "10115", "days": 3}'
BARE = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
XML = xml_call("weather", zip=10115, days=3)

AS_JSON = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
AS_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
ONE_CALL = "{{ raise_exception('One call.') if m.tool_calls | length > 1 }}"
SHORT_ID = "{{ raise_exception('Nine.') if call.id | length != 9 }}"
EFFORT = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('Effort?') if effort not in ('low', 'medium', 'xhigh') }}"
    "{{ 'off' if enable_thinking is false else effort }}"
)


def template(call, opening="", head=""):
    return (
        head + "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}<|end_header_id|>"
        "{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant<|end_header_id|>" + opening + "{% endif %}"
    )


@pytest.fixture(scope="module")
def maker_for(talking_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    tokenizer = Tokenizer.from_file(str(talking_model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|action_start|>", "<|plugin|>", "<|action_end|>", "<|python_tag|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    def make(source):
        options = Options.from_keywords(model=talking_model, tokenizer=folder, chat_template=source)
        target, _, *text = open_models(options)
        return RequestMaker(target, *text, 2048, 2048)

    return make


def answer(maker, text, stream, messages=HI, **fields):
    """The choice that OpenAI's client puts together, and the stream's deltas."""
    ids = maker.tokenizer.encode(text, add_special_tokens=False)
    body = {"messages": messages, "tools": TOOLS, "stream": stream, "max_tokens": len(ids)}
    handler = Chat(body | fields, maker, "m")
    handler.prepare()
    (request,) = handler.generation.requests
    if not stream:
        request.extend(list(map(SampledToken, ids)))
        return json.loads(b"".join(handler.answer({0: request.take_delta()})))["choices"][0], []
    client = ChatCompletionStreamState()
    deltas = []
    for token in ids:
        request.extend([SampledToken(token)])
        for chunk in handler.events(handler.generation.read(0, request.take_delta())):
            client.handle_chunk(ChatCompletionChunk.model_validate(chunk))
            deltas.append(chunk["choices"][0]["delta"])
    return client.current_completion_snapshot.choices[0].model_dump(), deltas


def prompt(maker, **body):
    return b"".join(map(maker.tokenizer.token_bytes, tokenize({"messages": HI} | body, maker)["tokens"])).decode()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("source", "text"),
    [
        (template(AS_XML, "<think>\n"), f"Hm.\n</think>\n\n{XML}\n{XML}"),
        (template(f"<tool_call>{AS_JSON}</tool_call>"), f"<tool_call>{BARE}</tool_call>" * 2),
        (template(f"<|action_start|><|plugin|>{AS_JSON}"), f"<|action_start|><|plugin|>\n{BARE}<|action_end|>" * 2),
        (template(ONE_CALL + AS_JSON), f"<|python_tag|>{BARE}; {BARE}"),
    ],
    ids=["xml", "hermes", "internlm", "llama3"],
)
def test_calls_are_read_and_can_be_sent_back(maker_for, source, text, stream):
    maker = maker_for(source)
    choice, deltas = answer(maker, text + END, stream)
    message = choice["message"]
    assert (message["content"] or None, choice["finish_reason"]) == (None, "tool_calls")
    assert message.get("reasoning") == ("Hm." if "think" in source else None)
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    assert functions == [("weather", ARGUMENTS)] * 2
    assert not stream or sum("tool_calls" in delta for delta in deltas) > 10
    assert prompt(maker, messages=[*HI, message], tools=TOOLS).count("10115") == 2


def test_smollm3_gets_the_tools_under_its_own_name(maker_for):
    source = template("").replace("tools | tojson if tools", "'<tool_call>' ~ xml_tools if xml_tools")
    choice, _ = answer(maker_for(source), f"<tool_call>{BARE}</tool_call>{END}", stream=False)
    assert choice["finish_reason"] == "tool_calls"


def test_a_template_that_fails_on_a_tools_result_gets_it_from_the_user(maker_for):
    maker = maker_for(template("").replace("{{ m.content }}", "{{ 1 / 0 if m.role == 'tool' else m.content }}"))
    messages = [*HI, {"role": "tool", "content": "Sun"}]
    assert "user<|end_header_id|><tool_response>\nSun" in prompt(maker, messages=messages)


def test_a_forced_call_is_in_the_templates_format(maker_for):
    maker = maker_for(template(AS_XML))
    request = maker.make(maker.encode_chat(HI, TOOLS), None, tool_rule(TOOLS, "required"))
    (constraint,) = request.logits_processors
    ids = maker.tokenizer.encode(XML, add_special_tokens=False)
    assert all(constraint.edit(request.tokens, ids[:count]).allowed[token] for count, token in enumerate(ids))


def test_a_call_that_is_cut_off_is_text_and_its_streamed_part_is_no_json(maker_for):
    maker = maker_for(template(AS_XML))
    text = XML.partition("</function>")[0].strip()
    whole, _ = answer(maker, text, stream=False)
    assert whole["message"] == {"role": "assistant", "content": text, "refusal": None}
    streamed, _ = answer(maker, text + END, stream=True)
    (call,) = streamed["message"]["tool_calls"]
    assert (streamed["message"]["content"], streamed["finish_reason"]) == (text, "stop")
    assert call["function"]["arguments"] == '{"zip": "10115", "days": '
    assert call["function"]["arguments"] in prompt(maker, messages=[*HI, streamed["message"] | {"content": None}])


@pytest.mark.parametrize("call", [f"[TOOL_CALLS]{SHORT_ID}{AS_JSON}", "<tool_call>{{ f.name }} {{ f.arguments }}"])
def test_a_format_that_cannot_be_read_is_refused_unless_the_call_is_forced(maker_for, call):
    maker = maker_for(template(call))
    with pytest.raises(ValueError, match=r"^tools cannot be left to this model's choice"):
        answer(maker, "Hi", stream=False)
    choice, _ = answer(maker, f"<tool_call>{BARE}</tool_call>{END}", stream=False, tool_choice="required")
    assert "10115" in prompt(maker, messages=[*HI, choice["message"]], tools=TOOLS)
    handler = Chat({"messages": HI, "tools": TOOLS, "tool_choice": "none"}, maker, "m")
    handler.prepare()
    assert "weather" not in maker.tokenizer.decode(handler.generation.requests[0].tokens)


def test_verbosity_is_a_variable_of_the_template(maker_for):
    assert prompt(maker_for(template("", head="{{ verbosity }}")), verbosity="low").startswith("low")


def test_reasoning_effort_becomes_the_nearest_that_the_template_takes(maker_for):
    maker = maker_for(template("", head=EFFORT))
    shown = {None: "xhigh", "none": "off", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    for effort, word in shown.items():
        assert prompt(maker, reasoning_effort=effort).startswith(word)
    handler = Chat({"messages": HI, "reasoning_effort": "low"}, maker, "m")
    handler.prepare()
    assert maker.tokenizer.decode(handler.generation.requests[0].tokens).startswith("low")
    file = RequestFile("in", template_kwargs={"enable_thinking": False})
    line = RequestLine(file, 1, {"messages": HI, "reasoning_effort": "low"})
    assert maker.tokenizer.decode(line.prompt(maker)).startswith("low")
    with pytest.raises(ValueError, match=r"^reasoning_effort must be one of none, minimal"):
        prompt(maker, reasoning_effort="hard")
    plain = maker_for(template(""))
    assert prompt(plain, reasoning_effort="high") == prompt(plain)


def test_the_end_of_a_turn_stops_a_reply_beside_the_configs_token(maker_for, talking_model):
    maker = maker_for(template(AS_XML, "<think>\n").replace(END, "<|python_tag|>"))
    configured = json.loads((talking_model / "config.json").read_text())["eos_token_id"]
    request = maker.make(maker.encode_chat(HI), None)
    assert request.stop_tokens == {configured, maker.tokenizer.vocabulary()["<|python_tag|>"]}


@pytest.mark.parametrize(
    "more",
    [
        {"content": [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"content": [{"image": "cat.png"}]},
        {"images": ["cat.png"]},
    ],
)
def test_an_image_is_refused(maker_for, more):
    maker = maker_for(template(""))
    messages = [HI[0] | more]
    with pytest.raises(ValueError, match=r"^messages\[0\]\S+ is an image, but .* only a model's text part"):
        Chat({"messages": messages}, maker, "m").prepare()
    with pytest.raises(ValueError, match=r"^in, line 1: messages\[0\]\S+ is an image"):
        RequestLine(RequestFile("in"), 1, {"messages": messages}).request(maker)
