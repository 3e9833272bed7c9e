"""Scores a small multiple-choice task with lm-eval twice: on its hf backend, and through a server on loopback.

    python -m scripts.compare_lm_eval --python=OTHER_ENVIRONMENT/bin/python

That environment needs lm-eval[api], torch, transformers and accelerate. Both sides compute in float32.
It passes if the log-likelihood of every choice is within 1e-3, and both agree on which choices are greedy.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from scripts.loopback import serving

TOLERANCE = 1e-3
_STORY = "The ferry left the harbour at dawn, with nine passengers and a crate of lemons. " * 6
# Written by a model. The first choice is right.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Lyon", "a small town in the north of Spain"]),
    ("Question: What is 12 + 30?\nAnswer:", ["42", "1230", "minus seven"]),
    ("Water freezes when it gets", ["cold enough.", "very hot.", "stirred with a spoon."]),
    ("def double(x):\n    return", ["x * 2", "x - 2", "None\n\n\nprint(x)"]),
    ("In Chinese, Beijing is written", ["北京", "Zürich", "🙂🙂"]),
    ("Question: Which animal barks?\nAnswer:", ["A dog.", "A goldfish.", "An oak tree."]),
    (f"{_STORY}\nQuestion: What was in the crate?\nAnswer:", ["Lemons", "Nine passengers", "Coal"]),
    # The end of the turn may follow these, and its score must not go missing from the reply.
    ("<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\nI am", ["an assistant.", "fine, thank you!"]),
]


class Score(NamedTuple):
    loglikelihood: float
    greedy: bool


def write_task(folder: Path) -> None:
    lines = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (folder / "questions.jsonl").write_text("\n".join(lines))
    task = {
        "task": "small_choices",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))  # JSON is YAML too


def evaluate(python: str, folder: Path, backend: str, arguments: str) -> list[Score]:
    command = [python, "-m", "lm_eval", f"--model={backend}", f"--model_args={arguments}", "--device=cpu"]
    command += [f"--tasks={folder / 'task.yaml'}", "--batch_size=4", "--log_samples"]
    subprocess.run([*command, f"--output_path={folder / backend}"], check=True, env=os.environ | {"PYTHONPATH": ""})
    (path,) = (folder / backend).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [
        Score(float(loglikelihood), str(greedy) == "True")
        for sample in samples
        for loglikelihood, greedy in sample["filtered_resps"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="The interpreter that has lm-eval.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    options = {"model": args.model, "dtype": "float32", "max_context": 256, "device_kv_bytes": "64MiB"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        with serving(options | {"host_kv_bytes": 0}) as port:
            url = f"http://127.0.0.1:{port}/v1/completions"
            ours = evaluate(args.python, folder, "local-completions", f"model={args.model},base_url={url}")
        theirs = evaluate(args.python, folder, "hf", f"pretrained={args.model},dtype=float32")
    pairs = list(zip(ours, theirs, strict=True))
    gap = max(abs(one.loglikelihood - other.loglikelihood) for one, other in pairs)
    same = sum(one.greedy == other.greedy for one, other in pairs)
    greedy = sum(other.greedy for other in theirs)
    print(f"{len(pairs)} choices: the largest gap is {gap:.1e}. {greedy} are greedy, and {same} agree on that.")
    sys.exit(0 if gap <= TOLERANCE and same == len(pairs) else 1)


if __name__ == "__main__":
    main()
