"""Measures the disk tier on one document: a question after a restart, the speed of a restore, and the cost of both.

PYTHONPATH=. python scripts/benchmarks/restart.py --document=report.txt

Each measurement has a fresh process, and the median of the repeats counts. Loading includes neither the imports nor
the programs and the cost table, which are timed apart.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from specstream_jax import LLM, SamplingParams
from specstream_jax.engine.engine import Engine
from specstream_jax.executor import Executor

FIRST, SECOND = "What is this text about?", "What is its main point?"
WAYS = ("restore", "read", "cat")
SPEED_REPEATS = 5


class Answer(NamedTuple):
    warm_up_seconds: float
    first_token_seconds: float
    close_seconds: float
    prompt_tokens: int
    cached_tokens: int
    token_ids: list[int]


def prompt_of(llm: LLM, arguments: argparse.Namespace, question: str) -> list[int]:
    maker = llm._llm_engine.requests
    tokenizer = maker.need_tokenizer("The document")
    tokens = tokenizer.encode(arguments.document.read_text())
    if len(tokens) < arguments.tokens:
        raise SystemExit(f"{arguments.document} has only {len(tokens)} tokens. Give a longer one, or lower --tokens.")
    document = tokenizer.decode(tokens[: arguments.tokens])
    return maker.encode_chat([{"role": "user", "content": f"{document}\n\n{question}"}], None, None)


def load(arguments: argparse.Namespace, folder: Path | None) -> LLM:
    return LLM(arguments.model, draft_model=arguments.draft_model, disk_kv_dir=folder and str(folder))


def engine_of(llm: LLM) -> Engine:
    return llm._llm_engine.engine


def warm_up(llm: LLM) -> None:
    """What a first call would do before its first round."""
    engine = engine_of(llm)
    engine.warm_up.now(offloading=False)
    engine.warm_up.load_costs()


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def prime(arguments: argparse.Namespace, folder: Path) -> None:
    """Fills the caches of compiled programs, of costs and of the model's files."""
    with load(arguments, folder) as llm:
        prompt_of(llm, arguments, FIRST)
        warm_up(llm)


def load_seconds(arguments: argparse.Namespace, folder: Path | None) -> float:
    llm, seconds = timed(lambda: load(arguments, folder))
    llm.close()
    return seconds


def answer(arguments: argparse.Namespace, folder: Path | None, question: str) -> Answer:
    llm = load(arguments, folder)
    _, warm_up_seconds = timed(lambda: warm_up(llm))
    prompt = prompt_of(llm, arguments, question)
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8))
    _, close_seconds = timed(llm.close)
    seconds = (warm_up_seconds, result.first_token_seconds, close_seconds)
    return Answer(*seconds, len(prompt), result.cached_tokens, result.token_ids)


def records(folder: Path) -> list[Path]:
    return list(folder.rglob("*.kv"))


def drop_from_page_cache(folder: Path) -> None:
    for file in records(folder):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # a dirty page would stay
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_memory(folder: Path) -> int:
    return sum(map(len, [file.read_bytes() for file in records(folder)]))


def read_and_discard(folder: Path) -> int:
    """As `cat > /dev/null` does, through one small buffer."""
    buffer = bytearray(1 << 20)
    total = 0
    for file in records(folder):
        with file.open("rb", buffering=0) as opened:
            while count := opened.readinto(buffer):
                total += count
    return total


def restore(executor: Executor, prompt: list[int]) -> None:
    """Until the KV is in the pool, with no pass."""
    assert executor.tier
    restorer = executor.tier.restorer
    history = executor.cache.open(executor.cache.keys_for(prompt))
    while restorer.advance(history, len(prompt) - 1):
        futures.wait(restorer.awaited)
    executor.wait()
    executor.cache.close(history)


