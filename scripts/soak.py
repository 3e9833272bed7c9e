"""Serves a tiny model to mixed traffic that often hangs up, and keeps killing its draft's process.

Exits with 1 if a request fails, an answer changes, the draft stays away, or anything leaks.
With --disk, the disk tier is on, and must be used and keep to its cap.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from scripts import loopback
from scripts.benchmarks.serve_load import MOST_GROWTH_MIB, OPTIONS, POOLS, QUEUES, TINY

DRAFTED = "vllm:spec_decode_num_accepted_tokens_total"
HELD = (*POOLS, *QUEUES, "specstream:state_used_bytes")
# It is its own draft model, as the plain one is. Its states leave about as little room for KV.
HYBRID = dict.fromkeys(("model", "draft_model"), TINY.with_name("qwen3_5"))
HYBRID_ROOM = {"max_num_seqs": 4, "device_kv_bytes": 1_900_000, "host_kv_bytes": "4MiB"}
DISK_BYTES = 2 << 20  # less than the documents take, so files are evicted all the time
KILLS, SAMPLES = 8, 40
SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20},
    {"temperature": 1, "top_p": 0.9, "logprobs": 3},
    {"temperature": 0, "presence_penalty": 1, "logit_bias": {"5": 2}},
    {"temperature": 1, "min_p": 0.1, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"temperature": 0.7, "n": 2},
]


class Traffic:
    """Questions on a few documents, of which a tenth are asked again and again, and must get the same answer."""

    def __init__(self, port: int) -> None:
        self.port, self.outcomes, self._answers = port, Counter[str](), dict[int, list[int]]()

    async def client(self, seed: int, end: float) -> None:
        draw = random.Random(seed)
        while time.monotonic() < end:
            try:
                self.outcomes.update([await self._send(draw)])
            except (OSError, IndexError):
                self.outcomes.update(["lost"])
            await asyncio.sleep(draw.uniform(0, 2))

    async def _send(self, draw: random.Random) -> str:
        kind = draw.choices(["new", "repeated", "disconnected", "refused"], [13, 2, 4, 1])[0]
        number = draw.randrange(20) if kind == "repeated" else draw.getrandbits(32)
        body, patience = _request(number) | {"stream": draw.random() < 0.5}, 300.0
        if kind == "disconnected":
            body, patience = body | {"max_tokens": 700}, draw.uniform(0, 1)
        if kind == "refused":
            body["prompt"] = [5] * 2000
        status, tokens = await loopback.complete(self.port, body, patience)
        if (kind, status) in (("disconnected", None), ("refused", 400)):
            return kind
        if status != 200 or len(tokens) != body["max_tokens"] * body.get("n", 1):
            return f"failed with {status}"
        return "changed" if kind == "repeated" and self._answers.setdefault(number, tokens) != tokens else "completed"


def _request(number: int) -> dict[str, Any]:
    draw = random.Random(number)
    document = random.Random(draw.randrange(12)).choices(range(3, 256), k=draw.choice([0, 0, 60, 250]))
    prompt = document + draw.choices(range(3, 256), k=draw.randint(1, 40))
    return {"prompt": prompt, "max_tokens": draw.randint(1, 24), "ignore_eos": True, "seed": number} | draw.choice(
        SAMPLING
    )


def kill_draft() -> bool:
    """Among this script's own descendants, the one that a keeper started."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:3] == ["-m", "specstream_jax.draft_worker.worker_process"]:
                process.kill()
                return True
    return False


def folder_bytes(folder: Path) -> int:
    """By the files themselves, and not by the server's count."""
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


async def soak(port: int, clients: int, seconds: float, folder: Path) -> dict[str, Any]:
    traffic, end, memory, drafted_at_kills = Traffic(port), time.monotonic() + seconds, [], []
    most_disk_bytes = 0
    running = asyncio.gather(*(traffic.client(seed, end) for seed in range(clients)))
    for sample in range(SAMPLES):
        await asyncio.sleep(seconds / SAMPLES)
        now = await asyncio.to_thread(loopback.metrics, port)
        memory.append(int(now["process_resident_memory_bytes"]) >> 20)
        most_disk_bytes = max(most_disk_bytes, await asyncio.to_thread(folder_bytes, folder))
        if sample % (SAMPLES // KILLS) == 0 and kill_draft():
            drafted_at_kills.append(now[DRAFTED])
    await running
    return {
        "outcomes": traffic.outcomes,
        "memory_mib": memory,
        "drafted_at_kills": drafted_at_kills,
        "most_disk_bytes": most_disk_bytes,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--hybrid", action="store_true", help="serve a model with recurrent layers")
    parser.add_argument("--disk", action="store_true", help="keep KV in a temporary folder too")
    parser.add_argument("--quantization", choices=["int8", "int4"], help="of the target's weights")
    arguments = parser.parse_args()
    options = OPTIONS | {"draft_placement": "process", "widths": 4, "draft_timeout": 1}
    if arguments.hybrid:
        options |= HYBRID | HYBRID_ROOM
    if arguments.quantization:
        options |= {"quantization": arguments.quantization}
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        if arguments.disk:
            options |= {"disk_kv_dir": folder, "disk_kv_bytes": DISK_BYTES}
        port = held.enter_context(loopback.serving(options))
        before = loopback.metrics(port)
        found = asyncio.run(soak(port, arguments.clients, 60 * arguments.minutes, folder))
        time.sleep(10)  # for the last cancellations
        after = loopback.metrics(port)
    memory, quarter, drafted = found["memory_mib"], SAMPLES // 4, [*found["drafted_at_kills"], after[DRAFTED]]
    verdicts = {
        "no_error_or_change": set(found["outcomes"]) == {"completed", "disconnected", "refused"},
        "the_draft_came_back_each_time": len(set(drafted)) == KILLS + 1,
        "history_was_streamed": after["specstream:streamed_bytes_total"] > 0,
        "prefixes_were_reused": after["vllm:prefix_cache_hits_total"] > 0,
        "pools_at_baseline": all(after[name] == before[name] for name in HELD),
        "flat_memory": max(memory[-quarter:]) - statistics.median(memory[quarter : 2 * quarter]) <= MOST_GROWTH_MIB,
    }
    if arguments.disk:
        verdicts |= {
            "the_disk_was_read": after["specstream:disk_read_bytes_total"] > 0,
            "files_were_evicted": after["specstream:disk_evictions_total"] > 0,
            "the_cap_held": 0 < found["most_disk_bytes"] <= DISK_BYTES,
            "writes_finished": after["specstream:disk_queued_bytes"] == 0,
        }
    left = {name: after[name] - before[name] for name in HELD}
    print(json.dumps(found | {"left_over": left} | verdicts))
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
