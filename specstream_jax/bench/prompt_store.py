"""Keeps the KV of a workload's prompts between runs, so that long prompts are computed only once."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from offload import History, PrefixKeys
from specstream_jax.core.progress import report_progress
from specstream_jax.core.request import Request
from specstream_jax.executor.metadata import Segment
from specstream_jax.executor.runner import Runner

Reuse = Callable[[History, int], int]
Key = tuple[int, bytes]


class PromptStore:
    """A third tier under the prefix cache, in ordinary memory. It holds whole pages, by model and prefix."""

    def __init__(self) -> None:
        self.pages: dict[Key, np.ndarray] = {}
        self._runners: Sequence[Runner] = ()

    def serve(self, runners: Sequence[Runner], requests: Sequence[Request]) -> None:
        """Computes what is missing. From then on, the runners find it when they look for a prefix.

        The target comes first, and then any draft.
        """
        self._runners = runners
        for runner in runners:
            for request in requests:
                self._compute(runner, request.tokens)
            runner.recover()
            runner.store.commit_program(runner.shape.max_rows).compile()
            reuse = functools.partial(self._reuse, runner, runner.cache.reuse_prefix)
            runner.cache.reuse_prefix = reuse  # type: ignore[method-assign]

    def _compute(self, runner: Runner, tokens: Sequence[int]) -> None:
        cache, size, keys = runner.cache, runner.shape.layout.page_tokens, self._keys(runner, tokens, len(tokens) - 1)
        if all(key in self.pages for key in keys):
            return
        history, end = cache.open(cache.keys_for(tokens)), len(keys) * size
        self._load(runner, history, end)
        rows = runner.shape.max_rows // size * size
        while (count := min(rows, end - history.length)) and cache.reserve(history, count):
            part, first = tokens[history.length : history.length + count], history.length // size
            runner.start([Segment.chain(history, part, 0)], runner.shape.max_rows).finish()
            pages = np.stack(jax.device_get(runner.store.frontier), 1)[: count // size]
            self.pages.update(zip(keys[first:], pages, strict=False))
            self._commit(runner, history, count)
            report_progress("Reading the prompt", history.length, end, "token")
        cache.close(history)

    def _reuse(self, runner: Runner, reuse_prefix: Reuse, history: History, most_tokens: int) -> int:
        start = history.length
        reuse_prefix(history, most_tokens)
        self._load(runner, history, most_tokens)
        return history.length - start

    def _load(self, runner: Runner, history: History, most_tokens: int) -> None:
        size, spec = runner.shape.layout.page_tokens, runner.shape.layout.spec(runner.shape.frontier_pages)
        keys = self._keys(runner, history.keys.tokens, most_tokens)
        while history.length % size == 0:
            next_keys = keys[history.length // size :][: runner.shape.max_rows // size]
            pages = [self.pages[key] for key in itertools.takewhile(self.pages.__contains__, next_keys)]
            if not (pages and runner.cache.reserve(history, len(pages) * size)):
                return
            layers = np.stack(pages + pages[:1] * (spec.shape[0] - len(pages)), 1)
            runner.store.frontier[:] = [jax.device_put(layer, spec.sharding, may_alias=False) for layer in layers]
            self._commit(runner, history, len(pages) * size)

    def _commit(self, runner: Runner, history: History, tokens: int) -> None:
        runner.cache.commit(runner.shape.max_rows, [(history, range(tokens))])
        runner.cache.offload()

    def _keys(self, runner: Runner, tokens: Sequence[int], most_tokens: int) -> list[Key]:
        size = runner.shape.layout.page_tokens
        keys = PrefixKeys(tokens, size, shared=True)
        return [(self._runners.index(runner), keys[page]) for page in range(most_tokens // size)]
