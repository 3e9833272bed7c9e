"""Small records for the tests of the disk tier's folder, which need no model."""

import os
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
MODEL = b"\x01" * 16
OTHER = b"\x02" * 16
SIZE = 10_500  # a little more than a file of `put`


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
