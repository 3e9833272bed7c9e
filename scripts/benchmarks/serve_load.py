"""Loads a server of a tiny model with clients, a fifth of whose requests hang up. Exits with 1 if anything leaks."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

from scripts import loopback

TINY = Path(__file__).parents[2] / "tests" / "data" / "tiny" / "qwen3"
# Too little room for all, so that requests queue, offload and share.
OPTIONS = {"model": TINY, "draft_model": TINY, "dtype": "float32", "widths": "1,2", "max_num_seqs": 32}
OPTIONS |= {"tail_tokens": 16, "chunk_tokens": 32, "device_kv_bytes": 900_000, "host_kv_bytes": "2MiB"}
POOLS = ("specstream:device_kv_used_bytes", "specstream:host_kv_used_bytes")
QUEUES = ("vllm:num_requests_running", "vllm:num_requests_waiting")
MOST_GROWTH_MIB = 8  # over the second half of the run, when caches have filled


async def send(port: int, number: int) -> str:
    draw = random.Random(number)
    prompt = [draw.randrange(3, 256) for _ in range(draw.choice([4, 8, 16, 24, 80]))]
    leaves = number % 5 == 0
    body = {"prompt": prompt, "max_tokens": 900 if leaves else draw.randint(1, 8), "ignore_eos": True}
    try:
        status, tokens = await loopback.complete(
            port, body | {"stream": draw.random() < 0.5}, draw.uniform(0, 2) if leaves else 300
        )
    except (OSError, IndexError):
        return "lost"
    if status is None:
        return "disconnected" if leaves else "lost"
    return str(status) if status != 200 else "completed" if len(tokens) == body["max_tokens"] else "lost"


async def load(port: int, clients: int, requests: int) -> tuple[Counter[str], list[int]]:
    """The outcomes, and the server's MiB of memory at each tenth of the run."""
    numbers, outcomes, memory = iter(range(1, requests + 1)), Counter[str](), []

    async def client() -> None:
        for number in numbers:
            outcomes.update([await send(port, number)])
            if number % max(requests // 10, 1) == 0:
                memory.append(int(loopback.metrics(port)["process_resident_memory_bytes"]) >> 20)

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes, memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    with loopback.serving(OPTIONS) as port:
        before, start = loopback.metrics(port), time.perf_counter()
        outcomes, memory = asyncio.run(load(port, arguments.clients, arguments.requests))
        seconds = time.perf_counter() - start
        time.sleep(1)  # for the last cancellations
        after = loopback.metrics(port)
    verdicts = {
        "no_error_or_loss": set(outcomes) <= {"completed", "disconnected"},
        "pools_at_baseline": all(after[name] == before[name] for name in POOLS + QUEUES),
        "flat_memory": memory[-1] - memory[len(memory) // 2 - 1] <= MOST_GROWTH_MIB,
    }
    work = {name: after[name] for name in ("vllm:num_preemptions_total", "specstream:streamed_bytes_total")}
    print(json.dumps({**outcomes, "seconds": round(seconds), "memory_mib": memory, **work, **verdicts}))
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
