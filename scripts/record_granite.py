"""Records transformers' float32 greedy answers of Granite 4.0 350M, for the tests to compare with. Needs torch.

python scripts/record_granite.py
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
MODEL = "ibm-granite/granite-4.0-350m"
OUTPUT_TOKENS = 24
# Each follows so many characters of the licence.
QUESTIONS = {"What does this text define? Answer in a sentence.": 2400, "Écris un haïku sur la pluie à 東京.": 0}


def record(model: Any, tokenizer: Any, question: str, characters: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": (ROOT / "LICENSE").read_text()[:characters] + question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    output = model.generate(
        **prompt, do_sample=False, max_new_tokens=OUTPUT_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
    return {
        "licence_characters": characters,
        "question": question,
        "prompt_tokens": length,
        "greedy_ids": output.sequences[0, length:].tolist(),
        "greedy_logprobs": [round(logprob, 6) for logprob in logprobs],
    }


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = [record(model, tokenizer, question, characters) for question, characters in QUESTIONS.items()]
    path = ROOT / "tests" / "data" / "granite_350m.json"
    path.write_text(json.dumps({"model": MODEL, "answers": answers}) + "\n")


if __name__ == "__main__":
    main()
