"""`train_streams` as a function, and what it reports."""

import json

import numpy as np
import pytest

from checkpoints_convert import add_streams, open_checkpoint
from specstream_jax import train_streams
from specstream_jax.training.learner import State
from specstream_jax.training.outcome import TrainedStreams, chance_of
from specstream_jax.training.workspace import Progress, Workspace
from tests import tiny

QWEN3 = tiny.TINY / "qwen3"


@pytest.mark.slow
def test_streams_of_random_text_warn_and_keep_their_losses_and_settings(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("specstream_jax.training.batches._FEWEST_ROWS", 32)
    pairs = [{"prompt_ids": [seed + 3], "completion_ids": tiny.random_prompt(24, seed)} for seed in range(8)]
    trained = train_streams(QWEN3, pairs, tmp_path / "streams", steps=3, batch_tokens=1, dtype="float32")
    assert trained.learned_nothing and "The streams learned nothing" in caplog.text
    assert len(trained.losses) == 3 and [each["step"] for each in trained.accuracy] == [1, 2, 3]
    assert trained.settings.items() >= {"model": "qwen3", "steps": 3, "learning_rate": 0.01, "pairs": 8}.items()
    kept = json.loads((trained.path / "training.json").read_text())
    assert kept.pop("format_version") == 1 and TrainedStreams(trained.path, **kept) == trained
    tensors = add_streams(open_checkpoint(QWEN3), trained).stream_tensors
    assert trained.parameters == sum(tensor.size for tensor in tensors.values())
    assert all("completion_ids" in pair for pair in pairs)


def test_streams_name_a_gguf_file_without_its_local_path(tmp_path, monkeypatch):
    learned = State({"embeddings": np.ones(2)}, None), Progress(1, 1, {}, [1.0], [{"streams": [1.0]}])
    monkeypatch.setattr("specstream_jax.training.trainer._learn", lambda *_: learned)
    pairs = [{"prompt_ids": [5], "completion_ids": [6, 7]}]
    trained = train_streams(tiny.TINY / "qwen3_gguf" / "model.gguf", pairs, tmp_path / "streams")
    manifest = json.loads((trained.path / "streams.json").read_text())
    assert manifest["base_model"] == trained.settings["model"] == "model.gguf"


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([{"prompt_ids": [5]}], {"step": 3}, "no option 'step'. Did you mean steps"),
        ([{"prompt_ids": [5]}, {"prompt_ids": [9999]}], {}, r"input\[1\]: "),
        ([], {}, "input holds no pairs"),
        ({"prompt": ["a", "b"]}, {}, "input must be a file's path, or a list"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, given, options, message):
    with pytest.raises(ValueError, match=message):
        train_streams(QWEN3, given, tmp_path / "streams", **options)
    assert not any(tmp_path.iterdir())


def test_chance_is_the_better_of_the_commonest_token_and_an_echo():
    assert chance_of([(1, 7, 7, 2)], [(7, 3, 7, 4, 5)]) == 1 / 4
    assert chance_of([(1, 7, 7, 2)], [(3, 3, 3, 7, 5)]) == 2 / 4
    assert chance_of([(1,)], [(1,)]) == 0


@pytest.mark.parametrize(("accuracy", "chance", "nothing"), [(0.11, 0.1, True), (0.2, 0.1, False), (1, 1, False)])
def test_what_counts_as_learning(tmp_path, accuracy, chance, nothing):
    assert TrainedStreams(tmp_path, 1, {}, [], [{"streams": [accuracy, 0]}], chance).learned_nothing == nothing


def test_an_unfinished_training_that_kept_no_losses_still_opens(tmp_path):
    workspace = Workspace(tmp_path / "out", {})
    np.savez(workspace.folder / "state.npz", json.dumps({"done": 2, "steps": 5, "settings": {}}), np.ones(3))
    progress, [leaf] = workspace.saved({})
    workspace.close()
    assert progress == (2, 5, {}, (), ()) and leaf.tolist() == [1, 1, 1]
