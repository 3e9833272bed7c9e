"""The models' shapes, as their config.json files give them, so that nothing is downloaded."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpoints_convert import Checkpoint, random_checkpoint

Config = Mapping[str, Any]


def _qwen3(layers: int, hidden: int, intermediate: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
    } | others


QWEN3_32B = _qwen3(64, 5120, 25600, 64)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
QWEN3_32B_AWQ = QWEN3_32B | {"torch_dtype": "float16", "quantization_config": AWQ}
QWEN3_8B = _qwen3(36, 4096, 12288, 32)
QWEN3_06B = _qwen3(28, 1024, 3072, 16, tie_word_embeddings=True)
SMALL = _qwen3(2, 32, 32, 4, num_key_value_heads=2, head_dim=16, vocab_size=256)

QWEN3_6_27B = _qwen3(64, 5120, 17408, 24, num_key_value_heads=4, head_dim=256, vocab_size=248320) | {
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 262144,
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
SMALL_HYBRID = (
    QWEN3_6_27B
    | SMALL
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
)


def write(config: Config, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_random_weights(config: Config) -> Checkpoint:
    with tempfile.TemporaryDirectory() as folder:
        return random_checkpoint(write(config, Path(folder)))
