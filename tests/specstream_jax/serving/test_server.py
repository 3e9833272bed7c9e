"""One server with a draft and offloading, through OpenAI's client, against the Python API without either."""

import asyncio
import http.client
import json
import socket

import jsonschema
import openai
import pytest

from specstream_jax import SamplingParams
from tests import tiny
from tests.specstream_jax.serving.servers import (
    FORMAT,
    HI,
    KEY,
    LEGACY_COMPLETIONS,
    OTHER_KEY,
    SCHEMA,
    SMALL,
    eventually,
    gather,
    serving,
)

pytestmark = LEGACY_COMPLETIONS

IDS = {"return_token_ids": True}
SIZE = {"properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "locate", "parameters": SIZE}}
LONG = {"model": "m", "prompt": "Once", "max_tokens": 900, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(talking_model, near_draft, tmp_path_factory):
    flags = SMALL | {"draft_model": near_draft, "widths": 4, "residency": "offload", "device_kv_bytes": 900_000}
    flags |= {"host_kv_bytes": "64MiB", "max_num_seqs": 4, "max_queued_requests": 4, "max_body_bytes": "1MiB"}
    with serving(talking_model, tmp_path_factory.mktemp("server"), **flags) as server:
        yield server


@pytest.fixture(scope="module")
def llm(talking_model):
    with tiny.load(talking_model, tiny.few_buckets(), **SMALL, max_context=320, host_kv_bytes=0) as llm:
        yield llm


def at_rest(server):
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    return not any(s.value for s in server.samples() if s.name in (*names, "specstream:host_kv_used_bytes"))


def test_chat_gives_the_python_apis_tokens_streamed_or_not(server, llm):
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    common = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.5, "logit_bias": {"70": 2}}
    params = [SamplingParams(max_tokens=24, seed=seed, logprobs=2, **common, **extra) for seed in (7, 8)]
    expected = llm.chat([HI, HI], params)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]
    call = {"model": "m", "messages": parts, "n": 2, "seed": 7, "max_completion_tokens": 24, "stop": None}
    call |= {"logprobs": True, "top_logprobs": 2, "user": "me", "extra_body": extra | IDS | {"min_tokens": 0}} | common

    whole = server.client.chat.completions.create(**call)
    chunks = list(server.client.chat.completions.create(**call, stream=True, stream_options={"include_usage": True}))
    assert expected[0].token_ids != expected[1].token_ids
    for result, choice, streamed in zip(expected, whole.choices, gather(chunks), strict=True):
        assert choice.token_ids == streamed["token_ids"] == result.token_ids
        assert choice.message.content == streamed["content"] == result.text
        assert choice.finish_reason == streamed["finish_reason"] == "length"
        for entries in (choice.logprobs.content, streamed["logprobs"]):
            assert [entry.logprob for entry in entries] == pytest.approx(result.logprobs, abs=1e-3)
            second = [entry.top_logprobs[1].logprob for entry in entries]
            assert second == pytest.approx([top[1][1] for top in result.top_logprobs], abs=1e-3)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert not chunks[-1].choices
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected[0].prompt_tokens, 48)


def test_completions_give_the_python_apis_tokens_to_the_async_client(server, llm):
    prompts = [tiny.random_prompt(70), tiny.random_prompt(5)]
    expected = llm.generate(prompts, SamplingParams(max_tokens=16, temperature=0, logprobs=1))
    call = {"model": "m", "prompt": prompts, "temperature": 0, "logprobs": 1, "extra_body": IDS}

    async def both():
        async with server.async_client() as client:
            stream = await client.completions.create(**call, stream=True)
            return [chunk.choices[0] async for chunk in stream], await client.completions.create(**call)

    pieces, whole = asyncio.run(both())
    for index, (result, choice) in enumerate(zip(expected, whole.choices, strict=True)):
        own = [piece for piece in pieces if piece.index == index]
        assert choice.token_ids == [token for piece in own for token in piece.token_ids] == result.token_ids
        assert choice.text == "".join(piece.text for piece in own) == result.text
        assert choice.logprobs.token_logprobs == pytest.approx(result.logprobs, abs=1e-3)
        assert choice.logprobs.text_offset == [offset for piece in own for offset in piece.logprobs.text_offset]
    assert whole.usage.prompt_tokens == 75
    assert whole.usage.prompt_tokens_details.cached_tokens >= 32


def test_prompts_are_scored_as_lm_eval_asks_even_if_they_are_cached(server, llm):
    prompts = [tiny.random_prompt(70, seed=5), tiny.random_prompt(5)]
    expected = llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0, logprobs=1, prompt_logprobs=1))
    call = {"model": "m", "prompt": prompts, "temperature": 0, "logprobs": 1, "seed": 1234, "echo": True}
    for max_tokens in (1, 0):
        answer = server.client.completions.create(**call, max_tokens=max_tokens)
        assert answer.usage.completion_tokens == 2 * max_tokens
        for result, choice in zip(expected, answer.choices, strict=True):
            first, *scores = choice.logprobs.token_logprobs
            assert first is None
            assert scores == pytest.approx(result.prompt_logprobs[1:] + result.logprobs[:max_tokens], abs=1e-3)
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : result.prompt_tokens]]
            assert best == pytest.approx([top[0][1] for top in result.prompt_top_logprobs[1:]], abs=1e-3)


