"""The disk folder among other users and processes, which may die."""

import contextlib
import fcntl
import os
import shutil
import stat
import subprocess
import sys

import pytest

from offload.disk import DiskFolder
from offload.disk.inventory import clear, list_models
from offload.disk.ledger import Ledger
from offload.disk.tree import Tree
from tests.offload.disk_records import OTHER, ROOT, SIZE, hits, numbered, put, save, used


def test_all_that_we_make_is_private_and_the_users_folder_is_untouched(opened, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "specstream-kv").mkdir(0o755)
    put(opened(), b"a")
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_file_or_another_users_folder_is_refused(opened, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        DiskFolder(tmp_path / "file" / "below")
    records = opened()
    put(records, b"a")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ValueError, match=r"another user.*folder of your own"):
        DiskFolder(tmp_path)
    assert not hits(records, b"a")


def test_openers_see_each_others_files_and_share_the_cap(opened, tmp_path):
    first, second = opened(5 * SIZE), opened(5 * SIZE)
    put(first, b"a")
    second.folder.refresh().result()
    assert hits(second, b"a")
    for key in numbered(20):
        save(first, key)
        save(second.folder.records(OTHER, {}), b"o" + key)
        assert first.folder.flush() and second.folder.flush()
        assert 0 < used(tmp_path) <= 5 * SIZE
    first.folder.refresh().result()
    assert not first.contains(b"a") and first.folder.counters().used_bytes == used(tmp_path)


@pytest.mark.parametrize("event", ["cleared", "removed", "ledger damaged"])
def test_the_folder_may_change_under_a_running_engine(opened, tmp_path, event):
    records = opened()
    put(records, b"a")
    if event == "cleared":
        clear(tmp_path)
    elif event == "removed":
        shutil.rmtree(tmp_path)
    else:
        (tmp_path / "specstream-kv/ledger").write_bytes(b"?" * 500)
    records.folder.refresh().result()
    assert records.contains(b"a") == (event == "ledger damaged")
    put(records, b"b")
    assert hits(records, b"b") and records.folder.counters().used_bytes == used(tmp_path)


def test_a_child_that_inherits_the_lock_does_not_keep_it(tmp_path):
    ledger = Ledger(Tree(tmp_path))
    with ledger.locked():
        inherited = os.dup(ledger._descriptor)  # as a fork does
    with open(inherited), open(tmp_path / "specstream-kv/ledger") as file:
        assert fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None


def test_a_forked_child_does_not_wait_for_its_parents_writer(opened, monkeypatch):
    folder = opened().folder
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        patch.setattr(folder, "flush", pytest.fail)
        folder.close()
    assert folder.flush()


WRITER = """
import sys, threading, numpy as np
from offload.disk import DiskFolder, format
records = DiskFolder(sys.argv[1], timeout=float(sys.argv[2])).records(b"\\1" * 16, {})
def save(key):
    records.save(key, {"kv": np.random.default_rng(list(key)).integers(0, 256, 10_000, np.uint8)}, kind="chunk")
def stall(file, pieces, progress):
    file.write(pieces[0].data)
    file.flush()
    print("writing", flush=True)
    threading.Event().wait()
save(b"a")
records.folder.flush()
format.write = stall
save(b"b")
"""


@contextlib.contextmanager
def writer_in_mid_file(folder, timeout):
    command = [sys.executable, "-c", WRITER, str(folder), str(timeout)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "writing\n"
            yield process
        finally:
            process.kill()


def test_a_killed_writer_leaves_whole_files_and_no_lock(opened, tmp_path):
    records = opened()
    with writer_in_mid_file(tmp_path, 60):
        records.folder.refresh().result()
        assert hits(records, b"a") and not records.contains(b"b")
    assert (tmp_path / "specstream-kv/unfinished").exists()
    opened()
    assert not (tmp_path / "specstream-kv/unfinished").exists()
    put(records, b"b")
    assert hits(records, b"b") and [model.files for model in list_models(tmp_path)] == [2]


@pytest.mark.slow
def test_a_stalled_write_does_not_block_the_exit(tmp_path):
    with writer_in_mid_file(tmp_path, 1) as process:
        assert process.wait(30) == 0
