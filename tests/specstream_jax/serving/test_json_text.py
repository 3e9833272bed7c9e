"""Against the json module."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specstream_jax.protocols import json_text
from specstream_jax.protocols.json_text import Encoded, encode, encode_in_pieces, parse_body

TEXTS = st.text('\\",:[{é\n')
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12)


def structure(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(structure, value.values()))
    return 1 + sum(map(structure, value)) if isinstance(value, list) else 0


@settings(deadline=None, max_examples=60)
@given(VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_count_is_exact_wherever_a_part_ends(value, part, encoding):
    body = {"value": value}
    data = json.dumps(body, ensure_ascii=False).encode(encoding)
    with mock.patch.multiple(json_text, _SCAN_CHARACTERS=part, MAX_STRUCTURE=structure(body)):
        assert parse_body(data) == body
        json_text.MAX_STRUCTURE -= 1
        with pytest.raises(ValueError, match="arrays, objects and keys"):
            parse_body(data)


@pytest.mark.parametrize(("item", "limit"), [(b"1,", "4,194,304 values"), (b"[1],", "1,048,576 arrays")])
def test_too_many_values_are_refused_before_any_is_made(monkeypatch, item, limit):
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(ValueError, match=limit):
        parse_body(b'{"prompt":[' + item * (5 << 20) + b"1]}")


def test_what_large_clients_bring_is_read():
    body = {
        "prompt": list(range(1 << 20)),
        "document": '{"a": [1, 2, 3, 4, 5]}, ' * 1_000_000,
        "logit_bias": dict.fromkeys(map(str, range(262_144)), -100),
        "maximum": int(1.7976931348623157e308),
    }
    assert parse_body(json.dumps(body).encode()) == body


@pytest.mark.parametrize("data", [b"", b"\xff{}", b"[" * 100_000, b'{"n":' + b"1" * 401 + b"}", b"[]"], ids=len)
def test_a_bad_body_is_named(data):
    with pytest.raises(ValueError, match="The body"):
        parse_body(data)


@settings(deadline=None, max_examples=60)
@given(VALUES)
def test_pieces_add_up_to_the_whole(value):
    with mock.patch.object(json_text, "_SLICE_ITEMS", 2):
        pieces = encode_in_pieces({"plain": value, "encoded": Encoded([encode(value)] * 2)})
        assert b"".join(pieces) == encode({"plain": value, "encoded": [value] * 2})