def test_llama_cpps_fields(server):
    prompt = tiny.random_prompt(40, seed=78)
    assert [server.cached_tokens(prompt, cache_prompt=reuse) >= 32 for reuse in (True, False, True)] == [0, 0, 1]
    text = "Longer than the default of 16."
    call = {"model": "m", "prompt": prompt, "max_tokens": -1, "seed": server.script(f"{text}<|im_end|>")}
    chunks = list(server.client.completions.create(**call, stream=True, extra_body={"timings_per_token": True}))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert all(chunk.timings["cache_n"] + chunk.timings["prompt_n"] == 40 for chunk in chunks)
    last = chunks[-1].timings
    assert last["predicted_n"] == len(text) + 1
    assert last["predicted_per_second"] * last["predicted_ms"] == pytest.approx(1000 * len(text))


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "n{3}"}, "nnn"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"stop": "b", "include_stop_str_in_output": True}, "ab"),
        ({"skip_special_tokens": False, "logprobs": True}, "ab<|im_start|>c"),
        ({"logprobs": True}, "abc"),
    ],
)
def test_vllms_fields_shape_a_reply(server, fields, content):
    seed = server.script("ab<|im_start|>c<|im_end|>")
    (choice,) = server.client.chat.completions.create(model="m", messages=HI, seed=seed, extra_body=fields).choices
    assert (choice.message.content, choice.stop_reason) == (content, fields.get("stop"))


def test_no_part_of_a_stop_string_is_streamed(server):
    call = {"model": "m", "messages": HI, "stop": "two", "seed": server.script("one tw two three")}
    (streamed,) = gather(server.client.chat.completions.create(**call, stream=True))
    assert (streamed["content"], streamed["finish_reason"]) == ("one tw ", "stop")


@pytest.mark.parametrize("seed", range(3))
def test_speculation_changes_no_token_of_constrained_output(server, llm, seed):
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    (expected,) = llm.chat(HI, SamplingParams(seed=seed, response_format=FORMAT))
    answer = server.client.chat.completions.create(
        model="m", messages=HI, seed=seed, response_format=FORMAT, extra_body=IDS
    ).choices[0]
    assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, "stop")
    jsonschema.validate(json.loads(answer.message.content), SCHEMA)
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted + 10


