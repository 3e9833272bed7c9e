"""The bench command against a mock of an OpenAI-compatible server."""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launch.main import run
from specstream_jax.bench import by_url
from specstream_jax.bench.settings import Settings

PREFILL_SECONDS = 0.05


class Handler(BaseHTTPRequestHandler):
    """A prompt that names a fault gets that fault."""

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404)
        self.wfile.write(b'{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        fault, chat = body.get("prompt"), "messages" in body
        if fault == "refuse" or body["model"] != "mock":
            self.reply(400)
            self.wfile.write(b'{"error": "not today"}')
            return
        self.reply(200)
        if chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(PREFILL_SECONDS)
        for piece in ("a", str(len(self.server.seen)) if fault == "vary" else "b"):
            self.event({"choices": [{"delta": {"content": piece}} if chat else {"text": piece}]})
        if fault == "cut":
            return
        if fault in ("error", "garbage"):
            self.event({"error": {"message": "out of memory"}} if fault == "error" else [1])
        self.event({"choices": [{"finish_reason": "length"}]})
        if fault != "no usage":
            usage = {"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}
            self.event({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 2}}})
        self.wfile.write(b": a comment\r\n\r\ndata: [DONE]\r\n\r\n")

    def reply(self, status):
        self.send_response(status)
        self.end_headers()

    def event(self, value):
        self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.seen, mock.flag = [], f"--base_url=http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def bench(server, folder, lines, *arguments):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status = run(
        ["bench", server.flag, f"--input={folder / 'in.jsonl'}", f"--output={folder / 'out.json'}", *arguments]
    )
    return status, json.loads((folder / "out.json").read_text())


def test_every_kind_of_prompt_is_sent_and_counted(server, tmp_path, capsys):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [{"messages": messages, "id": "chat"}, {"prompt": "Hi", "max_tokens": 3}, {"prompt_ids": [5], "top_k": 4}]
    status, report = bench(server, tmp_path, lines, "--max_concurrency=1", "--max_tokens=5")
    warm_up, *sent = server.seen
    assert warm_up[2]["messages"] != messages
    assert [path for path, _, _ in sent] == ["/v1/chat/completions", "/v1/completions", "/v1/completions"]
    streaming = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
    body = {"prompt": [5], "top_k": 4, "max_tokens": 5, "temperature": 0, "seed": 2}
    assert sent[2][1:] == ("Bearer made-up", body | streaming)
    assert (status, report["completed"], report["output_tokens"], report["cached_tokens"]) == (0, 3, 13, 6)
    # The chunk that holds only the role is no token.
    assert all(request["ttft_ms"] >= 1e3 * PREFILL_SECONDS for request in report["runs"][0]["requests"])
    assert report["duration_s"] >= 3 * PREFILL_SECONDS
    assert "made-up" not in json.dumps(report) and "Decode/s" in capsys.readouterr().out


def test_failures_are_counted_and_explained(server, tmp_path):
    faults = {
        "refuse": "HTTP 400",
        "cut": "no finish_reason",
        "error": "out of memory",
        "garbage": "not in OpenAI's format",
        "no usage": "include_usage",
    }
    status, report = bench(server, tmp_path, [{"prompt": prompt} for prompt in (*faults, "fine")], "--max_tokens=4")
    assert (status, report["completed"], report["failed"], report["output_tokens"]) == (1, 1, 5, 4)
    for request, message in zip(report["runs"][0]["requests"], faults.values(), strict=False):
        assert message in request["error"]


def test_a_sweep_names_the_requests_whose_output_changed(server, tmp_path):
    lines, plot = [{"prompt": "fine"}, {"prompt": "vary", "id": "unsteady"}], tmp_path / "plot.svg"
    _, report = bench(server, tmp_path, lines, "--max_concurrency=1,2", f"--plot={plot}")
    assert report["same_tokens"] is False
    assert [row["differing_requests"] for row in report["runs"]] == [None, ["unsteady"]]
    assert "prefix cache" in report["notes"][0] and "Concurrent requests" in plot.read_text()


def test_a_stopped_benchmark_resumes_and_more_repeats_can_be_added(server, tmp_path, monkeypatch):
    lines, drive = [{"prompt": "vary"}], by_url.drive

    def stopped_in_the_third_run(*arguments):
        if len(server.seen) == 3:
            raise KeyboardInterrupt
        return drive(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(by_url, "drive", stopped_in_the_third_run)
        _, stopped = bench(server, tmp_path, lines, "--repeats=3")
    assert "Only 2 of 3 runs were measured." in stopped["notes"]
    status, resumed = bench(server, tmp_path, lines, "--repeats=3")
    assert (status, len(server.seen)) == (0, 5)  # with two warm-ups
    assert resumed["runs"][:2] == stopped["runs"] and resumed["runs"][2]["differing_requests"] == [1]
    assert bench(server, tmp_path, lines, "--repeats=2") == (0, resumed) and len(server.seen) == 5
    assert bench(server, tmp_path, lines, "--repeats=4")[1]["summary"][0]["repeats"] == 4


def test_only_the_same_benchmark_resumes_and_its_failed_runs_are_measured_again(server, tmp_path, capsys):
    lines = [{"prompt": "fine"}, {"prompt": "cut"}]
    _, report = bench(server, tmp_path, lines)
    assert bench(server, tmp_path, lines, "--seed=1") == (2, report)
    assert "seed=0, not 1" in capsys.readouterr().err
    assert bench(server, tmp_path, lines[:1]) == (2, report)
    assert "other requests" in capsys.readouterr().err
    assert len(server.seen) == 3
    assert len(bench(server, tmp_path, lines)[1]["runs"]) == 1 and len(server.seen) == 6


def test_a_report_to_stdout_is_added_to_the_file_that_it_leads_to(server, tmp_path):
    command = [sys.executable, "-m", "launch", "bench", server.flag, "--random_prompt_tokens=4", "--repeats=2"]
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as stdout:
        done = subprocess.run([*command, "--output=/dev/stdout"], stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "Decode/s" in done.stderr
    earlier, report = log.read_text().split("\n", 1)
    assert (earlier, len(json.loads(report)["runs"])) == ("earlier", 2)
    assert list(tmp_path.iterdir()) == [log]


def test_a_pipe_gets_one_report(server, capsys):
    reading, writing = os.pipe()
    status = run(["bench", server.flag, "--random_prompt_tokens=4", "--repeats=2", f"--output=/dev/fd/{writing}"])
    os.close(writing)
    with open(reading) as pipe:
        assert (status, len(json.load(pipe)["runs"])) == (0, 2)
    assert "Decode/s" in capsys.readouterr().out


def test_a_tilde_stands_for_the_home_folder(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run(["bench", server.flag, "--random_prompt_tokens=4", "--output=~/out.json"]) == 0
    assert (tmp_path / "out.json").is_file() and run(["bench", "--report=~/out.json"]) == 0
    assert Settings(random_prompt_tokens=4, trace="~/traces").trace == str(tmp_path / "traces")


@pytest.mark.parametrize(
    ("suffix", "arguments", "message"),
    [
        ("/v2", [], "names no model: HTTP 404"),
        ("", ["--model=other"], "warm-up request"),
        ("", ["--modes=k1"], "needs the engine in this process"),
        ("", ["--widths=4"], "--widths cannot reach"),
        ("?x=1", [], "an address such as"),
    ],
)
def test_refusals(server, suffix, arguments, message, capsys):
    assert run(["bench", server.flag + suffix, "--random_prompt_tokens=4", *arguments]) == 2
    assert message in capsys.readouterr().err
