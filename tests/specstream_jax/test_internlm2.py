"""A tiny InternLM2 with the real tokenizer, whose turns end with a token that its config does not name."""

import io
import json
import shutil
import sys

import numpy as np
import pytest

from launch.main import run
from specstream_jax import SamplingParams
from specstream_jax.engine.engine import Engine
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.tokens import tokenize
from tests import tiny

VOCAB, END_OF_TURN = 92_544, 92_542
HI, HI_IDS = [{"role": "user", "content": "Hi"}], [1, 92543, 1008, 364, 13195, 92542, 364, 92543, 525, 11353, 364]


@pytest.fixture(scope="module")
def folder(test_data, tmp_path_factory):
    def widen(_, tensor):
        return np.random.default_rng(0).normal(0, 0.1, (VOCAB, tensor.shape[1])) if len(tensor) == rows else tensor

    rows = json.loads((tiny.TINY / "internlm2" / "config.json").read_text())["vocab_size"]
    folder = tiny.variant(tmp_path_factory.mktemp("intern"), of="internlm2", change=widen, vocab_size=VOCAB)
    for path in (test_data / "models" / "tokenizers" / "internlm2").iterdir():
        shutil.copyfile(path, folder / path.name)
    return folder


def test_every_interface_gives_one_bos_and_hides_the_end_of_turn(folder, tmp_path, monkeypatch, capsys):
    prompts, add = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda engine, request, *call: (prompts.append([*request.tokens]), add(engine, request, *call))
    )
    params = SamplingParams(logit_bias={END_OF_TURN: 100}, max_tokens=5)
    with tiny.load(folder, **tiny.ALONE) as llm:
        for answer in (*llm.chat(HI, params), *llm.stream(HI, params)):
            assert (answer.token_ids, answer.text, answer.finish_reason) == ([END_OF_TURN], "", "stop")
        served = Chat({"messages": HI}, llm._llm_engine.requests, "m")
        served.prepare()
        prompts += [
            served.generation.requests[0].tokens,
            tokenize({"messages": HI}, llm._llm_engine.requests)["tokens"],
        ]

    flags = [str(folder), *(f"--{name}={value}" for name, value in tiny.ALONE.items()), "--dtype=float32"]
    flags += ["--drafter=none", f'--logit_bias={{"{END_OF_TURN}": 100}}', "--max_tokens=5"]
    (tmp_path / "in").write_text(json.dumps({"messages": HI}))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert run(["chat", *flags]) == run(["generate", *flags, "--prompt=Hi", "--chat"]) == 0
    assert run(["generate", *flags, f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"]) == 0
    assert capsys.readouterr().out == "\n\n"
    assert prompts == [HI_IDS] * 7
