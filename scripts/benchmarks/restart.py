"""Measures the disk tier on one document: a question after a restart, the speed of a restore, and the cost of both.

PYTHONPATH=. python scripts/benchmarks/restart.py --document=report.txt

Each measurement has a fresh process, and the best of the repeats counts. Loading includes neither the imports nor the
programs and the cost table, which are timed apart.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from specstream_jax import LLM, SamplingParams
from specstream_jax.engine.engine import Engine
from specstream_jax.executor import Executor

FIRST, SECOND = "What is this text about?", "What is its main point?"
SPEED_REPEATS = 5
LOAD_REPEATS = 3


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


def speeds(arguments: argparse.Namespace, folder: Path) -> dict[tuple[str, str], float]:
    """In bytes a second, by the state of the page cache and the way of reading."""
    best: dict[tuple[str, str], float] = {}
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
            for name, way in (("restore", restore_all), ("read", read_into_memory), ("cat", read_and_discard)):
                if name == "restore":
                    llm.reset_prefix_cache()
                    engine.executor.wait()
                if page_cache == "dropped":
                    drop_from_page_cache(folder)
                size, seconds = timed(lambda way=way: way(folder))
                best[page_cache, name] = max(size / seconds, best.get((page_cache, name), 0))
    return best


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result, seconds = timed(process.submit(function, *arguments).result)
    print(f"({function.__name__}: a process of {seconds:.0f} s)", flush=True)
    return result


def report(
    plain: list[Answer],
    writing: list[Answer],
    restarted: Answer,
    rates: dict[tuple[str, str], float],
    loads: list[list[float]],
) -> bool:
    """Whether every goal is met."""
    cold = min(each.first_token_seconds for each in plain)
    sooner = cold / restarted.first_token_seconds
    same = restarted.token_ids == plain[0].token_ids
    print(f"After a restart, {restarted.cached_tokens} of {restarted.prompt_tokens} tokens came from the disk.")
    print(
        f"First token: {restarted.first_token_seconds:.2f} s, cold {cold:.2f} s: {sooner:.1f} times sooner (goal 20)."
    )
    print(f"Programs and costs, apart: {restarted.warm_up_seconds:.2f} s. Same tokens as cold: {same}.")

    shares = []
    for page_cache in ("dropped", "warm"):
        restored, read, cat = (rates[page_cache, name] / 1e9 for name in ("restore", "read", "cat"))
        shares.append(restored / read)
        print(
            f"Page cache {page_cache}: restore {restored:.2f} GB/s, reading into memory {read:.2f} GB/s: "
            f"{shares[-1]:.0%} (goal 70%). Reading and discarding: {cat:.2f} GB/s."
        )

    without, with_writes = (min(a.first_token_seconds / a.prompt_tokens for a in runs) for runs in (plain, writing))
    slower = with_writes / without - 1
    print(
        f"Prefill: {1 / with_writes:.1f} tokens/s writing, {1 / without:.1f} not: {slower:+.1%} time (goal under 5%)."
    )
    print(f"Closing after the writes: {max(each.close_seconds for each in writing):.2f} s.")

    bare, hashed = map(min, zip(*loads, strict=True))
    print(
        f"Loading: {hashed:.2f} s with the fingerprint, {bare:.2f} s bare: {hashed / bare - 1:+.1%} (goal under 10%)."
    )
    return same and sooner >= 20 and min(shares) >= 0.7 and slower < 0.05 and hashed < 1.1 * bare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--document", type=Path, required=True, help="a text file")
    parser.add_argument("--tokens", type=int, default=3000, help="of the document, from its start")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft_model")
    parser.add_argument("--repeats", type=int, default=1, help="of each cold read")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as parent:
        folders = [Path(parent, str(repeat)) for repeat in range(arguments.repeats)]
        fresh(prime, arguments, folders[0])
        plain, writing = [], []
        for folder in folders:
            plain.append(fresh(answer, arguments, None, SECOND))
            writing.append(fresh(answer, arguments, folder, FIRST))
        rates = fresh(speeds, arguments, folders[0])
        drop_from_page_cache(folders[0])
        restarted = fresh(answer, arguments, folders[0], SECOND)
        loads = [[fresh(load_seconds, arguments, each) for each in (None, folders[0])] for _ in range(LOAD_REPEATS)]
    raise SystemExit(not report(plain, writing, restarted, rates, loads))


if __name__ == "__main__":
    main()
