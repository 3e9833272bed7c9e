"""API keys, salts and the lock on remote drafting, with no engine."""

import itertools

import pytest

from launch.main import run
from specstream_jax.serving.clients import accepted_key_ids, cache_salt, key_id


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("SPECSTREAM_API_KEY", "SPECSTREAM_API_KEYS", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environment", "keys"),
    [
        ({}, []),
        ({"SPECSTREAM_API_KEY": "", "SPECSTREAM_API_KEYS": ""}, []),
        ({"SPECSTREAM_API_KEY": "a,b c"}, ["a,b c"]),
        ({"VLLM_API_KEY": "v"}, ["v"]),
        ({"SPECSTREAM_API_KEYS": "a, b\r\nc,", "SPECSTREAM_API_KEY": "d", "VLLM_API_KEY": "v"}, ["a", "b", "c", "d"]),
    ],
)
def test_keys_come_from_the_environment(monkeypatch, environment, keys):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert accepted_key_ids() == {key_id(key.encode()) for key in keys}


def test_a_list_with_no_key_does_not_open_the_server(monkeypatch, capsys):
    monkeypatch.setenv("SPECSTREAM_API_KEYS", ",")  # as from "$FIRST,$SECOND", with neither set
    assert run(["serve", "./absent", "--port=0"]) == 2
    assert "holds no key" in capsys.readouterr().err


def test_no_two_identities_have_one_salt():
    texts = [None, "a", "b", "ab", "null", 'a", "b', "a\0", "\ud83d"]
    identities = list(itertools.product([None, "a", "ab"], texts, [*texts, 1, "1", {"id": 1}], texts))
    salts = {
        cache_salt(key, {"cache_salt": salt, "user": user, "safety_identifier": safety}, by_user=True)
        for key, salt, user, safety in identities
    }
    assert len(salts) == len(identities)


def test_a_user_that_would_take_long_to_spell_is_refused():
    with pytest.raises(ValueError, match="user holds too many values"):
        cache_salt(None, {"user": [0.1] * 1000}, by_user=True)


def test_an_operator_may_let_end_users_share():
    def salt(key="k", **body):
        return cache_salt(key, body, by_user=False)

    assert salt() == salt(user="a") == salt(safety_identifier="b")
    assert len({salt(), salt("other"), salt(cache_salt="a")}) == 3


@pytest.mark.parametrize(
    ("address", "api_key"),
    [("5555", "k"), ("0.0.0.0:5555", ""), ("*:5555", ""), ("[::]:5555", ""), ("127.example.com:5555", "")],
)
def test_drafting_for_others_needs_its_key_before_the_model_is_looked_for(monkeypatch, capsys, address, api_key):
    monkeypatch.setenv("SPECSTREAM_API_KEY", api_key)
    monkeypatch.setattr("specstream_jax.draft_worker.hosting.Endpoint", None)  # whatever happens, nothing listens
    assert run(["serve", "./absent", "--port=0", f"--draft_listen={address}"]) == 2
    assert "Set draft_key" in capsys.readouterr().err


def test_a_draft_key_is_read_before_the_model_is_looked_for(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("SPECSTREAM_API_KEY", "k")
    command = ["serve", "./absent", "--port=0", "--draft_listen=127.0.0.1:*", f"--draft_key={tmp_path / 'key'}"]
    assert run(command) == 2
    assert "Cannot read the draft_key" in capsys.readouterr().err
    (tmp_path / "key").write_bytes(bytes(32))
    assert run(command) != 0
    assert "absent" in capsys.readouterr().err
