import json
import math
import re
import shlex
from dataclasses import replace

import pytest

from checkpoints_convert import CheckpointError, Experts, Rope, Scheme, context_remedy, open_checkpoint, read_config
from checkpoints_convert import layer_shapes as layer
from checkpoints_convert import shared_shapes as shared
from checkpoints_convert.shapes import MATRICES
from tests import tiny
from tests.checkpoints_convert.folders import NAMES, TINY

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

# Name: (billions of parameters as published, query heads, KV heads, head size, context, RoPE).
REAL = {
    "DeepSeek-R1-Distill-Qwen-1.5B": (1.78, 12, 2, 128, 131072, Rope(1e4)),
    "DeepSeek-R1-Distill-Qwen-32B": (32.8, 40, 8, 128, 131072, Rope(1e6)),
    "Llama-3.1-8B-Instruct": (8.03, 32, 8, 128, 131072, Rope(5e5, "llama3", 8, 8192)),
    "Llama-3.2-1B": (1.24, 32, 8, 64, 131072, Rope(5e5, "llama3", 32, 8192)),
    "Qwen3-0.6B": (0.596, 16, 8, 128, 40960, Rope(1e6)),
    "Qwen3-0.6B-resaved-v5": (0.596, 16, 8, 128, 40960, Rope(1e6)),
    "Qwen3-8B": (8.19, 32, 8, 128, 40960, Rope(1e6)),
    "Qwen3-32B": (32.8, 64, 8, 128, 40960, Rope(1e6)),
    "Qwen3-30B-A3B": (30.5, 32, 4, 128, 40960, Rope(1e6)),
    "Qwen3-235B-A22B": (235, 64, 4, 128, 40960, Rope(1e6)),
    "internlm2_5-1_8b-chat": (1.89, 16, 8, 128, 32768, Rope(1e6, "dynamic", 2, 32768)),
    "internlm2_5-7b-chat": (7.74, 32, 8, 128, 32768, Rope(1e6, "dynamic", 2, 32768)),
    "internlm2_5-20b-chat": (19.9, 48, 8, 128, 32768, Rope(5e7, "dynamic", 2.5, 32768)),
}


@pytest.fixture
def configs(test_data):
    return test_data / "models" / "configs"


@pytest.mark.parametrize("name", REAL)
def test_real_configs(configs, name):
    config = read_config(configs / name)
    count = sum(map(math.prod, shared(config).values())) + config.layers * sum(map(math.prod, layer(config).values()))
    billions = float(f"{count / 1e9:.3g}")
    found = (billions, config.query_heads, config.kv_heads, config.head_dim, config.context_length, config.rope)
    assert found == REAL[name]


def test_the_only_other_real_config_is_a_quantised_one(configs):
    assert {folder.name for folder in configs.iterdir()} - REAL.keys() == {"Qwen3-32B-FP8"}
    config = read_config(configs / "Qwen3-32B-FP8")
    assert config.shared_schemes() == {}
    assert config.layer_schemes(63) == dict.fromkeys(layer(config).keys() & MATRICES, Scheme.float8(128, "float32"))


def test_transformers_4_and_5_write_the_same_model(configs):
    assert read_config(configs / "Qwen3-0.6B") == read_config(configs / "Qwen3-0.6B-resaved-v5")
    assert read_config(configs / "Qwen3-30B-A3B").experts == Experts(128, 8, normalize=True)


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-0.6B-resaved-v5"])
def test_qwen3_is_stretched_as_its_makers_advise(configs, name):
    assert json.dumps(YARN) in context_remedy(read_config(configs / name), 100_000)
    config = read_config(configs / name, YARN)
    assert config.rope == Rope(1e6, "yarn", 4, 32768, attention_factor=0.1 * math.log(4) + 1)
    assert config.context_length == config.longest_context == 131072


def test_rope_scaling_added_to_a_transformers_5_file_wins_and_keeps_theta(tmp_path):
    folder = tiny.variant(
        tmp_path, of="qwen2", rope_scaling=YARN, rope_parameters={"rope_type": "default", "rope_theta": 5}
    )
    assert replace(read_config(folder).rope, attention_factor=1) == Rope(5, "yarn", 4, 32768)


@pytest.mark.parametrize("off", [{}, {"rope_type": "default"}])
def test_the_option_can_turn_scaling_off(off):
    assert read_config(TINY / "internlm2", off).rope == Rope(5e7)


def test_every_field_of_yarn():
    fields = {"type": "yarn", "factor": math.e, "beta_fast": 16, "beta_slow": 2, "truncate": False}
    rope = read_config(TINY / "qwen3", fields | {"mscale": 2, "mscale_all_dim": 1}).rope
    assert (rope.original_length, rope.beta_fast, rope.beta_slow, rope.truncate) == (1024, 16, 2, False)
    assert rope.attention_factor == pytest.approx(1.2 / 1.1)
    assert read_config(TINY / "qwen3", fields | {"attention_factor": 1.5}).rope.attention_factor == 1.5


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [300, 1024, 1025, 2560, 9000])
def test_the_remedy_admits_the_request(name, tokens):
    config = read_config(TINY / name)
    remedy = context_remedy(config, tokens)
    if tokens > {"linear_rope": 4096, "llama3_rope": 1024}.get(name, math.inf):
        assert remedy.startswith("No flag")
        return
    flags = dict(word.rstrip(",").split("=", 1) for word in shlex.split(remedy) if word.startswith("--"))
    assert int(flags["--max_context"]) == tokens
    assert ("--rope_scaling" in flags) == (tokens > config.longest_context)
    assert read_config(TINY / name, json.loads(flags.get("--rope_scaling", "null"))).longest_context >= tokens


