"""The disk tier's folder, with no model: the format, failing disks, sharing and the cap."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import xxhash

from offload.disk import DiskFolder, format, space
from offload.disk.inventory import clear, list_models
from offload.disk.ledger import Ledger
from offload.disk.tree import Tree

ROOT = Path(__file__).parents[2]
MODEL = b"\x01" * 16
OTHER = b"\x02" * 16
SIZE = 10_500  # a little more than a file of `put`
SAMPLE = {
    "kv": np.arange(-3, 3).reshape(2, 3).astype(ml_dtypes.bfloat16),
    "packed": np.array([1, 2, 255], np.uint8),
}


@pytest.fixture
def opened(tmp_path):
    """Each call opens the folder anew, as another process would."""
    with contextlib.ExitStack() as stack:

        def open_records(max_bytes=None, fingerprint=MODEL, **options):
            folder = stack.enter_context(contextlib.closing(DiskFolder(tmp_path, max_bytes, **options)))
            return folder.records(fingerprint, {"model": "tiny"})

        yield open_records


def content(key):
    return np.random.default_rng(list(key)).integers(0, 256, 10_000, np.uint8)


def save(records, key, parent=None):
    return records.save(key, {"kv": content(key)}, kind="chunk", tokens=16, parent=parent)


def put(records, *keys, chain=False):
    for parent, key in zip((None, *keys), keys, strict=False):
        save(records, key, parent if chain else None)
        assert records.folder.flush()


def hits(records, key):
    record = records.load(key).result(20)
    assert record is None or np.array_equal(record.arrays["kv"], content(key))
    return record is not None


def file_of(folder, key, fingerprint=MODEL):
    return folder / "specstream-kv" / fingerprint.hex() / key.hex()[:2] / f"{key.hex()}.kv"


def stored(folder):
    return {bytes.fromhex(path.stem) for path in folder.rglob("*.kv")}


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.kv"))


def numbered(count, prefix=b""):
    return [prefix + bytes([number]) for number in range(count)]


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@contextlib.contextmanager
def stalling(monkeypatch, owner, name):
    over = threading.Event()
    real = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: over.wait() and real(*arguments))
        try:
            yield
        finally:
            over.set()


def test_arrays_come_back_bit_for_bit_after_a_restart(opened):
    arrays = SAMPLE | {
        "blocks": np.random.default_rng(0).integers(0, 2**32, 700_001, np.uint32).view(np.float32),
        "strided": np.arange(12).reshape(3, 4).T,
        "scalar": np.array(1.5, np.float16),
        "empty": np.zeros((0, 4), np.int8),
    }
    first = opened()
    put(first, b"p")
    assert first.save(b"k", arrays, kind="state", tokens=3, parent=b"p", meta={"é": [1]})
    first.folder.close()
    assert not save(first, b"late") and not first.contains(b"k") and not hits(first, b"k")
    record = opened().load(b"k").result()
    assert record[1:] == ("state", 3, b"p", {"é": [1]})
    for label, array in arrays.items():
        found = record.arrays[label]
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert not found.size or found.ctypes.data % 64 == 0
    assert not opened(fingerprint=OTHER).contains(b"k")


def test_the_sample_of_version_1_opens_and_is_as_documented(opened, tmp_path):
    data = (ROOT / "tests/data/disk_kv_v1/record.kv").read_bytes()
    magic, version, length, checksum = struct.unpack_from("<8sII16s", data)
    assert (magic, version) == (b"SPECSKV\n", 1)
    assert checksum == xxhash.xxh3_128_digest(f"1 {MODEL.hex()} abcd {length}\n".encode() + data[32:])
    assert json.loads(data[32 : 32 + length])["arrays"]["packed"] == {"dtype": "uint8", "shape": [3], "offset": 64}
    assert data[32 + length + 64 :].rstrip(b"\0") == b"\x01\x02\xff"
    path = file_of(tmp_path, b"\xab\xcd")
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    record = opened().load(b"\xab\xcd").result()
    assert record[1:] == ("chunk", 2, b"\x12\x34", {"pages": 1})
    assert record.arrays["kv"].dtype == ml_dtypes.bfloat16
    assert record.arrays["kv"].tolist() == [[-3, -2, -1], [0, 1, 2]]


def test_no_flipped_bit_or_cut_goes_unnoticed(tmp_path):
    data = (ROOT / "tests/data/disk_kv_v1/record.kv").read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
    path = tmp_path / "record"
    for damaged in [*flipped, *(data[:at] for at in range(len(data))), data + b"\0"]:
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        format.read_header(str(path))  # eviction and listings must survive it
        with open(path, "rb", buffering=0) as file, pytest.raises(format.Unusable):
            format.read(file, format.Name(MODEL, b"\xab\xcd"), lambda _: None)


HARMS = {
    "flipped": (lambda path, _: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "is damaged"),
    "cut": (lambda path, _: os.truncate(path, 100), "is cut short"),
    "missing": (lambda path, _: path.unlink(), "has gone"),
    "newer": (lambda path, _: path.write_bytes(b"SPECSKV\n\2" + path.read_bytes()[9:]), "has format version 2"),
    "of another key": (lambda path, folder: shutil.copy(file_of(folder, b"b"), path), "is damaged"),
    "of another model": (lambda path, folder: shutil.copy(file_of(folder, b"a", OTHER), path), "is damaged"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_file_is_a_miss_that_is_logged_once_and_replaced(opened, tmp_path, caplog, harm):
    records = opened()
    put(records, b"a", b"b")
    put(records.folder.records(OTHER, {}), b"a")
    do_harm, words = HARMS[harm]
    do_harm(file_of(tmp_path, b"a"), tmp_path)
    assert not hits(records, b"a") and not hits(records, b"a") and not records.contains(b"a")
    (message,) = caplog.messages
    assert words in message and str(file_of(tmp_path, b"a")) in message
    assert records.folder.counters().failed_reads == 1
    put(records, b"a")
    assert hits(records, b"a") and hits(opened(), b"a")


def test_a_slow_file_is_a_miss_that_holds_up_no_other(opened, tmp_path, caplog):
    records = opened(timeout=0.5)
    put(records, b"a", b"b")
    path = file_of(tmp_path, b"a")
    path.unlink()
    os.mkfifo(path)
    with open(path, "r+b", buffering=0):  # a read waits for bytes that never come
        slow = records.load(b"a")
        assert hits(records, b"b")
        assert slow.result(20) is None and not records.contains(b"a")
        put(records, b"a")
        assert hits(records, b"a")
        assert ["too slow" in message for message in caplog.messages] == [True]


def test_a_stalled_disk_blocks_nothing(opened, monkeypatch):
    records = opened(timeout=0.3, queue_bytes=25_000)
    keys = numbered(9)
    put(records, *keys)
    with stalling(monkeypatch, Tree, "read"), stalling(monkeypatch, Tree, "publish"):
        assert [save(records, key) for key in (b"x", b"y", b"z")] == [True, True, False]
        assert hits(records, b"y")  # from the queue
        loads = [records.load(key) for key in keys]
        assert [load.result(20) for load in loads] == [None] * 9
        assert not records.folder.flush() and records.failing
        assert records.folder.counters().queued_bytes == 0
        records.folder.close()
    with stalling(monkeypatch, Tree, "make"):
        assert not opened(timeout=0.3).folder.flush()


def test_waiting_for_the_device_is_no_stall(opened):
    class Computing:
        nbytes = 10_000

        def __array__(self, dtype=None, copy=None):
            threading.Event().wait(0.8)
            return content(b"a")

    records = opened(timeout=0.4)
    records.save(b"a", {"kv": Computing()}, kind="chunk")
    assert records.folder.flush() and hits(opened(), b"a")


def test_a_disk_that_fills_during_a_write_leaves_nothing(opened, tmp_path, monkeypatch, caplog):
    records = opened()
    put(records, b"a")
    with monkeypatch.context() as patch:
        patch.setattr(format, "write", lambda file, *_: file.write(b"part") and failing(errno.ENOSPC)())
        put(records, b"b", b"c")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"ledger", "61.kv"}
    assert hits(records, b"a") and not records.contains(b"b")
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert records.folder.counters().dropped_writes == 1


def test_a_read_only_disk_is_still_read(opened, monkeypatch, caplog):
    put(opened(), b"a")
    monkeypatch.setattr("offload.disk.ledger.open_private", failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    records = opened()
    put(records, b"b")
    assert hits(records, b"a") and not records.contains(b"b") and records.folder.flush()
    assert ["Read-only" in message for message in caplog.messages] == [True]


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


def test_eviction_takes_the_least_recently_used_and_leaves_no_orphan(opened, tmp_path):
    records = opened(8 * SIZE)
    put(records, b"a1", b"a2", b"a3", chain=True)
    put(records, b"b1", b"b2", b"b3", chain=True)
    put(records, b"c", b"d")
    records.touch([b"a3"])
    assert hits(records, b"c")
    put(records, b"e")
    assert stored(tmp_path) == {b"a1", b"a2", b"a3", b"b1", b"c", b"d", b"e"}
    assert not save(records, b"b3", parent=b"b2")
    opened(4 * SIZE, OTHER)
    assert stored(tmp_path) == {b"a1", b"c", b"e"}


def test_a_chain_longer_than_the_cap_keeps_its_start(opened, tmp_path, caplog):
    records = opened(4 * SIZE)
    put(records, b"old")
    put(records, *numbered(8), chain=True)
    assert stored(tmp_path) == set(numbered(4))
    assert ["Raise disk_kv_bytes" in message for message in caplog.messages] == [True]
    put(records, b"new")
    assert hits(records, b"new")


def test_the_default_cap_leaves_a_margin_and_gives_way(opened, tmp_path, monkeypatch):
    disk = SimpleNamespace(total=100 * SIZE, free=60 * SIZE)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert opened().folder.counters().max_bytes == 30 * SIZE
    disk.free = 13 * SIZE
    records = opened()
    assert records.folder.counters().max_bytes == 3 * SIZE
    put(records, b"a", b"b")
    disk.free = 0
    put(records, b"c")
    assert stored(tmp_path) == set()


def test_a_record_that_found_no_room_is_saved_once_there_is_some(opened, monkeypatch):
    records = opened(timeout=0.3)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * SIZE, free=0))
        put(records, b"a")
    assert not records.contains(b"a")
    threading.Event().wait(0.3)
    put(records, b"a")
    assert hits(records, b"a")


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


def test_eviction_skips_what_it_cannot_delete(opened, tmp_path, monkeypatch, caplog):
    records = opened(3 * SIZE)
    delete = Tree.delete
    monkeypatch.setattr(Tree, "delete", lambda *args: (failing(errno.EPERM) if args[1].key == b"a" else delete)(*args))
    put(records, b"a", *numbered(6))
    assert {b"a", b"\5"} <= stored(tmp_path) and used(tmp_path) <= 3 * SIZE
    assert ["cannot be evicted" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("empty", [clear, lambda path: DiskFolder(path, 1).close()], ids=["clear", "evict"])
def test_only_our_files_are_deleted(opened, tmp_path, empty):
    put(opened(), b"a")
    ours = file_of(tmp_path, b"a")
    elsewhere = tmp_path / "elsewhere" / "61" / "61.kv"
    elsewhere.parent.mkdir(parents=True)
    theirs = [elsewhere, tmp_path / "61.kv", ours.with_name("notes.kv"), ours.with_suffix(".bak")]
    for path in theirs:
        path.write_text("mine")
    links = [ours.with_name("6162.kv"), tmp_path / "specstream-kv" / OTHER.hex()]
    links[0].symlink_to(elsewhere)
    links[1].symlink_to(tmp_path / "elsewhere")
    empty(tmp_path)
    assert not ours.exists() and all(path.exists() for path in theirs + links)


@pytest.mark.parametrize("cap", [20, 200])
def test_the_work_for_a_write_does_not_grow_with_the_folder(opened, monkeypatch, cap):
    visits = []
    scan = Tree.scan
    monkeypatch.setattr(Tree, "scan", lambda *args: (visits.append(entry) or entry for entry in scan(*args)))
    monkeypatch.setattr(space, "read_header", lambda path: visits.append(path) or format.read_header(path))
    records = opened(cap * SIZE)
    put(records, *numbered(cap, b"a"), *numbered(cap, b"b"))
    assert records.folder.counters().evictions > cap / 2
    assert len(visits) < 30 * cap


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


def test_a_flush_on_the_writers_own_thread_does_not_wait_for_itself(opened):
    folder = opened().folder
    assert folder._writer.submit(lambda _: folder.flush()).result(timeout=30) is False