def speeds(arguments: argparse.Namespace, folder: Path) -> dict[tuple[str, str], list[float]]:
    """In GB a second, by the state of the page cache and the way of reading."""
    rates = defaultdict(list)
    with load(arguments, folder) as llm:
        warm_up(llm)
        engine = engine_of(llm)
        prompt = prompt_of(llm, arguments, FIRST)

        def restore_all(_: Path) -> int:
            assert engine.disk
            before = engine.disk.counters().read_bytes
            for executor in (engine.executor, *engine.drafter.executors):
                restore(executor, prompt)
            return engine.disk.counters().read_bytes - before

        for page_cache in ("dropped", "warm") * SPEED_REPEATS:
            for name, way in zip(WAYS, (restore_all, read_into_memory, read_and_discard), strict=True):
                if name == "restore":
                    llm.reset_prefix_cache()
                    engine.executor.wait()
                if page_cache == "dropped":
                    drop_from_page_cache(folder)
                size, seconds = timed(lambda way=way: way(folder))
                rates[page_cache, name].append(size / seconds / 1e9)
    return rates


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result, seconds = timed(process.submit(function, *arguments).result)
    print(f"({function.__name__}: a process of {seconds:.0f} s)", flush=True)
    return result


def show(what: str, turns: Iterable[float]) -> float:
    """Prints the median with the range, and returns it."""
    values = sorted(turns)
    median = statistics.median(values)
    print(f"{what}: {median:.2f} ({values[0]:.2f} to {values[-1]:.2f})")
    return median


def prefill_speeds(answers: list[Answer]) -> list[float]:
    return [each.prompt_tokens / each.first_token_seconds for each in answers]


def report(
    plain: list[Answer],
    writing: list[Answer],
    restarted: list[Answer],
    rates: dict[tuple[str, str], list[float]],
    loads: list[list[float]],
) -> bool:
    """Whether every goal is met."""
    same = all(each.token_ids == plain[0].token_ids for each in restarted)
    print(f"After a restart, {restarted[0].cached_tokens} of {restarted[0].prompt_tokens} tokens came from the disk.")
    print(f"Same tokens as cold: {same}.")
    cold = show("First token, cold, s", (each.first_token_seconds for each in plain))
    warm = show("First token, restarted, s", (each.first_token_seconds for each in restarted))
    show("Programs and costs, apart, s", (each.warm_up_seconds for each in restarted))
    print(f"That is {cold / warm:.1f} times sooner (goal 20).")

    shares = []
    for page_cache in ("dropped", "warm"):
        rate = {way: show(f"Page cache {page_cache}, {way}, GB/s", rates[page_cache, way]) for way in WAYS}
        shares.append(rate["restore"] / rate["read"])
        print(f"A restore has {shares[-1]:.0%} of the speed of reading into memory (goal 70%).")

    without = show("Prefill, tokens/s", prefill_speeds(plain))
    with_writes = show("Prefill while writing, tokens/s", prefill_speeds(writing))
    slower = without / with_writes - 1
    print(f"Writing changes its time by {slower:+.1%} (goal under 5%).")
    show("Closing after the writes, s", (each.close_seconds for each in writing))

    bare = show("Loading, s", (pair[0] for pair in loads))
    hashed = show("Loading with the fingerprint, s", (pair[1] for pair in loads))
    print(f"The fingerprint changes that time by {hashed / bare - 1:+.1%} (goal under 10%).")
    return same and cold >= 20 * warm and min(shares) >= 0.7 and slower < 0.05 and hashed < 1.1 * bare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--document", type=Path, required=True, help="a text file")
    parser.add_argument("--tokens", type=int, default=3000, help="of the document, from its start")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft_model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as parent:
        folders = [Path(parent, str(repeat)) for repeat in range(arguments.repeats)]
        fresh(prime, arguments, folders[0])
        plain, writing, restarted = [], [], []
        for folder in folders:
            plain.append(fresh(answer, arguments, None, SECOND))
            writing.append(fresh(answer, arguments, folder, FIRST))
            drop_from_page_cache(folder)
            restarted.append(fresh(answer, arguments, folder, SECOND))
        rates = fresh(speeds, arguments, folders[0])
        loads = [[fresh(load_seconds, arguments, each) for each in (None, folder)] for folder in folders]
    raise SystemExit(not report(plain, writing, restarted, rates, loads))


if __name__ == "__main__":
    main()
