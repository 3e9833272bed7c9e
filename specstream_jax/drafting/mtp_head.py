"""The checkpoint's multi-token-prediction head, which drafts from the target's hidden states."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import SelfDrafted, rest_of
from specstream_jax.drafting.head_windows import Window, Windows
from specstream_jax.executor import DraftStep, MtpExecutor
from specstream_jax.executor.halves import HiddenBuffer
from specstream_jax.executor.mtp_executor import NOWHERE, Rows
from specstream_jax.executor.sampler import Children


class _Run(NamedTuple):
    """New rows of one request."""

    window: Window
    positions: range
    sources: Sequence[int]  # among the target's hidden states
    tokens: Sequence[int]
    tip: int


class MtpHead:
    """A `Scorer`. Every row in its pool is made from a hidden state of the target, never from one of its own."""

    level_by_level = True  # a node starts from its parent's output

    def __init__(self, executor: MtpExecutor, window: int | None = None) -> None:
        """`window` is the most tokens of a request that the user wants it to see."""
        self.executor = executor
        max_context = executor.shape.model.max_context
        longest = min(max_context, window or max_context)
        self._windows = Windows(executor.cache, executor.store, executor.tier, longest, warns=window is None)

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        """It reads all of the prompt, which costs it no attention."""
        self._windows.open(request)

    def close(self, request: Request) -> None:
        self._windows.close(request)
        self.executor.forget(request)

    def restore(self, request: Request, length: int) -> bool:
        return self._windows.restore(request, length)

    def held(self, max_drafts: Mapping[Node, int]) -> Iterator[list[Entry]]:
        waiting = {}
        for (request, path), count in max_drafts.items():
            window = self._windows[request]
            if not path:
                window.ahead = []
            if list(path) == window.ahead:  # or the head has not seen the target's states for it
                waiting[request] = Entry(request, self._windows.before_root(window), request.tokens[-1:], count)
        while entries := self.executor.hold(list(waiting.values())):
            yield entries
            for entry in entries:
                del waiting[entry.request]

    def score(self, steps: Sequence[DraftStep]) -> list[Children]:
        nodes = []
        own_steps = []
        for entry, proposal, wanted in steps:
            nodes += [Node(entry.request, path) for path in proposal.paths()[-wanted:]]
            root = len(self._windows[entry.request].ahead)  # the drafts before it are in the pool
            below = Proposal(proposal.tokens[root:], [parent - root for parent in proposal.parents[root:]])
            own_steps.append(DraftStep(entry, below, wanted))
        return self.executor.score_nodes(own_steps, nodes)

    def observe(self, batch: Batch, result: RoundResult) -> None:
        runs = []
        prefills = []
        for entry, accepted, first_row, start in zip(
            batch.entries, result.accepted, result.first_rows, result.first_positions, strict=True
        ):
            request = entry.request
            window = self._windows[request]
            if start > len(window.following):
                self._windows.skip_to(request, start)
            root = first_row + len(entry.known) - 1
            sources = [*range(first_row, root), *(root + node for node in accepted.path)]
            tokens = request.tokens[start + 1 : start + 1 + len(sources)]  # fewer if it stopped among them
            if request.error or not tokens:
                continue
            window.following += tokens
            window.ahead = rest_of(window.ahead, tokens)
            positions = range(start, start + len(tokens))
            runs.append(_Run(window, positions, sources[: len(tokens)], tokens, window.committed_tip))
            prefills.append(entry.prefill)
        self._write(result.hidden, runs)
        for run, prefill in zip(runs, prefills, strict=True):
            # Not past the prompt, or a repeat would draft from KV that is rounded otherwise.
            self._windows.publish(run.window, run.positions, shares=prefill)

    def observe_drafts(self, drafted: Sequence[SelfDrafted]) -> None:
        """Their rows go past the committed ones, where the exact pass's will overwrite them."""
        by_pass: dict[int, tuple[HiddenBuffer, list[_Run]]] = {}
        for (request, path), tokens, hidden, rows in drafted:
            window = self._windows[request]
            if path and list(path) != window.ahead:
                continue
            window.ahead = [*path, *tokens]
            run = _Run(window, range(window.end - len(tokens), window.end), rows, tokens, window.tip)
            by_pass.setdefault(id(hidden), (hidden, []))[1].append(run)
        for hidden, runs in by_pass.values():
            self._write(hidden, runs)

    def recover(self) -> None:
        self._windows.clear()
        self.executor.recover()

    def shut_down(self) -> None:
        self._windows.clear()
        self.executor.close()

    def _write(self, hidden: HiddenBuffer, runs: Sequence[_Run]) -> None:
        for run in runs:
            self._windows.make_room(run.window, run.positions)
        columns: list[list[int]] = [[] for _ in Rows._fields]
        sources, tokens, positions, slots, tips = columns
        for run in runs:
            sources += run.sources
            tokens += run.tokens
            positions += run.positions
            slots += self._windows.slots(run.window, run.positions)
            tips += [NOWHERE] * (len(run.tokens) - 1) + [run.tip]
        self.executor.write(hidden, Rows(*np.array(columns, np.int32)))
