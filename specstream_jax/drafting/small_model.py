"""A draft model, and the KV that it keeps of each request."""

from collections.abc import Iterable, Mapping

from pallas_kernels.runtime import Program
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.drafting.draft_context import Contexts
from specstream_jax.drafting.frontier import Frontier
from specstream_jax.executor.metadata import Segment
from specstream_jax.executor.runner import Runner
from specstream_jax.executor.sampler import Logits, Sampler


class DraftModel:
    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        """With the target's settings and the target's noise in `sampler`, the two models tend to agree."""
        self.runner, self.sampler = runner, sampler
        self.contexts = Contexts(runner.cache, runner.shape.model.max_context)
        self.frontier = Frontier(range(runner.shape.max_rows), runner.shape.max_segments)

    def open(self, request: Request, prompt_ratio: float = 1.0) -> None:
        self.contexts.open(request, prompt_ratio)

    def close(self, request: Request) -> None:
        self.contexts.close(request)
        self.frontier.drop(request)

    def clear(self) -> None:
        self.contexts.clear()
        self.frontier.clear()

    def pending(self, request: Request) -> int:
        """Committed tokens that have no KV in the pool yet."""
        context = self.contexts[request]
        return len(context.tokens) - context.history.length

    def commit(self, requests: Iterable[Request]) -> None:
        """Moves the KV that the frontier holds of their newly committed tokens to the pool."""
        accepted = []
        for request in self.contexts.make_room(request for request in requests if request in self.frontier):
            context = self.contexts[request]
            # The last committed token stays pending, since its logits are needed.
            accepted.append((context.history, self.frontier.take(request, context.history, context.pending[:-1])))
        if rows := sum(len(places) for _, places in accepted):
            self.runner.cache.commit(self.runner.rows_for(rows, prefill=True), accepted)

    def prefill(self, leave: Mapping[Request, int]) -> bool:
        """Runs one slice of the requests' pending tokens, but for the last few of each. False if there is none."""
        segments, rows, runner = list[Segment](), 0, self.runner
        for request in self.contexts.make_room(request for request in leave if self.pending(request) > leave[request]):
            context = self.contexts[request]
            start = context.history.length
            end = min(len(context.tokens) - leave[request], start + runner.shape.max_rows - rows)
            if end > start and len(segments) < runner.shape.max_segments:
                segments.append(Segment.chain(context.history, context.tokens[start:end], rows))
                rows += end - start
        if segments:
            self.frontier.clear()
            rows = runner.rows_for(rows, prefill=True)
            runner.start(segments, rows).finish()
            runner.cache.commit(rows, [(part.history, range(part.place, part.place + part.rows)) for part in segments])
        return bool(segments)

    def logits(self, trees: Mapping[Request, tuple[Proposal, int]]) -> Logits:
        """At the last so many nodes of each tree, which starts with the request's pending tokens and has its place."""
        segments, wanted = self.frontier.extend(trees)
        hidden = self.runner.start(segments, self.runner.rows_for(sum(part.rows for part in segments))).finish()
        return self.runner.logits(hidden, wanted, self.sampler.vocab_size)

    def pass_programs(self, rows: int) -> list[Program]:
        return self.runner.programs(rows, self.sampler.vocab_size)