def test_a_named_tool_is_called_as_in_the_python_api(server, llm):
    choice = {"type": "function", "function": {"name": "locate"}}
    (expected,) = llm.chat(HI, SamplingParams(seed=1), tools=[TOOL], tool_choice=choice)
    answer = server.client.chat.completions.create(
        model="m", messages=HI, seed=1, tools=[TOOL], tool_choice=choice, extra_body=IDS
    ).choices[0]
    assert (answer.token_ids, answer.finish_reason, answer.message.content) == (expected.token_ids, "tool_calls", None)
    (call,) = answer.message.tool_calls
    assert call.function.name == "locate"
    jsonschema.validate(json.loads(call.function.arguments), SIZE)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"use_beam_search": True}, "use_beam_search"),
        ({"verbosity": "terse"}, "verbosity"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"cache_prompt": "no"}, "cache_prompt"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"n": 9}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"prompt_logprobs": 2, "stream": True}, "prompt_logprobs"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"tools": [TOOL]}, "tools"),  # this template would drop them
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}}, "response_format"),
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    with pytest.raises(openai.BadRequestError, match=param) as caught:
        server.client.chat.completions.create(model="m", messages=HI, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_other_errors_have_openais_shapes(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        server.client.completions.create(model="m", prompt="x" * 1020, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        server.client.completions.create(model="other", prompt="x")
    for path, body, status in [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", {"prompt": "\ud83d"}, 400),
        ("/v1/completions", {"prompt": [1, 9999]}, 400),
        ("/v1/completions", None, 405),
        ("/detokenize", {"tokens": [9999]}, 400),
        ("/v1/embeddings", {}, 404),
    ]:
        answer = server.call(path, body)
        assert (answer[0], set(json.loads(answer[1])["error"])) == (status, {"message", "type", "param", "code"})


def test_models_and_tokens(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("m", 1024)]
    assert server.client.models.retrieve("m").id == "m"
    for body, text in [
        ({"prompt": "né"}, "né"),
        ({"messages": HI}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
    ]:
        tokens = json.loads(server.call("/tokenize", body)[1])["tokens"]
        assert json.loads(server.call("/detokenize", {"tokens": tokens})[1]) == {"prompt": text}


def test_the_key_guards_all_but_health_and_metrics(server):
    paths = ("/v1/models", "/tokenize", "/health", "/metrics")
    assert [server.call(path, key="wrong")[0] for path in paths] == [401, 401, 200, 200]


@pytest.mark.parametrize("prompt", ["", None])
def test_an_empty_prompt_starts_a_new_document(server, llm, prompt):
    [expected] = llm.generate([2], SamplingParams(max_tokens=16, temperature=0))
    [choice] = server.client.completions.create(model="m", prompt=prompt, temperature=0).choices
    assert choice.text == expected.text


def test_a_prompt_is_found_cached_only_by_the_same_client(server):
    prompt = tiny.random_prompt(40, seed=77)
    clients = [{}, {"key": OTHER_KEY}, {"cache_salt": "a"}, {"user": "a"}, {"user": "b"}, {"safety_identifier": "a"}]
    for client in clients:
        assert server.cached_tokens(prompt, **client) == 0
        assert server.cached_tokens(prompt, **client, prompt_cache_key="changes nothing") >= 32
    assert KEY not in server.log() + server.call("/metrics")[1]


def test_a_constraint_that_leaves_no_token_is_the_requests_fault(server):
    call = {"model": "m", "prompt": "a", "seed": server.script("ab", fault="The schema allows nothing here.")}
    with pytest.raises(openai.BadRequestError, match="allows nothing"):
        server.client.completions.create(**call)
    with pytest.raises(openai.APIError, match="allows nothing") as caught:
        list(server.client.completions.create(**call, stream=True))
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_it_has_come(server, chunked):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.putrequest("POST", "/v1/completions")
    connection.putheader("Authorization", f"Bearer {KEY}")
    connection.putheader(*("Transfer-Encoding", "chunked") if chunked else ("Content-Length", 2 << 20))
    connection.endheaders(b"100001\r\n" + b" " * 0x100001 + b"\r\n" if chunked else None)
    assert connection.getresponse().status == 413
    connection.close()


def open_request(server, **body):
    """Sends a request from a client that reads nothing."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("in_prefill", [False, True])
def test_a_disconnect_cancels(server, stream, in_prefill):
    def counts():
        aborted = server.metric("vllm:request_success_total", finished_reason="abort")
        return aborted, server.metric("vllm:generation_tokens_total")

    aborted, tokens = counts()
    prompt = tiny.random_prompt(900 if in_prefill else 4, seed=stream)
    body = {"prompt": prompt, "max_tokens": None, "ignore_eos": True, "seed": server.script(pause=0.1)}
    with open_request(server, **body, stream=stream):
        eventually(lambda: server.metric("vllm:num_requests_running") and (in_prefill or counts()[1] > tokens))
    eventually(lambda: at_rest(server))
    assert counts()[0] == aborted + 1
    assert (counts()[1] == tokens) == in_prefill


def test_a_stream_is_kept_alive_through_a_long_prefill(server):
    body = {"prompt": tiny.random_prompt(130), "max_tokens": 1, "stream": True, "seed": server.script(pause=0.1)}
    events = server.call("/v1/completions", body)[1].split("\n\n")
    assert events[:2] == [": keep-alive"] * 2
    assert events[-2:] == ["data: [DONE]", ""]


def test_a_full_queue_answers_429_and_recovers(server):
    with server.client.completions.create(**LONG, n=8, seed=server.script(pause=0.05), stream=True):
        with pytest.raises(openai.RateLimitError) as caught:
            server.client.completions.create(model="m", prompt="a")
        assert caught.value.response.headers["Retry-After"] == "1"
        eventually(lambda: server.metric("vllm:num_requests_waiting") >= 4)
    eventually(lambda: at_rest(server))
    assert len(server.client.completions.create(model="m", prompt="a", n=8, max_tokens=1).choices) == 8


def test_metrics_count_a_request_and_the_log_does_not_show_it(server):
    def totals():
        found = {}
        for sample in server.samples():
            found[sample.name] = found.get(sample.name, 0) + sample.value
        return found

    before = totals()
    server.client.completions.create(**LONG | {"prompt": "a private matter, " * 5, "max_tokens": 20})
    grown = {name.removeprefix("vllm:"): value - before.get(name, 0) for name, value in totals().items()}
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (90, 20)
    assert grown["time_to_first_token_seconds_count"] == grown["e2e_request_latency_seconds_count"] == 1
    assert grown["spec_decode_num_accepted_tokens_per_pos_total"] == grown["spec_decode_num_accepted_tokens_total"] > 0
    assert 0 < grown["spec_decode_num_drafts_total"] <= grown["inter_token_latency_seconds_count"] < 19
    assert grown["specstream:streamed_bytes_total"] > 0
    assert server.metric("specstream:width") == 4
    assert "private" not in server.log()
    assert "Traceback" not in server.log()
