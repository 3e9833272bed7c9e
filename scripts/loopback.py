"""A server process on loopback, and a client light enough to share its cores. For the serving benchmarks."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


@contextlib.contextmanager
def serving(options: Mapping[str, Any]) -> Iterator[int]:
    """Gives the port, once the server answers. It may still be compiling what offloading needs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in options.items()]
    environment = os.environ | dict.fromkeys(("SPECSTREAM_API_KEY", "SPECSTREAM_API_KEYS", "VLLM_API_KEY"), "")
    with subprocess.Popen(
        [sys.executable, "-m", "launch", "serve", f"--port={port}", *flags], env=environment
    ) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def _is_up(port: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(metrics(port))
    return False


def metrics(port: int) -> dict[str, float]:
    """Summed over labels."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    totals: dict[str, float] = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


async def complete(port: int, body: Mapping[str, Any], patience: float | None = None) -> tuple[int | None, list[int]]:
    """The status and the tokens; an error inside a stream counts as 500. After `patience` seconds, it hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps({**body, "return_token_ids": True}).encode()
    writer.write(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
    try:
        head, _, content = (await asyncio.wait_for(reader.read(), patience)).partition(b"\r\n\r\n")
    except TimeoutError:
        return None, []
    finally:
        writer.close()
    answers = [json.loads(line.removeprefix(b"data: ")) for line in content.splitlines() if line.endswith(b"}")]
    status = int(head.split()[1])
    if status != 200 or any("error" in answer for answer in answers):
        return 500 if status == 200 else status, []
    choices = sorted((choice for answer in answers for choice in answer["choices"]), key=lambda each: each["index"])
    return status, [token for choice in choices for token in choice["token_ids"]]
