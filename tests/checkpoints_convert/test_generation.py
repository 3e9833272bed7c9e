"""generation_config.json: each key is obeyed, changes nothing, or is named."""

import pytest

from checkpoints_convert import CheckpointError, convert, open_checkpoint
from checkpoints_convert.generation import ignored_settings
from checkpoints_convert.settings import Settings
from tests import tiny
from tests.tiny import edit_json

OBEYED = (
    "bad_words_ids do_sample eos_token_id min_p repetition_penalty stop_strings suppress_tokens temperature top_k top_p"
)
# These choose how the same tokens are computed or returned, or matter only to beams or encoders.
HARMLESS = """
    _from_model_config assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id
    cache_config cache_implementation compile_config continuous_batching_config decoder_start_token_id disable_compile
    early_stopping is_assistant low_memory max_cache_len max_matching_ngram_size num_assistant_tokens
    num_assistant_tokens_schedule output_attentions output_hidden_states output_logits output_scores pad_token_id
    prefill_chunk_size prompt_lookup_num_tokens renormalize_logits return_dict_in_generate speculation_type
    target_lookbehind transformers_version use_cache use_mtp
"""


def with_generation(folder, **settings):
    edit_json(tiny.variant(folder) / "generation_config.json", **settings)
    return folder


def test_generation_settings(tmp_path):
    assert open_checkpoint(tiny.variant(tmp_path)).sampling_defaults == {}
    checkpoint = open_checkpoint(with_generation(tmp_path, eos_token_id=[7, 9], temperature=0.6, top_k=20, top_p=None))
    assert checkpoint.stop_token_ids == {2, 7, 9}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert open_checkpoint(with_generation(tmp_path, do_sample=False)).sampling_defaults["temperature"] == 0


def test_every_key_that_transformers_knows_is_accounted_for():
    keys = pytest.importorskip("transformers").GenerationConfig().to_dict().keys() - set(OBEYED.split())
    named = ignored_settings(Settings("a file", dict.fromkeys(keys, 7)))
    assert keys - set(named) <= set(HARMLESS.split())


def test_transformers_own_defaults_are_not_named():
    defaults = pytest.importorskip("transformers").GenerationConfig._get_default_generation_params()
    assert ignored_settings(Settings("a file", defaults)) == []


def test_settings_are_obeyed_or_named_once_and_survive_conversion(tmp_path, caplog):
    source = with_generation(
        tmp_path / "source",
        stop_strings="END",
        eos_token_id=7,
        suppress_tokens=[3, 9999],
        bad_words_ids=[[4], [5, 6], [7]],
        no_repeat_ngram_size=3,
        num_beams=1,
    )
    for folder in (source, convert(source, tmp_path / "out")):
        checkpoint = open_checkpoint(folder)
        assert (checkpoint.stop_strings, checkpoint.suppressed_token_ids) == (("END",), {3, 4})
        (warning,) = (message for message in caplog.messages if str(folder) in message)
        assert "generation_config.json: no_repeat_ngram_size." in warning
        assert checkpoint.bad_words_ids == ((5, 6),)


def test_config_json_counts_only_where_there_is_no_generation_config(tmp_path):
    checkpoint = open_checkpoint(tiny.variant(tmp_path, top_k=3, suppress_tokens=[5]))
    assert (checkpoint.sampling_defaults, checkpoint.suppressed_token_ids) == ({"top_k": 3}, {5})
    edit_json(tmp_path / "generation_config.json", top_p=0.5)
    assert open_checkpoint(tmp_path).sampling_defaults == {"top_p": 0.5}


@pytest.mark.parametrize(
    ("key", "value"), [("stop_strings", [""]), ("stop_strings", 3), ("suppress_tokens", "3"), ("bad_words_ids", [3])]
)
def test_a_bad_value_is_named(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json, {key} is"):
        open_checkpoint(with_generation(tmp_path, **{key: value}))
