"""Measures any server of the OpenAI API, through its streaming endpoints."""

import http.client
import json
import os
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from checkpoints_convert import find_folder
from specstream_jax.bench.load import Exchange, arrival_times, drive
from specstream_jax.bench.report import Run
from specstream_jax.bench.settings import Settings, Turn
from specstream_jax.bench.workloads import load_workload
from specstream_jax.text import Tokenizer, load_tokenizer

_SILENCE_SECONDS = 3600  # a long prompt may wait its turn, and then be read, before the first byte comes
_LISTING_SECONDS = 30
_FAILURES = (OSError, ValueError, http.client.HTTPException)
_WARM_UPS = {
    "prompt": "Count from one to ten.",
    "prompt_ids": [1, 2, 3],
    "messages": [{"role": "user", "content": "Count from one to ten."}],
}


class ServerBenchmark:
    def __init__(self, settings: Settings, model: str | None = None, tokenizer: str | None = None) -> None:
        """With no `model`, it is the first that the server lists."""
        self._settings, self._url = settings, str(settings.base_url)
        self.workload = load_workload(settings, lambda: _load_tokenizer(tokenizer or model))
        self._model = model or self._listed_model()

    def describe(self) -> dict[str, Any]:
        return {"model": self._model}

    def runs(self, turns: Sequence[Turn]) -> Iterator[Run]:
        settings, requests = self._settings, [line.record for line in self.workload]
        kind = next(kind for kind in _WARM_UPS if kind in requests[0])
        warm_up = ServerClient(self._url, self._model, [{kind: _WARM_UPS[kind], "max_tokens": 8}])
        if error := drive(warm_up, [0.0], None)[0].error:
            raise ValueError(f"The warm-up request to {self._url} failed: {error}. Check base_url and model.")
        for mode, limit, repeat in turns:
            arrivals = arrival_times(len(requests), settings.request_rate, settings.seed)
            exchanges = drive(ServerClient(self._url, self._model, requests), arrivals, limit)
            yield Run(mode, limit, exchanges, {}, repeat)

    def _listed_model(self) -> str:
        try:
            with _open(f"{self._url}/models", None, _LISTING_SECONDS) as response:
                return str(json.load(response)["data"][0]["id"])
        except (*_FAILURES, LookupError, TypeError) as error:
            raise ValueError(
                f"{self._url}/models names no model: {_describe(error)}. Check base_url, or set model."
            ) from None


class ServerClient:
    """A thread for each request in flight."""

    def __init__(self, base_url: str, model: str, requests: Sequence[Mapping[str, Any]]) -> None:
        self._calls = [_call(base_url, model, fields) for fields in requests]  # now, so that encoding is not timed
        self._ended = queue.SimpleQueue[Exchange]()

    def send(self, exchange: Exchange) -> None:
        threading.Thread(target=self._exchange, args=(exchange,), daemon=True).start()

    def poll(self, timeout: float | None) -> list[Exchange]:
        try:
            return [self._ended.get(timeout=timeout)]
        except queue.Empty:
            return []

    def _exchange(self, exchange: Exchange) -> None:
        try:
            with _open(*self._calls[exchange.index], _SILENCE_SECONDS) as response:
                _read_stream(_events(response), exchange)
        except Exception as error:  # whatever a server sends, the run must hear that this request is over
            exchange.error = _describe(error)
        exchange.ended = time.perf_counter()
        self._ended.put(exchange)


def _call(base_url: str, model: str, fields: Mapping[str, Any]) -> tuple[str, bytes]:
    body = {"prompt" if name == "prompt_ids" else name: value for name, value in fields.items() if name != "id"}
    body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    chat = "messages" in body
    if chat and "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return f"{base_url}/{'chat/' * chat}completions", json.dumps(body).encode()


def _open(url: str, body: bytes | None, timeout: float) -> Any:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    return urllib.request.urlopen(request, timeout=timeout)


def _events(lines: Iterable[bytes]) -> Iterator[Any]:
    for line in lines:
        if line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                return
            yield json.loads(line[5:])


def _read_stream(events: Iterable[Any], exchange: Exchange) -> None:
    pieces, usage, finished = [], None, False
    for event in events:
        if event.get("error"):
            raise ValueError(f"the server reported {json.dumps(event['error'])}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text = (
                choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
            )
            finished = finished or bool(choice.get("finish_reason"))
            # A chat opens with its role, which some servers send before they have read the prompt.
            if text or "text" in choice or delta.get("tool_calls") or choice.get("finish_reason"):
                if not exchange.deliveries:
                    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
                    exchange.held = any(str(each.get("arguments")).rstrip().endswith("}") for each in functions)
                exchange.deliveries.append(time.perf_counter())
                pieces.append(text or "")
    if not finished:
        raise ValueError("the stream ended with no finish_reason")
    if not usage:
        raise ValueError("the stream held no token counts; the server must support stream_options.include_usage")
    exchange.prompt_tokens, exchange.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    exchange.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    exchange.output = "".join(pieces)


def _describe(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        try:
            return f"HTTP {error.code} {' '.join(error.read(500).decode(errors='replace').split())}"
        except _FAILURES:
            return f"HTTP {error.code}"
    if isinstance(error, _FAILURES):
        return str(getattr(error, "reason", error)) or type(error).__name__
    return f"the reply is not in OpenAI's format ({error!r})"


def _load_tokenizer(name: str | None) -> Tokenizer:
    tokenizer = load_tokenizer(find_folder(name, weights=False)) if name else None
    if tokenizer is None:
        raise ValueError("ShareGPT needs a tokenizer to count its replies. Set tokenizer to a hub name or a folder.")
    return tokenizer
