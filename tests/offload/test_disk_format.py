"""A record's file: what is saved comes back, and damage is noticed."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
import xxhash

from offload.disk import format
from tests.offload.disk_records import MODEL, OTHER, ROOT, file_of, hits, put, save

SAMPLE = {
    "kv": np.arange(-3, 3).reshape(2, 3).astype(ml_dtypes.bfloat16),
    "packed": np.array([1, 2, 255], np.uint8),
}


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
