"""Starting and stopping."""

import socket
import subprocess
import sys

import openai
import pytest

from launch.main import run
from tests.specstream_jax.serving.servers import LEGACY_COMPLETIONS, ROOT, SMALL, serving


@LEGACY_COMPLETIONS
def test_sigterm_lets_requests_finish_until_the_timeout(talking_model, tmp_path):
    with serving(talking_model, tmp_path, **SMALL, max_context=160, host_kv_bytes=0, shutdown_timeout=3) as server:
        call = {"model": "m", "prompt": "a", "stream": True, "extra_body": {"ignore_eos": True}}
        endless = server.client.completions.create(**call, max_tokens=150, seed=server.script(pause=0.1))
        next(endless)
        short = server.client.completions.create(**call, max_tokens=8)
        server.process.terminate()
        assert [chunk.choices[0].finish_reason for chunk in short][-1] == "length"
        with pytest.raises(openai.APIConnectionError):
            server.client.models.list()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(60) == 0
        assert server.url.startswith("http://127.0.0.1:")


def test_a_taken_port_fails_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(["serve", "./absent", f"--port={taken.getsockname()[1]}"]) == 1
    assert "Cannot listen" in capsys.readouterr().err


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run(["serve", "model"]) == 2
    assert ".[serve]" in capsys.readouterr().err


def test_help_needs_neither_jax_nor_the_extra():
    code = "import sys; sys.modules |= {'jax': None, 'fastapi': None}; from launch.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "serve", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert "--served_model_name" in done.stdout, done.stderr
