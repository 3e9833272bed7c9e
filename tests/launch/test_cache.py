import contextlib
import datetime
import json
import os

import numpy as np
import pytest

from launch.main import run
from offload.disk import DiskFolder
from offload.disk.tree import Tree

MODELS = {
    b"\xaa" * 16: {"model": "org/big", "dtype": "bfloat16", "quantization": None},
    b"\xbb" * 16: {"model": "org/big", "dtype": "float32"},
    b"\xcc" * 16: {"model": "org/small"},
}


@pytest.fixture
def cache(tmp_path, capsys):
    with contextlib.closing(DiskFolder(tmp_path)) as folder:
        for fingerprint, description in MODELS.items():
            records = folder.records(fingerprint, description)
            records.save(b"a", {"kv": np.zeros(1 << 17)}, kind="chunk", tokens=2048)
            records.save(b"b", {"kv": np.zeros(1 << 17)}, kind="chunk", tokens=64, parent=b"a")

    def command(*arguments):
        status = run(["cache", f"--disk_kv_dir={tmp_path}", *arguments])
        return status, "".join(capsys.readouterr())

    return command


def ids(cache):
    return {model["id"][:2] for model in json.loads(cache("--json")[1])}


def test_the_list_has_tokens_size_and_last_use(cache, tmp_path):
    for day, path in enumerate(sorted(tmp_path.glob("*/aa*/*/*.kv")), 1):
        os.utime(path, (0, datetime.datetime(2025, 3, day, 9, 30).timestamp()))
    status, text = cache()
    *_, oldest, total = (" ".join(line.split()) for line in text.splitlines())
    assert status == 0
    assert oldest == "aaaaaaaa org/big 2,112 2.0 MiB 2025-03-02 09:30 bfloat16"
    assert total == "6.0 MiB in 6 files."


def test_a_model_whose_files_are_unreadable_is_listed(cache, tmp_path):
    for path in tmp_path.glob("*/cc*/*/*.kv"):
        path.write_text("?")
    assert "cccccccc  (unknown)" in cache()[1]


@pytest.mark.parametrize(
    ("chosen", "left"),
    [([], set()), (["org/big"], {"cc"}), (["--model=bbbbbbbb"], {"aa", "cc"})],
    ids=["all", "name", "id"],
)
def test_clearing(cache, chosen, left):
    status, text = cache("--clear", *chosen)
    assert status == 0 and f"Deleted {6 - 2 * len(left)} files" in text
    assert ids(cache) == left
    assert ("holds no KV" in cache()[1]) == (not left)


@pytest.mark.parametrize("model", ["", "a", "org", "clear"])
def test_an_unknown_model_clears_nothing(cache, model):
    status, text = cache("--clear", f"--model={model}")
    assert status == 2 and "org/big, org/small" in text
    assert len(ids(cache)) == 3


def test_files_that_stay_are_reported(cache, monkeypatch):
    monkeypatch.setattr(Tree, "delete", lambda tree, name: os.rmdir(tree.path(name)))
    status, text = cache("--clear")
    assert status == 1 and "6 files could not be deleted" in text


def test_a_wrong_folder_is_named_and_nothing_is_made(tmp_path, capsys):
    assert run(["cache"]) == 2
    assert "--disk_kv_dir=DIR" in capsys.readouterr().err
    assert run(["cache", f"--disk_kv_dir={tmp_path / 'typo'}"]) == 2
    assert "does not exist" in capsys.readouterr().err
    assert run(["cache", f"--disk_kv_dir={tmp_path}", "--clear"]) == 0
    assert not any(tmp_path.iterdir())
