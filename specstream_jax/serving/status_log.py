"""A periodic line of throughput and memory, and the progress of long prompts. An idle server writes none."""

import logging
import math
import threading

from specstream_jax.core.sizes import format_bytes
from specstream_jax.serving.metrics import Metrics, Status

_MOST_PROMPTS = 4  # whose progress is shown; they are read oldest first

_log = logging.getLogger("specstream")


class StatusLog:
    """It has a thread of its own, so that it also speaks during a slow round."""

    def __init__(self, metrics: Metrics, interval: float) -> None:
        """An `interval` of 0 turns it off."""
        self._closed = threading.Event()
        if interval:
            threading.Thread(target=self._run, args=(metrics, interval), name="status", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, metrics: Metrics, interval: float) -> None:
        before = metrics.status()
        while not self._closed.wait(interval):
            now = metrics.status()
            for line in lines(before, now):
                _log.info("%s", line)
            before = now


def lines(before: Status, now: Status) -> list[str]:
    """For the time between the two."""

    def grown(field: str) -> int:
        return getattr(now.stats, field) - getattr(before.stats, field)

    if not (now.running or now.waiting or grown("prefill_tokens") or grown("output_tokens")):
        return []
    seconds = now.time - before.time
    speeds = f"prefill {grown('prefill_tokens') / seconds:.1f}, output {grown('output_tokens') / seconds:.1f} tokens/s"
    parts = [f"Running {now.running}, waiting {now.waiting}", speeds, _tiers(now)]
    if streamed := grown("streamed_bytes") + grown("prefill_streamed_bytes"):
        parts.append(f"streamed {format_bytes(streamed / seconds)}/s")
    if prompt_tokens := now.prompt_tokens - before.prompt_tokens:
        parts.append(f"cache hits {(now.cached_tokens - before.cached_tokens) / prompt_tokens:.0%}")
    if drafted := grown("draft_tokens"):
        parts.append(f"accepted {grown('accepted_tokens')} of {drafted} draft tokens")
    if preemptions := grown("preemptions"):
        parts.append(f"preempted {preemptions}")
    return ["; ".join(parts), *_progress(before, now)]


def _tiers(now: Status) -> str:
    stats = now.stats
    tiers = f"KV on device {now.device_share:.0%}"
    if now.host_capacity:
        used = stats.host_kv_used_bytes / now.host_capacity
        cached = stats.host_kv_cached_bytes / now.host_capacity
        tiers += f", host {used:.0%} and {cached:.0%} cached"
    if stats.disk_kv_capacity_bytes:
        tiers += f", disk {stats.disk_kv_used_bytes / stats.disk_kv_capacity_bytes:.0%}"
    return tiers


def _progress(before: Status, now: Status) -> list[str]:
    found = []
    for key, (done, total) in list(now.long_prompts.items())[:_MOST_PROMPTS]:
        line = f"Reading a prompt: {done} of {total} tokens ({done / total:.0%})"
        earlier, _ = before.long_prompts.get(key, (done, total))
        if done > earlier:
            left = (total - done) / (done - earlier) * (now.time - before.time)
            line += f", at this rate {math.ceil(left)} s to go"
        found.append(line)
    return found
