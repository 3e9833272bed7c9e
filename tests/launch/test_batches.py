"""`generate --input`: files as people save them, and runs that end early."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from launch.main import run
from specstream_jax.engine.engine import Engine
from tests import tiny

FLAGS = ["--dtype=float32", "--chunk_tokens=32", "--host_kv_bytes=0", "--max_num_seqs=1", "--drafter=none"]
FLAGS += ["--max_tokens=4", "--temperature=0", "--seed=1", "--ignore_eos"]
RECORDS = [{"id": "a", "prompt": "é"}, {"prompt_ids": [5], "max_tokens": 2}, {"id": "a", "prompt": "c"}, {"prompt": ""}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def generate(talking_model, tmp_path):
    def generate(*more, model=talking_model):
        files = [f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"]
        return run(["generate", str(model), *files, *FLAGS, *more])

    (tmp_path / "in").write_text("\n".join(LINES))
    return generate


def results(path):
    return sorted(path.read_bytes().splitlines())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\r\n".join(LINES) + "\r\n\r\n", "utf-8-sig"),
        ("\r\n".join(LINES), "utf-16"),
        ("\n\ufeff".join(LINES), "utf-8"),
        (json.dumps(RECORDS, indent=2), "utf-8"),
        ("\n".join(LINES).replace('"id"', '"ID"').replace("prompt_ids", "promptIds").replace("x_t", "x-T"), "utf-8"),
    ],
    ids=["windows", "utf-16", "joined", "array", "other names"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_results(generate, tmp_path, text, encoding):
    assert generate() == 1
    clean = results((tmp_path / "out").rename(tmp_path / "clean"))
    (tmp_path / "in").write_bytes(text.encode(encoding))
    assert generate() == 1
    assert results(tmp_path / "out") == clean and len(clean) == 4


def test_a_kill_at_any_point_repeats_and_loses_nothing(generate, tmp_path, capsys):
    assert generate() == 1
    whole = (tmp_path / "out").read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in (0, 5, *ends, *(end - 1 for end in ends)):
        (tmp_path / "out").write_bytes(whole[:cut])
        assert generate("--device_kv_bytes=4MiB") == 1  # memory may be set anew, and the bad line still counts
        assert results(tmp_path / "out") == sorted(whole.splitlines())
    assert "1 of 4 requests failed" in capsys.readouterr().err.splitlines()[-1]


def test_another_run_is_refused_and_the_results_are_left_alone(generate, tmp_path, capsys):
    generate()
    written = (tmp_path / "out").read_bytes()
    other = tiny.add_byte_tokenizer(tiny.variant(tmp_path / "other", change=lambda _, tensor: 2 * tensor))
    retokenised = tiny.add_byte_tokenizer(tiny.variant(tmp_path / "retokenised"), reverse=True)
    assert generate(model=retokenised) == 2
    assert generate(f"--output={tmp_path / 'in'}") == 2 and "is the input" in capsys.readouterr().err.splitlines()[-1]
    assert generate(model=other) == generate("--max_tokens=5") == 2
    (tmp_path / "in").write_text("\n".join(LINES[::-1]))
    assert generate() == 2
    (tmp_path / "out.run").unlink()
    assert generate() == 2
    log = capsys.readouterr().err
    for cause in ("model's checksum was", "max_tokens was 4, and is now 5", "input's checksum was", "no out.run says"):
        assert cause in log
    assert (tmp_path / "out").read_bytes() == written


def test_running_out_of_memory_or_disk_ends_a_run_that_can_go_on(generate, tmp_path, capsys, monkeypatch):
    def exhaust(*_):
        raise MemoryError("Out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_decoding_round", exhaust)
        assert generate() == 1
    assert capsys.readouterr().err.endswith("specstream: Out of memory\n")
    assert b"memory" not in (tmp_path / "out").read_bytes()
    assert generate("--output=/dev/full") == 1
    assert f"/dev/full: {os.strerror(errno.ENOSPC)}" in capsys.readouterr().err.splitlines()[-1]
    assert generate() == 1 and len(results(tmp_path / "out")) == 4


def test_requests_are_read_only_as_they_are_needed(generate, tmp_path):
    """The writer of a pipe holds its last line back until the first result is there."""

    def feed():
        with open(tmp_path / "pipe", "w") as pipe:
            print(*[LINES[1]] * 3, sep="\n", file=pipe, flush=True)
            deadline = time.monotonic() + 120
            while not (tmp_path / "out").stat().st_size and time.monotonic() < deadline:
                time.sleep(0.01)
            print(json.dumps({"id": time.monotonic() < deadline, "prompt": "a"}), file=pipe)

    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=feed, daemon=True).start()
    assert generate(f"--input={tmp_path / 'pipe'}") == 0
    assert json.loads(results(tmp_path / "out")[-1])["id"] is True


def test_ctrl_c_a_damaged_compilation_cache_and_a_closed_pipe(talking_model, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}

    def start(*more):
        return subprocess.Popen(
            [sys.executable, "-m", "launch", "generate", str(talking_model), *FLAGS, *more],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    (tmp_path / "in").write_text(f"{LINES[0]}\n" * 5000)  # more results than a pipe holds
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with start(f"--input={tmp_path / 'in'}", "--output=/dev/stdout") as first:
        expected = json.loads(first.stdout.readline())["text"]
        first.send_signal(signal.SIGINT)
        log = first.communicate()[1].decode()
    assert first.returncode == 130 and log.endswith("specstream: Interrupted.\n") and "Traceback" not in log

    entries = list((tmp_path / "specstream" / "xla").glob("*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    with start(f"--input={tmp_path / 'in'}", "--output=/dev/stdout") as second:
        assert json.loads(second.stdout.readline())["text"] == expected
        second.stdout.close()
        log = second.stderr.read().decode()
    assert second.returncode == 141 and "Traceback" not in log and "Error" not in log
    assert log.count("compilation cache") == 1
    assert entries and all(not entry.exists() or entry.stat().st_size > 100 for entry in entries)
