"""Start scripts in the manner of Qwen's model cards and vLLM's recipes, and what `specstream serve` makes of them."""

import logging
import shlex

import pytest
from absl import flags

import specstream_jax
from checkpoints_convert import open_checkpoint, quantise, read_config
from launch import flag_sets, generate, serve
from launch.main import run
from launch.vllm.table import FLAGS
from specstream_jax.core.options import Options
from specstream_jax.serving.options import ServerOptions
from tests.tiny import TINY

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}'


def parsed(script, command=serve):
    command.define_flags(values := flags.FlagValues())
    flag_sets.parse_flags(values, shlex.split(script))
    return values


def settings(script):
    """Those that differ from the defaults, once they have been checked."""
    values = parsed(script)
    found = {}
    for kind, needed in ((Options, {"model": "m"}), (ServerOptions, {})):
        made, default = kind(**flag_sets.given(values, kind)), kind(**needed)
        found |= {name: value for name, value in vars(made).items() if value != getattr(default, name)}
    return found | ({"api_key": values.api_key} if values.api_key else {})


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "m --port 8001 --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3 "
            "--enable-auto-tool-choice --tool-call-parser qwen3_coder --language-model-only",
            {"port": 8001, "tensor_parallel": 2, "max_context": 262144},
        ),
        (
            """m -tp 4 --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' """
            "--no-enable-prefix-caching --enable-expert-parallel --mm-encoder-tp-mode data -O3",
            {"tensor_parallel": 4, "drafter": "mtp", "widths": (1, 2, 3), "prefix_cache": False},
        ),
        (
            f"--model m --enable-reasoning --reasoning-parser deepseek_r1 --rope-scaling '{YARN}' --max-model-len 128K",
            {
                "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
                "max_context": 131072,
            },
        ),
        (
            "m --served-model-name big small --api-key one two --host 0.0.0.0 -q awq_marlin --dtype half "
            "--gpu-memory-utilization=0.95 --kv-cache-dtype auto --trust-remote-code --enable-prefix-caching",
            {"served_model_name": ("big", "small"), "api_key": ["one", "two"], "host": "0.0.0.0"}
            | {"dtype": "float16", "gpu_memory_utilization": 0.95},
        ),
        (
            "m --speculative-config.model d --speculative-config.num_speculative_tokens=5 -tp=1 -pp 1 "
            "--limit-mm-per-prompt.image 0 --attention-backend FLASHINFER --quantization fp8 --max_model_len=25.6k",
            {"draft_model": "d", "widths": (1, 2, 4, 6), "quantization": "fp8", "max_context": 25600},
        ),
        (
            """m --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}' --max-model-len -1 """
            "--kv-cache-memory-bytes 2G --kv-offloading-size 1.5 --no-enable-lora",
            {"drafter": "suffix", "device_kv_bytes": 2 << 30, "host_kv_bytes": 3 << 29},
        ),
        (
            """m --override-generation-config '{"temperature": 0.5}' --generation-config vllm --disable-log-stats """
            """--allowed-origins '["http://A.test:80/", "app://b"]' --disable-access-log-for-endpoints /health,/x""",
            {"default_sampling": {"temperature": 0.5, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}}
            | {"log_interval": 0, "allowed_origins": ("http://a.test", "app://b")}
            | {"unlogged_routes": ("/health", "/x")},
        ),
        (
            "--served-model-name alias m --no-cache-by-user --disable-uvicorn-access-log --attention-backend xla",
            {"served_model_name": ("alias",), "cache_by_user": False, "log_requests": False}
            | {"attention_backend": "xla"},
        ),
    ],
    ids=range(8),
)
def test_a_start_script(script, expected):
    assert settings(script) == expected


