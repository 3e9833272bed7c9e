"""Records what transformers computes in float32, for the tests to compare with.

    python scripts/record_references.py tiny [NAME ...]
    python scripts/record_references.py long WORKLOAD.jsonl

`tiny` writes a random-weight checkpoint and its expected.json for each family and kind of RoPE.
`long` records SmolLM2-360M-Instruct on a workload's first request. Both need torch.
"""

import argparse
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
PROMPT_TOKENS, OUTPUT_TOKENS, EOS = 150, 24, 2
SMALLEST_MARGIN = 0.03  # between the two best logits: far above float32's rounding

COMMON = {
    "vocab_size": 272,
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
UNSCALED = {"rope_type": "default", "rope_theta": 10_000.0}
ORIGINAL = "original_max_position_embeddings"
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 1.5}

# Name: (model_type, settings, RoPE). Original lengths are short, so that scaling shows within 174 tokens.
TINY: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "llama": (
        "llama",
        {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
        {},
    ),
    "llama3_rope": (
        "llama",
        {},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 128},
    ),
    "linear_rope": ("llama", {}, {"rope_type": "linear", "factor": 4.0}),
    "dynamic_ntk": ("llama", {"max_position_embeddings": 128}, {"rope_type": "dynamic", "factor": 4.0}),
    "qwen2": ("qwen2", {"hidden_size": 64}, {}),
    "qwen3_yarn": ("qwen3", {"head_dim": 32}, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
        {},
    ),
    "qwen3_next": (
        "qwen3_next",
        {
            "num_hidden_layers": 4,
            "full_attention_interval": 2,
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 32,
            "mtp_num_hidden_layers": 0,
        },
        {},
    ),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": None}, {}),
    "granite": ("granite", {"hidden_size": 64, **GRANITE}, {}),
    "granitemoehybrid": (
        "granitemoehybrid",
        {
            "hidden_size": 64,
            "layer_types": ["attention", "attention"],
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 48,
            **GRANITE,
        },
        {},
    ),
    # transformers lacks InternLM3. With qkv_bias it has the layers and the tensor names of Qwen2.
    "internlm3": ("qwen2", {"max_position_embeddings": 128}, {"rope_type": "dynamic", "factor": 6.0}),
}
# Neither the request's length nor factor x original, so that using either of those fails.
MAX_CONTEXT = {"dynamic_ntk": 320, "internlm3": 320}


def build(model_type: str, settings: dict[str, Any], rope: dict[str, Any], seed: int) -> Any:
    """A float32 model whose weights bfloat16 holds exactly."""
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings, rope_parameters=UNSCALED | rope)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            is_zero_centred = model_type == "qwen3_next" and "linear_attn" not in name
            values = 0.2 * noise if is_zero_centred else 1 + 0.2 * noise
        elif name.endswith("A_log"):  # Some heads then remember the whole prompt.
            values = torch.linspace(-5, -1, len(noise))
        elif name.endswith("bias"):
            values = 0.5 * noise
        else:  # The gain sharpens attention and spreads the logits.
            values = 1.5 * noise / math.sqrt(weight.shape[-1])
        weight.copy_(values.bfloat16())
    return model


def decode(model: Any, prompt: list[int], max_context: int | None = None) -> tuple[list[int], list[float], float]:
    """Greedy tokens, their log-probabilities, and the smallest margin by which one won."""
    if max_context:
        # Dynamic NTK keeps the base of the longest input it has seen, while inputs stay past the original length.
        model(torch.zeros((1, max_context), dtype=torch.long))
    tokens, logprobs, margin = list(prompt), [], math.inf
    for _ in range(OUTPUT_TOKENS):
        best = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(-1).topk(2)
        tokens.append(int(best.indices[0]))
        logprobs.append(round(float(best.values[0]), 6))
        margin = min(margin, float(best.values[0] - best.values[1]))
    return tokens[len(prompt) :], logprobs, margin


def tells_enough(tokens: list[int], margin: float) -> bool:
    return margin >= SMALLEST_MARGIN and EOS not in tokens and len(set(tokens)) >= OUTPUT_TOKENS // 2


def record_tiny(name: str) -> None:
    model_type, settings, rope = TINY[name]
    max_context = MAX_CONTEXT.get(name)
    for seed in itertools.count():
        prompt = torch.randint(3, 272, (PROMPT_TOKENS,), generator=torch.Generator().manual_seed(seed)).tolist()
        model = build(model_type, settings, rope, seed)
        tokens, logprobs, margin = decode(model, prompt, max_context)
        if not tells_enough(tokens, margin):
            continue
        # The tokens must tell this RoPE from its likeliest mistakes.
        mistakes = [{} if rope else {"rope_theta": 20_000.0}] + ([rope] if max_context else [])
        if all(decode(build(model_type, settings, wrong, seed), prompt)[0] != tokens for wrong in mistakes):
            break
    folder = DATA / "tiny" / name
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if name == "internlm3":
        write_internlm3_config(folder, COMMON | settings, rope)
    expected = {"prompt_ids": prompt, "greedy_ids": tokens, "greedy_logprobs": logprobs}
    write_json(folder / "expected.json", expected | ({"max_context": max_context} if max_context else {}))
    print(f"{name}: seed {seed}, smallest margin {margin:.3f}")


def write_internlm3_config(folder: Path, settings: dict[str, Any], rope: dict[str, Any]) -> None:
    own = {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"], "qkv_bias": True, "bias": False}
    rope_keys = {"rope_theta": UNSCALED["rope_theta"], "rope_scaling": rope}
    write_json(folder / "config.json", own | settings | rope_keys | {"torch_dtype": "bfloat16"})


def record_long(workload: Path) -> None:
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with workload.open(encoding="utf-8") as lines:
        request = json.loads(next(lines))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt: Any = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    length = prompt["input_ids"].shape[1]
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=32)[0, length:].tolist()
    record = {"model": name, "id": request["id"], "prompt_tokens": length, "greedy_ids": tokens}
    write_json(DATA / "smollm2_360m_long.json", record)
    print(tokenizer.decode(tokens))


def write_json(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tiny").add_argument("names", nargs="*")
    commands.add_parser("long").add_argument("workload", type=Path)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        if arguments.command == "long":
            record_long(arguments.workload)
        else:
            for name in arguments.names or TINY:
                record_tiny(name)


if __name__ == "__main__":
    main()