def test_linear_rope_multiplies_the_context(tmp_path):
    assert read_config(TINY / "linear_rope").context_length == 4096
    folder = tiny.variant(tmp_path, of="llama", max_position_embeddings=4096)
    assert read_config(folder, {"type": "linear", "factor": 4}).context_length == 16384


def test_an_original_length_given_twice(tmp_path):
    folder = tiny.variant(tmp_path, rope_scaling=YARN, original_max_position_embeddings=512)
    reference = pytest.importorskip("transformers").AutoConfig.from_pretrained(folder)
    reference.standardize_rope_params()  # as it does before it computes the frequencies
    assert read_config(folder).rope.original_length == reference.rope_parameters["original_max_position_embeddings"]
    assert read_config(folder, YARN).rope.original_length == 32768


def test_a_window_as_long_as_the_context_is_none(tmp_path):
    assert read_config(tiny.variant(tmp_path, of="llama", sliding_window=1024)) == read_config(TINY / "llama")


def test_mistral_has_a_window_unless_its_config_says_null(tmp_path):
    settings = json.loads((TINY / "mistral/config.json").read_text()) | {"max_position_embeddings": 32768}
    del settings["sliding_window"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="sliding_window is 4096"):
        read_config(tmp_path)


def test_layers_without_rope(tmp_path):
    folder = tiny.variant(tmp_path / "smol", of="smollm3", no_rope_layers=None, layer_types=None, num_hidden_layers=9)
    assert read_config(folder).layers_without_rope == {3, 7}
    folder = tiny.variant(tmp_path / "granite", of="granitemoehybrid", position_embedding_type="nope")
    assert read_config(folder).layers_without_rope == {0, 1}


def test_dynamic_ntk_reaches_past_its_default():
    config = read_config(TINY / "internlm2")
    assert (config.context_length, config.longest_context) == (1024, 2560)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"model_type": "gemma3"}, "the gemma3 family"),
        ("qwen3_5", {"model_type": "qwen4_exp"}, "the qwen4_exp family"),
        ("qwen3_5", {"text_config": []}, "text_config is []. It must be a JSON object"),
        ("mistral", {"sliding_window": 512}, "a sliding window shorter than the context"),
        ("mistral", {"sliding_window": 512, "layer_types": ["full_attention"] * 2}, "shorter than the context"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 64, "layer_types": None}, "sliding window"),
        ("smollm3", {"no_rope_layers": [1]}, "a 0 or a 1 for each of the 2 layers"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granitemoehybrid", {"layer_types": None}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 64}, "Granite's experts"),
        ("internlm3", {"bias": True}, "bias is true"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "quantised by hqq"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "does not generate text"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}, "sliding window"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layers of sliding_attention"),
        ("qwen3", {"rope_scaling": {"type": "longrope"}}, "longrope RoPE"),
        ("qwen3", {"rope_scaling": {"factor": 2}}, "rope_type is missing"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("llama", {"attention_bias": True}, "attention_bias is true"),
        ("llama", {"sliding_window": 64}, "sliding_window is 64"),
        ("llama", {"attention_chunk_size": 64}, "chunked attention"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "differ between layers"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "a config for each release"),
        ("llama", {"transformers_weights": "../model.safetensors"}, "file in the model's folder"),
        ("llama", {"transformers_weights": "pytorch_model.bin"}, "It must be a .safetensors"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "has no weights. It needs tuned.safetensors."),
        ("llama", {"mlp_bias": True}, "mlp_bias is true"),
        ("internlm2", {"bias": True}, "bias is true"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "dense layers"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "at most the number of experts, 8"),
        ("qwen3", {"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn weights"),
        ("qwen3", {"hidden_size": None}, "hidden_size is missing"),
        ("qwen3", {"vocab_size": "272"}, 'vocab_size is "272". It must be a positive integer'),
        ("qwen3", {"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ("qwen3", {"rms_norm_eps": math.nan}, "rms_norm_eps is NaN"),
        ("qwen3", {"tie_word_embeddings": "false"}, "true or false"),
        ("qwen3", {"eos_token_id": "</s>"}, "a token id"),
    ],
)
def test_refusals_name_their_cause(tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(tiny.variant(tmp_path, of=name, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"use_sliding_window": False, "sliding_window": 64, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
    ],
)
def test_a_sliding_window_that_no_layer_uses_is_ignored(tmp_path, changes):
    assert read_config(tiny.variant(tmp_path, **changes)) == read_config(TINY / "qwen3")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("yarn", "must be a JSON object"),
        ({"rope_type": "yarn"}, "factor is missing"),
        ({"rope_type": "yarn", "factor": 0.5}, "at least 1"),
        ({"rope_type": "yarn", "factor": 4, "original_max_position": 9}, "original_max_position in yarn"),
        ({"rope_type": "llama3", "factor": 4, "low_freq_factor": 4, "high_freq_factor": 4}, "above low_freq_factor"),
    ],
)
def test_a_bad_rope_scaling_option(option, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(TINY / "qwen3", option)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text((TINY / "qwen3/config.json").read_text(), encoding, newline="\r\n")
    assert read_config(tmp_path) == read_config(TINY / "qwen3")


@pytest.mark.parametrize(("text", "message"), [('{"a": 1,\n}', "line [12]"), ("[]", "JSON object"), ("", "line 1")])
def test_a_damaged_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        read_config(tmp_path)
