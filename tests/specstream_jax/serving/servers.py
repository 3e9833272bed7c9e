"""Real server processes on loopback."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
KEY = "test-key"
OTHER_KEY = "another-test-key"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "size": {"enum": ["small", "large"]},
        "years": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 2100}, "maxItems": 3},
    },
    "required": ["city", "size", "years"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
# These make rounds of at most 32 rows, and so few programs.
SMALL = {"dtype": "float32", "tail_tokens": 16, "chunk_tokens": 32, "device_kv_bytes": 400_000}
# OpenAI's client warns of every call of /v1/completions.
LEGACY_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

_seeds = itertools.count(10**9)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Endpoint:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def async_client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def call(self, path, body=None, key=KEY):
        """The status and the text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def cached_tokens(self, prompt, key=KEY, **fields):
        status, text = self.call("/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields, key)
        assert status == 200, text
        return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def samples(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


class Server(Endpoint):
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

        def address():
            assert process.poll() is None, self.log()
            return re.search(r"at (http://\S+)/v1", self.log())

        super().__init__(eventually(address, 600)[1])

    def log(self):
        return (self._folder / "log").read_text()

    def script(self, text="", pause=0, fault=None):
        """The seed that makes the model write `text`, and wait `pause` seconds after each round.

        With a `fault`, no token is allowed after the text.
        """
        seed = next(_seeds)
        (self._folder / f"{seed}.json").write_text(json.dumps({"text": text, "pause": pause, "fault": fault}))
        return seed


@contextlib.contextmanager
def serving(model, folder, environment=(), **flags):
    command = [sys.executable, "-m", "tests.specstream_jax.serving.scripted", "serve", str(model), "--port=0"]
    command += ["--served-model-name", "m", *(f"--{name}={value}" for name, value in flags.items())]
    environment = os.environ | {"SCRIPTS": str(folder), "SPECSTREAM_API_KEYS": f"{KEY},{OTHER_KEY}"} | dict(environment)
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log) as process:
        try:
            yield Server(process, folder)
        finally:
            process.kill()


def gather(chunks):
    """Each choice of a chat stream, put together as a client would."""
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            whole = choices.setdefault(choice.index, {"content": "", "reasoning": "", "reasoning_content": ""})
            for name in ("content", "reasoning", "reasoning_content"):
                whole[name] += getattr(choice.delta, name, None) or ""
            calls = whole.setdefault("tool_calls", [])
            for call in choice.delta.tool_calls or []:
                if call.id:
                    calls.append(call)
                else:
                    calls[call.index].function.arguments += call.function.arguments
            whole.setdefault("token_ids", []).extend(getattr(choice, "token_ids", []))
            whole.setdefault("logprobs", []).extend(choice.logprobs.content if choice.logprobs else [])
            assert not whole.get("finish_reason"), "a chunk came after the last"
            whole["finish_reason"] = choice.finish_reason
    return [choices[index] for index in sorted(choices)]
