"""One model on the devices: its weights, its KV, and every pass over them."""

import enum
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jaxtyping import Array

from offload import Chunk, ChunkStore, History, KVCache, Staging, Tier, Tiering, offloaded_chunks
from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node, Proposal
from specstream_jax.core.request import Request
from specstream_jax.executor.clock import Clock, Mark
from specstream_jax.executor.commit import commit
from specstream_jax.executor.ends import head_program
from specstream_jax.executor.forward import FROM_TOKENS, Feed, Forward, Kept, Started
from specstream_jax.executor.frontier import Frontier
from specstream_jax.executor.halves import HiddenBuffer
from specstream_jax.executor.metadata import Segments, count_tokens
from specstream_jax.executor.passes import Pass
from specstream_jax.executor.pending import Issued, Pending
from specstream_jax.executor.program_set import cover
from specstream_jax.executor.sampler import Children, Nodes, Role, Sampled, Sampler, SamplingScript, Tile, TileLogprobs
from specstream_jax.executor.scoring import Scoring
from specstream_jax.executor.shapes import ExecutorShape
from specstream_jax.executor.state_commit import StateCommit
from specstream_jax.executor.stream_forward import StreamForward
from specstream_jax.executor.streaming import Streaming
from specstream_jax.executor.timing import Timing
from specstream_jax.executor.verification import Verification
from specstream_jax.models import Weights


class KVView(enum.Enum):
    """What a drafting pass reads of offloaded history."""

    EXACT = enum.auto()
    QUANTISED = enum.auto()  # the draft copy on the device


class DraftStep(NamedTuple):
    """One request's share of a drafting pass."""

    entry: Entry  # as `hold` returned it
    proposal: Proposal  # all its drafts so far. Those that an earlier step computed are not computed again
    wanted: int  # how many of the last nodes get logits


class Drafted(NamedTuple):
    """What a drafting pass gave for one step's wanted nodes."""

    tokens: list[int]
    hidden: HiddenBuffer  # before the final norm
    rows: Sequence[int]  # theirs, in `hidden`


class Hooks(NamedTuple):
    """Where a benchmark, or a tier below the cache, plugs in."""

    streaming: Streaming | None = None
    script: SamplingScript | None = None
    chunk_store: ChunkStore | None = None


NO_HOOKS = Hooks()


