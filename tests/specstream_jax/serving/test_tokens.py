"""The routes' text handling, with no engine."""

import pytest

from checkpoints_convert import open_checkpoint
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.engine.opening import load_text
from specstream_jax.serving.chat import Chat
from specstream_jax.serving.completions import Completion
from specstream_jax.serving.tokens import tokenize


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