def test_a_script_pasted_into_a_flagfile(tmp_path):
    lines = ["m", "-tp 2", "--served-model-name a b", '--served-model-name "c d"', "--enforce-eager", "--api-key k l"]
    (tmp_path / "flags").write_text(" \\\n  ".join(lines))
    assert settings(f"--flagfile {tmp_path / 'flags'}") == {
        "tensor_parallel": 2,
        "served_model_name": ("a", "b", "c d"),
        "api_key": ["k", "l"],
    }


def test_hf_overrides_stretch_a_hybrids_context():
    rope = '{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "mrope_interleaved": true}'
    found = settings(f"""m --hf-overrides '{{"text_config": {{"rope_parameters": {rope}}}}}'""")
    assert read_config(TINY / "qwen3_5", found["rope_scaling"]).context_length == 256


def test_fp8_may_name_the_checkpoints_own_format():
    stored = open_checkpoint(TINY / "qwen3_fp8")
    assert quantise(stored, settings("m --quantization fp8")["quantization"]) is stored


def test_each_flag_with_no_effect_gets_a_line(caplog):
    with caplog.at_level(logging.INFO, "specstream"):
        assert settings("m --trust-remote-code --swap-space 16 --max-num-seqs 8") == {"max_num_seqs": 8}
    assert [line.split(" has no effect: ")[0] for line in caplog.messages] == ["--trust-remote-code", "--swap-space"]


def test_all_that_cannot_be_honoured_are_refused_together(capsys):
    refusals = {
        "--ssl-keyfile k.pem": "no TLS",
        "--enable-lora": "specstream convert",
        "--lora-modules a=x b=y": "specstream convert",
        "--kv-cache-dtype=fp8": "kept exactly",
        "-dp 8": "Ray Serve",
        "--tool-call-parser mistral": "hermes or",
        "--quantization bitsandbytes": "not read here",
        "--load-format dummy": "can only be",
        """--speculative-config '{"method": "eagle3", "model": "e"}'""": "no eagle3",
        """--hf-overrides '{"num_experts_per_tok": 2}'""": "not num_experts_per_tok",
        """--override-generation-config '{"max_new_tokens": 9}'""": "not max_new_tokens",
        "--max-model-len lots": "such as 32768",
        "--api-keys a-secret": "Did you mean --api_key?",
        "--hf-token a-secret": "HF_TOKEN",
        "--api-key": "lacks its value",
    }
    assert run(["serve", "m", "--enforce-eager", *shlex.split(" ".join(refusals))]) == 2
    head, *lines = capsys.readouterr().err.splitlines()
    assert head == f"specstream: {len(refusals)} flags cannot be used:"
    for line, reason in zip(lines, refusals.values(), strict=True):
        assert reason in line and "a-secret" not in line


def test_no_flag_of_tls_or_adapters_or_kv_types_is_merely_accepted():
    grave = [name for name in FLAGS if {"ssl", "lora", "loras", "dtype"} & set(name.split("_"))]
    assert len(grave) > 10 and {FLAGS[name].kind for name in grave} == {"refused"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--api-key=", "api_key is empty"),
        ("--allowed-origins=localhost:3000", "a scheme and a host"),
        ("--allowed-origins=['*']", "must be a list"),
        ('--override-generation-config={"top_p": 2}', "top_p must be"),
        ("--enable-prefix-caching=perhaps", "is a switch"),
    ],
)
def test_a_bad_value_fails_before_the_model_is_looked_for(flag, message, capsys):
    assert run(["serve", "./absent", "--port=0", flag]) == 2
    assert message in capsys.readouterr().err


def test_other_commands_take_the_engines_flags_and_keep_their_own():
    values = parsed("m -tp 2 --max-model-len 4k --seed 3 --quantization awq", generate)
    assert (values.tensor_parallel, values.max_context, values.seed, values.quantization) == (2, 4000, 3, "awq")
    with pytest.raises(ValueError, match="a flag of `specstream serve`"):
        parsed("m --api-key k", generate)


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"specstream {specstream_jax.__version__}\n"