class Executor:
    """Only `submit` commits KV or state. `cache` is the bookkeeping, in which a scheduler reserves the room."""

    def __init__(
        self,
        shape: ExecutorShape,
        weights: Weights,
        tiering: Tiering,
        *,
        clock: Clock | None = None,
        costs_folder: Path | None = None,
        streams: Weights | None = None,
        vocab_size: int | None = None,
        hooks: Hooks = NO_HOOKS,
        feed: Feed = FROM_TOKENS,
    ) -> None:
        """`streams` are the weights of speculative streams. A draft model is given its target's `vocab_size`."""
        self.shape = shape
        self.weights = weights
        self.clock = clock or Clock()
        self.vocab_size = vocab_size or shape.model.config.vocab_size
        self.streaming = hooks.streaming or Streaming()
        self._store = shape.new_store()
        self._staging = Staging(shape.layout, shape.staging_slots, self.streaming.link)
        self.cache = KVCache(self._store, tiering)
        self.tier = Tier(self.cache, self._store, hooks.chunk_store) if hooks.chunk_store else None
        parts = (shape, weights, self._store, self._staging, self.streaming)
        self._forward = StreamForward(*parts, streams) if streams else Forward(*parts, feed)
        self._feed = feed
        self._sampler = Sampler(shape.model.devices, self.vocab_size, shape.program_set, hooks.script)
        self._timing = Timing(shape, self._staging, self.clock, costs_folder)
        self._frontier = Frontier(shape.max_requests)
        self._recurrent = StateCommit(shape, self._store)
        self._submitted: Started | None = None  # until its commit is issued
        self._last_sampled = self._sampler.nothing.tokens

    def submit(self, batch: Batch, proposals: Sequence[Proposal] = ()) -> Pending:
        """Plans the pass that verifies a proposal for each entry, whose root is the entry's last known token.

        With no proposals, that token may be a deferred one of the last round.
        """
        mark = self.clock.mark()
        self._frontier.clear()
        drafted = next((each.sampled for each in proposals if each.sampled is not None), None)
        sampled = self._last_sampled if drafted is None else drafted
        started = self._forward.start(batch, proposals, sampled, self.cache.draft_copy)
        self._submitted = started
        self._timing.charge(started.target.stack.shape.num_tokens, started.segments, streams=True)
        return Pending(started.target, functools.partial(self._issue, batch, started, drafted, mark))

    def prefetch(self, histories: Sequence[History]) -> None:
        """Starts the first transfer of a round over these, so that it crosses while the host plans that round."""
        if self.shape.program_set.runs_ahead:
            self._forward.prefetch(histories)

    def hold(self, entries: Sequence[Entry]) -> list[Entry]:
        """Sets rows of the frontier aside for drafting, beside those of a round that is pending.

        Returns the entries that fit in one pass, each with the drafts that it has room for.
        """
        first = self.shape.first_draft_row
        if self._submitted:
            segments = self._submitted.segments
            first = max(count_tokens(segments), first + int(segments.provisional.sum()))
        return self._frontier.place(entries, range(first, self.shape.max_tokens))

    def draft(self, steps: Sequence[DraftStep], view: KVView = KVView.EXACT) -> list[list[int]]:
        """For each step, the token sampled at each wanted node.

        While a round is pending, a pass over the draft copy carries that round's transfers, and so hides behind them.
        """
        return [drafted.tokens for drafted in self.draft_with_hidden(steps, view)]

    def draft_with_hidden(self, steps: Sequence[DraftStep], view: KVView = KVView.EXACT) -> list[Drafted]:
        role = Role.SELF_DRAFT if view is KVView.QUANTISED else Role.DRAFT
        drafted = []
        for part in self._draft_passes(steps, view):
            hidden, rows, nodes = self._draft_hidden(part, view)
            sampled = self._sampler.sample(self._logits(hidden, rows), Nodes.of(nodes), role).read()[0]
            ends = itertools.accumulate(step.wanted for step in part)
            for first, end in itertools.pairwise([0, *ends]):
                drafted.append(Drafted([each.token for each in sampled[first:end]], hidden, rows[first:end]))
        return drafted

    def score(self, steps: Sequence[DraftStep]) -> list[Children]:
        """For each wanted node in turn, its likeliest children."""
        return self._sampler.rank(*self._draft_logits(steps))

    def score_rows(self, hidden: HiddenBuffer, rows: Sequence[int], nodes: Sequence[Node]) -> list[Children]:
        """As `score`, from hidden states that a round gave."""
        return self._sampler.rank(self._logits(hidden, rows), nodes)

    def forget(self, request: Request) -> None:
        """Gives up the rows that `hold` set aside."""
        self._frontier.drop(request)

    def load_costs(self) -> None:
        """Reads the cost table, or measures it on the first start. No round may be pending."""

        def verify(entry: Entry, proposal: Proposal) -> Array:
            self._frontier.clear()
            started = self._forward.start(Batch([entry]), [proposal], self._last_sampled)
            return self._sample([entry], started)[-1].tokens

        self._timing.load(verify)

    def decoding_share(self, batch: Batch) -> float:
        """Of the time of a round that may also hold prefill chunks."""
        return self._timing.decoding_share(batch)

    def transfer_seconds(self, chunks: Collection[Chunk]) -> float:
        return self._timing.transfer_seconds(chunks)

    def can_carry(self, histories: Sequence[History], width: int) -> bool:
        """Whether drafting layers can take along the steps of an exact pass over these, and so hide behind the link."""
        shape = self.shape
        chunks = offloaded_chunks(histories)
        bucket = shape.exact_pass(min(width * len(histories), shape.max_tokens), streamed=True)
        return len(chunks) >= 2 * shape.small_batch and (bucket.waits_for_the_link or not shape.program_set.fused)

    def pass_seconds(self, histories: Sequence[History], width: int) -> float:
        """By the cost table, without any transfer. Zero where there is no table."""
        return self._timing.pass_seconds([width] * len(histories), [history.length for history in histories])

    @property
    def streamed_bytes(self) -> int:
        return self._staging.streamed_bytes

    @property
    def used_bytes(self) -> int:
        """Of KV, on each device."""
        pages = self.cache.pages.used * self.shape.layout.page_bytes
        return self.shape.fixed_kv_bytes + pages + self.streaming.device_bytes

    def wait(self) -> None:
        """Until the last commit has run."""
        jax.block_until_ready((self._store.pool, self._store.state.memories if self._store.state else None))

    def recover(self) -> None:
        """Starts again with no KV. An interrupted program may have taken donated arrays with it."""
        self._drop_all()
        self._store.allocate()
        self._staging.allocate()

    def close(self) -> None:
        self._drop_all()
        self._store.close()
        self._staging.close()
        self.streaming.close()
        self._forward.close()

    def _drop_all(self) -> None:
        self.cache.clear()
        self._frontier.clear()
        self._last_sampled = self._sampler.nothing.tokens
        self._submitted = None

    def _issue(self, batch: Batch, started: Started, drafted: Array | None, submitted: Mark) -> Issued:
        hidden, verification, sampled = self._sample(batch.entries, started)
        scoring, scores = self._score_prompts(batch.entries, verification.kept, hidden)
        moves = verification.moves()
        deferred_from = started.target.stack.inputs.sampled
        commit(self.shape, self._store, moves, sampled.tokens, deferred_from)
        self._recurrent.after_round(started.segments, verification, moves, sampled.tokens, deferred_from)
        self._submitted = None
        if self.shape.program_set.runs_ahead:
            self._last_sampled = sampled.tokens
        issued = self.clock.mark()
        # A round with nothing to sample still ends with its pass, so that progress is true and the next is timed alone.
        end = None if sampled.size else started.target.stack.markers[-1]

        def read() -> RoundResult:
            tokens, (drafts, tiles, _) = sampled.read((drafted, scores, end))
            seconds = self.clock.round_seconds(submitted, issued)
            values = () if drafts is None else drafts.tolist()
            with TraceAnnotation("accept"):
                accepted = verification.accepted(tokens, values)
            accepted = scoring.with_scores(accepted, tiles) if scoring else accepted
            return RoundResult(
                accepted, hidden, seconds, values, verification.first_rows(), started.plan.lengths.tolist()
            )

        return Issued(verification.next_tokens, read)

    def _sample(self, entries: Sequence[Entry], started: Started) -> tuple[HiddenBuffer, Verification, Sampled]:
        """Ends a pass, and samples a token at each node."""
        hidden = self._finish(started.target, started.segments)
        verification = Verification(entries, started.plan, started.kept())
        if not len(verification.sampled_rows):
            return hidden, verification, self._sampler.nothing
        tiles = self._logits(hidden, verification.sampled_rows)
        return hidden, verification, self._sampler.sample(tiles, verification.nodes(), Role.TARGET)

    def _finish(self, target: Pass, segments: Segments) -> HiddenBuffer:
        hidden = target.finish()
        self._feed.last_hidden(segments, hidden)
        return hidden

    def _score_prompts(
        self, entries: Sequence[Entry], kept: Kept, hidden: HiddenBuffer
    ) -> tuple[Scoring | None, list[TileLogprobs]]:
        if not any(entry.scored for entry in entries):
            return None, []
        scoring = Scoring(entries, kept)
        tiles = self._logits(hidden, scoring.rows)
        return scoring, self._sampler.log_probabilities(tiles, scoring.next_tokens, scoring.most_top)

    def _draft_passes(self, steps: Sequence[DraftStep], view: KVView) -> Iterator[Sequence[DraftStep]]:
        """The steps, in as few passes as the view's largest bucket allows."""
        program_set = self.shape.program_set
        room = program_set.quantised_buckets[-1] if view is KVView.QUANTISED else program_set.max_tokens
        part: list[DraftStep] = []
        used = 0
        for step in steps:
            tokens = self._frontier.missing(step.entry.request, _whole_tree(step), step.wanted)
            if used + tokens > room:
                yield part
                part = []
                used = 0
            part.append(step)
            used += tokens
        yield part

    def _draft_logits(
        self, steps: Sequence[DraftStep], chained: Sampled | None = None
    ) -> tuple[Iterator[Tile], list[Node]]:
        hidden, rows, nodes = self._draft_hidden(steps, KVView.EXACT, chained)
        return self._logits(hidden, rows), nodes

    def _draft_hidden(
        self, steps: Sequence[DraftStep], view: KVView, chained: Sampled | None = None
    ) -> tuple[HiddenBuffer, list[int], list[Node]]:
        """One pass. Also gives the wanted nodes, and their rows.

        If it is `chained` to earlier steps, its deferred tokens lie there, and the host will not wait for it.
        """
        sampled = (chained or self._sampler.nothing).tokens
        segments = []
        chosen: list[int] = []
        nodes: list[Node] = []
        end = 0
        for step in steps:
            request = step.entry.request
            segments.append(self._frontier.extend(request, _whole_tree(step), step.wanted))
            end += segments[-1].num_tokens
            chosen += range(end - step.wanted, end)
            nodes += (Node(request, path) for path in step.proposal.paths()[-step.wanted :])
        columns = Segments.of(segments)
        if view is KVView.QUANTISED:
            assert self.cache.draft_copy
            beside = self._submitted.target if self._submitted else None
            target = self._forward.quantised(columns, sampled, self.cache.draft_copy, beside)
        else:
            target = self._forward.exact(columns, sampled)
        if self._submitted is None:
            self._timing.charge(target.stack.shape.num_tokens, columns, streams=view is KVView.EXACT, waits=not chained)
        return self._finish(target, columns), chosen, nodes

    def _logits(self, hidden: HiddenBuffer, rows: Sequence[int] | np.ndarray) -> Iterator[Tile]:
        """Lazily, so that few tiles exist at once."""
        for bucket, run in cover(rows, self.shape.program_set.head_buckets):
            padded = np.zeros(bucket, np.int32)
            padded[: len(run)] = run
            head = head_program(self.shape, bucket, self.vocab_size)
            yield from head(self.weights.shared, hidden, padded)


def _whole_tree(step: DraftStep) -> Proposal:
    return step.proposal.after(step.entry.known[:-1])
