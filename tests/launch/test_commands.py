import io
import json
import subprocess
import sys

import pytest

from launch.main import COMMANDS, run
from specstream_jax import SamplingParams
from tests import tiny

FLAGS = ["--dtype=float32", "--chunk-tokens=32", "--host_kv_bytes=0", "--max_num_seqs", "1"]
SAMPLING = ["--max_tokens=6", "--temperature=0", "--ignore_eos"]
PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(talking_model):
    with tiny.load(talking_model, **tiny.ALONE) as llm:
        yield llm


def test_generate_streams_text_to_stdout_and_all_else_to_stderr(talking_model, llm, capsys, tmp_path):
    (tmp_path / "flags").write_text("\n".join(["# a comment", f"--model={talking_model}", *FLAGS]))
    assert run(["generate", f"--flagfile={tmp_path / 'flags'}", "--prompt=Hello", *SAMPLING]) == 0
    out, err = capsys.readouterr()
    assert out == llm.generate("Hello", PARAMS)[0].text + "\n"
    for part in ("Loading the model", "KV capacity", "5 tokens in, 6 out", "tokens/s", "accept length", "streamed"):
        assert part in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_a_message(talking_model, llm, capsys, tmp_path, encoding):
    (tmp_path / "prompt").write_bytes("é\r\nb".encode(encoding))
    assert (
        run(["generate", str(talking_model), f"--prompt_file={tmp_path / 'prompt'}", "--chat", *FLAGS, *SAMPLING]) == 0
    )
    assert capsys.readouterr().out == llm.chat([{"role": "user", "content": "é\nb"}], PARAMS)[0].text + "\n"


def test_a_file_of_requests_goes_on_past_bad_lines(talking_model, llm, capsys, tmp_path):
    lines = [
        '{"id": "a", "prompt": "Hi", "max_tokens": 2}',
        "",
        "{oops",
        '{"prompt_ids": [999]}',
        '{"prompt_ids": [5]}',
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    command = ["generate", str(talking_model), f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"]
    assert run([*command, *FLAGS, *SAMPLING]) == 1
    written = (tmp_path / "out").read_text()
    results = {line["id"]: line for line in map(json.loads, written.splitlines())}
    assert results["a"]["token_ids"] == llm.generate("Hi", PARAMS)[0].token_ids[:2]
    assert results[5]["token_ids"] == llm.generate([5], PARAMS)[0].token_ids
    assert "line 3: this is not valid JSON" in results[3]["error"]
    assert "token id 999" in results[4]["error"]
    assert "2 of 4 requests failed" in capsys.readouterr().err
    assert run(command) == 2
    assert (tmp_path / "out").read_text() == written


def test_chat_carries_the_conversation_and_survives_a_bad_turn(talking_model, llm, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n{'x' * 2000}\nTwo\n"))
    assert run(["chat", str(talking_model), *FLAGS, *SAMPLING]) == 0
    messages = [{"role": "user", "content": "One"}]
    first = llm.chat(messages, PARAMS)[0].text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Two"}]
    out, err = capsys.readouterr()
    assert out == f"{first}\n{llm.chat(messages, PARAMS)[0].text}\n"
    assert "maximum context length" in err


def test_convert_gives_a_model_that_says_the_same(talking_model, llm, capsys, tmp_path):
    assert run(["convert", f"--model={talking_model}", f"--output={tmp_path / 'out'}", "--verify"]) == 0
    assert run(["generate", str(tmp_path / "out"), "--prompt=Hello", *FLAGS, *SAMPLING]) == 0
    assert capsys.readouterr().out == llm.generate("Hello", PARAMS)[0].text + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["genrate"], "Did you mean generate?"),
        (["generate", "--prompt=a"], "No model was given"),
        (["generate", "./missing", "--prompt=a"], "missing"),
        (["generate", "m"], "exactly one of"),
        (["generate", "m", "--prompt="], "prompt is empty"),
        (["generate", "m", "--prompt=a", "b"], "'b' belongs to no flag"),
        (["generate", "m", "--prompt_file=./missing"], "Cannot read ./missing"),
        (["generate", "m", "--prompt=a", "--max_token=3"], "Did you mean --max_tokens?"),
        (["generate", "m", "--prompt=a", "--top_p=high"], "top_p must be a number of at least 0 and at most 1"),
        (["generate", "m", "--prompt=a", "--widths=2,x"], "widths must be"),
        (["generate", "--flagfile=./missing"], "missing"),
    ],
    ids=str,
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_help_lists_a_commands_flags_without_importing_jax():
    script = f"""
import sys
from launch.main import run
assert [run([name, "--help"]) for name in {list(COMMANDS)}] == {[0] * len(COMMANDS)}
assert "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--tail_tokens: A request's newest tokens" in done.stdout
