"""`generate --input`: the fields of our own lines, and OpenAI's lines. One run through a pipe answers them all."""

import json
import os
import subprocess
import sys
import threading

import pytest
from openai.types import BatchError, Completion, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from launch.main import run
from specstream_jax import SamplingParams
from specstream_jax.files.calls import call_job
from specstream_jax.files.openai_lines import OpenAILine
from specstream_jax.files.requests import RequestFile
from tests.specstream_jax.test_sampling_fields import maker_of

FLAGS = ["--dtype=float32", "--chunk_tokens=32", "--host_kv_bytes=0", "--max_num_seqs=1", "--drafter=none"]
FLAGS += ["--max_tokens=4", "--temperature=0", "--seed=1", "--ignore_eos"]
HI = [{"role": "user", "content": "Hi"}]
HOT = {"temperature": 1, "seed": 5}
OURS = {
    "chat": {"messages": HI, "metadata": {"Row": [1, None]}, "model": "gpt-4o", "max_completion_tokens": 3},
    "text": {"prompt": "abc"},
    "two": {"prompt": "abc", "n": 2, **HOT},
    "second": {"prompt": "abc", **HOT, "seed": 6},
    "cut": {"prompt": "x" * 5000 + "abc", "truncate_prompt_tokens": 3},
    "continued": {"messages": [*HI, {"role": "assistant", "content": "a"}], "continue_final_message": True},
    "choice": {"prompt": "abc", "guided_choice": ["yes"], "ignore_eos": False},
    "bad": {"prompt": "abc", "n": 0, "metadata": "kept"},
}
CALLS = {
    "chat": ("/v1/chat/completions", {"model": "gpt-4o", "messages": HI, "max_completion_tokens": 3, "stream": True}),
    "text": ("/completions", {"prompt": ["abc", "d"], "n": 2, **HOT}),
    "response": ("/v1/responses", {"input": "Hi"}),
    "long": ("/v1/completions", {"prompt": "abc", "max_tokens": 10**6}),
}


@pytest.fixture(scope="module")
def results(talking_model, tmp_path_factory):
    """Ours by their ids, and OpenAI's by their custom ids."""
    folder = tmp_path_factory.mktemp("shapes")
    lines = [{"id": name, **fields} for name, fields in OURS.items()]
    lines += [{"custom_id": name, "method": "POST", "url": url, "body": body} for name, (url, body) in CALLS.items()]
    os.mkfifo(folder / "in")
    threading.Thread(target=(folder / "in").write_text, args=["\n".join(map(json.dumps, lines))], daemon=True).start()
    assert run(["generate", str(talking_model), f"--input={folder / 'in'}", f"--output={folder / 'out'}", *FLAGS]) == 1
    records = list(map(json.loads, (folder / "out").read_text().splitlines()))
    assert len(records) == len(lines)
    ours = {record["id"]: record for record in records if "custom_id" not in record}
    return ours, {record["custom_id"]: record for record in records if "custom_id" in record}


def reply(result, kind):
    assert result["error"] is None and result["response"]["status_code"] == 200
    return kind.model_validate(result["response"]["body"], strict=True)


def test_metadata_passes_through_and_tokens_are_counted(results):
    ours, _ = results
    assert ours["chat"]["metadata"] == {"Row": [1, None]} and ours["chat"]["completion_tokens"] == 3
    assert (ours["text"]["prompt_tokens"], ours["text"]["completion_tokens"]) == (3, 4)
    assert ours["bad"]["metadata"] == "kept" and "n must be" in ours["bad"]["error"]


def test_each_choice_is_what_its_seed_gives_alone(results):
    ours, _ = results
    first, second = ours["two"]["choices"]
    assert (first["index"], first["seed"], second["index"], second["seed"]) == (0, 5, 1, 6)
    assert first["token_ids"] != second["token_ids"] == ours["second"]["token_ids"]
    assert (ours["two"]["prompt_tokens"], ours["two"]["completion_tokens"]) == (3, 8)


def test_fields_shape_the_prompt_and_the_answer(results):
    ours, _ = results
    assert ours["cut"]["token_ids"] == ours["text"]["token_ids"]
    assert ours["continued"]["prompt_tokens"] == ours["chat"]["prompt_tokens"] + 1
    assert ours["choice"]["text"] == "yes"


def test_openais_lines_get_the_same_answers_in_openais_types(results, talking_model):
    ours, calls = results
    chat = reply(calls["chat"], ChatCompletion)
    assert chat.choices[0].message.content == ours["chat"]["text"] and chat.model == str(talking_model)
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (ours["chat"]["prompt_tokens"], 3)
    texts = [choice.text for choice in reply(calls["text"], Completion).choices]
    assert len(texts) == 4 and texts[:2] == [choice["text"] for choice in ours["two"]["choices"]]
    usage = reply(calls["response"], Response).usage
    assert (usage.input_tokens, usage.output_tokens) == (ours["chat"]["prompt_tokens"], 4)  # as --max_tokens says


def test_a_refusal_is_the_servers(results):
    refused = results[1]["long"]
    assert refused["response"]["status_code"] == 400
    assert ErrorObject.model_validate(refused["response"]["body"]["error"]).code == "context_length_exceeded"
    assert "line 12: The request needs" in BatchError.model_validate(refused["error"]).message


@pytest.mark.parametrize(("own", "stops"), [({}, ["flag"]), ({"stop_sequences": ["own"]}, ["own"])])
def test_the_stop_flag_reaches_a_line_for_anthropics_api(talking_model, own, stops):
    file = RequestFile("in", SamplingParams(max_tokens=4, stop="flag"))
    line = OpenAILine(file, 1, {"custom_id": "a", "url": "/v1/messages", "body": {"messages": HI, **own}})
    (request,) = call_job(line, maker_of(talking_model), "m").requests
    assert list(request.params.stop) == stops


@pytest.mark.slow
def test_openais_lines_need_no_serve_extra():
    code = "import sys; sys.modules.update(starlette=None, fastapi=None); import specstream_jax.files.calls"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_each_choice_of_a_lone_prompt_is_printed(results, talking_model, capsys):
    assert run(["generate", str(talking_model), "--prompt=abc", *FLAGS, "--n=2", "--temperature=1", "--seed=5"]) == 0
    assert capsys.readouterr().out == "".join(f"{choice['text']}\n" for choice in results[0]["two"]["choices"])
