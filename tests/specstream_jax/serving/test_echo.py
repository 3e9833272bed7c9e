"""Echoed and scored prompts, and what else an adapter does with no engine. Scores are handed to the requests."""

import json

import pytest
from openai.types import Completion as OpenAICompletion

from specstream_jax.core.prompt_scores import Scores
from specstream_jax.core.request import SampledToken
from specstream_jax.protocols import completions, generation
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.completions import Completion
from specstream_jax.protocols.tokens import tokenize
from tests.specstream_jax.serving.test_spellings import END, HI, MARKUP, Model

LIKELIEST = [(ord("Y"), -0.25), (ord("Z"), -0.5)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("echo"), "ordinary")


def run(model, kind, output, **body):
    """The reply, or a stream's events. The prompt's token at place i scores -i, and each of the output -0.125."""
    adapter = kind(body, model.maker, "m")
    adapter.prepare()
    deltas = {}
    for choice, request in enumerate(adapter.generation.requests):
        if places := request.unscored:
            top = LIKELIEST[: request.params.prompt_logprobs]
            request.add_scores(places, Scores([-1.0 - place for place in places], [top] * len(places)))
        request.extend([SampledToken(token, -0.125, [(token, -0.125)]) for token in model.ids(output)])
        deltas[choice] = request.take_delta()
    if adapter.stream:
        return [event for each in deltas.items() for event in adapter.events(adapter.generation.read(*each))]
    return json.loads(b"".join(adapter.answer(deltas)))


def test_an_echo_is_the_text_as_it_was_sent_with_each_tokens_place(model):
    (choice,) = run(model, Completion, "!" + END, prompt="é<s> warm", echo=True, logprobs=1)["choices"]
    assert choice["text"] == "é<s> warm!"
    logprobs = choice["logprobs"]
    assert logprobs["tokens"][:4] == [" ", "bytes:\\xc3", "bytes:\\xa9", "<s>"]  # the first is the tokenizer's own
    assert logprobs["text_offset"][:4] == [0, 0, 0, 1]
    assert (logprobs["tokens"][-2:], logprobs["text_offset"][-2:]) == (["!", END], [9, 10])
    assert logprobs["token_logprobs"][:3] == [None, -1, -2]
    assert logprobs["top_logprobs"][:2] == [None, {"Y": -0.25, "bytes:\\xc3": -1}]


@pytest.mark.parametrize(("output", "stop"), [(END, None), ("<s>", None), ("a", "a"), ("\udce5", None)])
def test_the_last_score_of_an_echo_is_always_the_outputs(model, output, stop):
    """lm-eval drops it unseen, and would otherwise lose the last token of its choice."""
    reply = run(model, Completion, output, prompt=[[70, 71, 72]], echo=True, logprobs=1, max_tokens=1, stop=stop)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -1, -2, -0.125]


def test_each_choice_of_each_prompt_echoes_its_own(model):
    reply = run(model, Completion, "!" + END, prompt=["a", [98, model.ids(END)[0]]], n=2, echo=True)
    choices = OpenAICompletion.model_validate(reply, strict=True).choices
    assert [choice.text for choice in choices] == ["a!", "a!", f"b{END}!", f"b{END}!"]


def test_only_what_truncation_keeps_is_echoed(model):
    reply = run(model, Completion, END, prompt="x" * 9000 + "abc", truncate_prompt_tokens=3, echo=True, logprobs=0)
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("abc", 3)


@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_streamed_echo_adds_up_to_the_whole_one(model, monkeypatch, logprobs):
    monkeypatch.setattr(completions, "_ECHOED_AT_ONCE", 2)
    body = {"prompt": "北京 warm", "echo": True, "logprobs": logprobs}
    (whole,) = run(model, Completion, "ab" + END, **body)["choices"]
    events = [event["choices"][0] for event in run(model, Completion, "ab" + END, **body, stream=True)]
    assert "".join(event["text"] for event in events) == whole["text"] == "北京 warmab"
    assert [event["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["stop"]
    for name, values in (whole["logprobs"] or {}).items():
        assert [value for event in events for value in event["logprobs"][name]] == values


def test_prompt_logprobs_have_vllms_shape(model):
    reply = run(model, Completion, END, prompt=[70, 71, ord("Y")], prompt_logprobs=1, echo=True, logprobs=2)
    (choice,) = reply["choices"]
    assert choice["prompt_logprobs"] == [
        None,
        {
            "71": {"logprob": -1, "rank": None, "decoded_token": "G"},
            "89": {"logprob": -0.25, "rank": 1, "decoded_token": "Y"},
        },
        {"89": {"logprob": -0.25, "rank": 1, "decoded_token": "Y"}},
    ]
    assert list(choice["logprobs"]["top_logprobs"][1]) == ["Y", "Z", "G"]
    chat = run(model, Chat, END, messages=HI, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_the_scores_of_one_call_are_bounded(model, monkeypatch):
    monkeypatch.setattr(generation, "MAX_PROMPT_SCORES", 12)
    body = {"prompt": [[70, 71, 72]] * 2, "echo": True}
    assert len(run(model, Completion, END, **body, logprobs=1)["choices"]) == 2
    with pytest.raises(ValueError, match="more than 12"):
        run(model, Completion, END, **body, logprobs=2)


@pytest.mark.parametrize("markup", MARKUP)
def test_reasoning_tokens_are_the_thought_with_its_tags(tmp_path, markup):
    model = Model(tmp_path, markup)
    thought = "<think>é warm</think>"
    for output, expected in [(f"{thought}Yes{END}", len(model.ids(thought))), (f"<b>{thought}{END}", 0)]:
        usage = run(model, Chat, output, messages=HI)["usage"]
        assert usage["completion_tokens_details"] == {"reasoning_tokens": expected}


def test_a_chat_and_tokenize_can_continue_a_message(model):
    body = {"messages": [*HI, {"role": "assistant", "content": "It is"}], "add_generation_prompt": False}
    body["continue_final_message"] = True
    ids = run(model, Chat, END, **body, return_token_ids=True)["prompt_token_ids"]
    assert ids == tokenize(body, model.maker)["tokens"]
    assert ids[-5:] == model.ids("It is")


def test_the_text_that_several_choices_echo_is_limited(model, monkeypatch):
    monkeypatch.setattr(completions, "MAX_ECHOED_CHARACTERS", 10)
    Completion({"prompt": "abcde", "echo": True, "n": 2}, model.maker, "m").prepare()
    with pytest.raises(ValueError, match="echo of the prompts"):
        Completion({"prompt": "abcde", "echo": True, "n": 3}, model.maker, "m").prepare()
