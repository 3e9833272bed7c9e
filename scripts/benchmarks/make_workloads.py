"""Builds the workloads behind the figures in the docs, from Spec-Bench and GSM8K.

    python scripts/benchmarks/make_workloads.py --spec_bench=question.jsonl --gsm8k=test.jsonl --output=DIR

The first file is data/spec_bench/question.jsonl of github.com/hemingkx/Spec-Bench, and the second is
grade_school_math/data/test.jsonl of github.com/openai/grade-school-math.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from specstream_jax.files.records import json_records

DOCUMENT_CHARACTERS = 13_000  # a document takes articles until it has so many
ARTICLE_PREFIX = "Summarize: "
QUESTIONS = (
    "Summarize each of the articles above in a detailed paragraph.",
    "Describe in detail what happens in Article 1, and who is involved.",
    "List the main facts of the last article above, one per line.",
    "Write a long editorial that connects the themes of the articles above.",
)
SUMS = 3  # the first questions of GSM8K
SHORT_QUESTIONS = {"writing": 2, "coding": 4, "stem": 4}  # of Spec-Bench, by their place in a category


def read(path: Path, flag: str, fields: Mapping[str, type]) -> list[dict[str, Any]]:
    records = []
    for number, record in json_records(path):
        if isinstance(record, ValueError):
            raise ValueError(f"{path}, line {number}: {record}")
        for name, kind in fields.items():
            if not (isinstance(record, dict) and isinstance(record.get(name), kind) and record[name]):
                raise ValueError(f"{path}, line {number} has no {name}. See --help for the file that --{flag} takes.")
        records.append(record)
    return records


def documents(articles: Sequence[str]) -> Iterator[str]:
    taken = []
    for article in articles:
        taken.append(article)
        if sum(map(len, taken)) >= DOCUMENT_CHARACTERS:
            yield "\n\n".join(f"Article {number}:\n{text}" for number, text in enumerate(taken, 1))
            taken = []


def requests(name: str, prompts: Sequence[str]) -> str:
    lines = []
    for index, prompt in enumerate(prompts):
        messages = [{"role": "user", "content": prompt}]
        request = {"id": f"{name}-{index}", "messages": messages, "max_tokens": 128, "temperature": 0}
        lines.append(json.dumps(request, ensure_ascii=False) + "\n")
    return "".join(lines)


def workloads(spec_bench: Path, gsm8k: Path) -> dict[str, str]:
    """The text of each file."""
    categories: dict[str, list[str]] = {}
    for record in read(spec_bench, "spec_bench", {"category": str, "turns": list}):
        categories.setdefault(record["category"], []).append(str(record["turns"][0]))
    sums = [record["question"] for record in read(gsm8k, "gsm8k", {"question": str})]
    if len(sums) < SUMS:
        raise ValueError(f"{gsm8k} has too few questions. Give the whole of GSM8K's test.jsonl.")
    articles = [turn.removeprefix(ARTICLE_PREFIX) for turn in categories.get("summarization", [])]
    texts = list(documents(articles[::2]))
    try:
        short = [*sums[:SUMS], *(categories[category][place] for category, place in SHORT_QUESTIONS.items())]
        shared = texts[len(QUESTIONS)]
    except LookupError:
        raise ValueError(f"{spec_bench} has too few questions. Give the whole of Spec-Bench's file.") from None
    return {
        "short.jsonl": requests("short", short),
        "long.jsonl": requests("long", [f"{text}\n\n{ask}" for text, ask in zip(texts, QUESTIONS, strict=False)]),
        "one_document.jsonl": requests("one_document", [f"{shared}\n\n{ask}" for ask in QUESTIONS]),
        "articles.txt": "\n\n".join(articles),
    }


def write(files: Mapping[str, str], folder: Path) -> None:
    contents = {folder / name: text.encode() for name, text in files.items()}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise ValueError(f"{path} exists, and holds something else. Choose another --output, or delete it.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
        print(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spec_bench", type=Path, required=True)
    parser.add_argument("--gsm8k", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    given = parser.parse_args(arguments)
    try:
        write(workloads(given.spec_bench, given.gsm8k), given.output)
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
