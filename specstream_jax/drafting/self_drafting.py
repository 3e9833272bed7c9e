"""The target drafts for itself, from the draft copy of its offloaded history and the exact tail, with no transfers.

TriForce (Sun et al., 2024) nests speculation in this way, QuantSpec (Tiwari et al., 2025) drafts from a quantised KV
cache, and VeriCache verifies against the exact one in host memory while other requests draft.
"""

import logging
import math
from collections.abc import Mapping, Sequence

from offload import Directory, History, offloaded_chunks
from specstream_jax.core.batch import Batch, Entry, RoundResult
from specstream_jax.core.proposal import Node, Proposal, accept
from specstream_jax.core.request import Request
from specstream_jax.drafting.drafter import Drafter, Proposer, SelfDrafted
from specstream_jax.drafting.width import Load, Measurement, WidthController
from specstream_jax.executor import DraftStep, Executor, KVView, Pending

INNER_WIDTHS = (2, 4, 8)
LEAST_CHANCE = 0.1  # that a whole proposal is accepted, for which it is worth drafting on from its end

_log = logging.getLogger("specstream")


class SelfDrafter(Drafter):
    """The inner passes are speculative too, fed by `inner`, which also serves the rounds that are not self-drafted."""

    name = "self"

    def __init__(self, target: Executor, inner: Proposer, least_width: int, insists: bool) -> None:
        """It drafts for rounds of `least_width` or more. Unless it `insists`, only where the link is the limit."""
        self._target = target
        self._inner = inner
        self._least_width = least_width
        self._insists = insists
        self._said: set[str] = set()
        self._reason: str | None = None  # for which the last round asked for a copy
        self._inner_widths = WidthController(INNER_WIDTHS)
        self._drafts: dict[Request, list[int]] = {}
        self._able: dict[Request, History] = {}  # to draft for themselves, in this round or for the next
        self._meanwhile: dict[Request, int] = {}  # how long their drafts are to grow during the verification
        self._width = 1
        self._transfer_seconds = 0.0
        self.forget()

    def open(self, request: Request) -> None:
        self._inner.open(request)

    def close(self, request: Request) -> None:
        self._inner.close(request)
        self._target.forget(request)
        self._drafts.pop(request, None)
        self._able.pop(request, None)

    def restore(self, request: Request, length: int) -> bool:
        return self._inner.restore(request, length)

    def prepare(self, decoding: Mapping[Request, History], width: int, transfer_seconds: float) -> int:
        wanted = width >= self._least_width and transfer_seconds > 0
        self._width = width
        self._transfer_seconds = transfer_seconds
        self._able = dict(decoding) if wanted else {}
        # Two groups read the weights twice, which pays only if their drafting then hides behind the link.
        hides = self._token_seconds * width < transfer_seconds
        both_fit = 2 * width <= self._target.shape.draft_rows
        return 2 if wanted and hides and both_fit else 1

    def propose(self, requests: Sequence[Request], widths: Sequence[int]) -> list[Proposal]:
        self._able = {request: history for request, history in self._able.items() if self._copy.covers(history)}
        width_of = dict(zip(requests, widths, strict=True))
        wanted = {request: width - 1 for request, width in width_of.items() if request in self._able}

        from_nothing = bool(wanted) and not any(map(self._drafts.get, wanted))
        mark = self._target.clock.mark()
        self._draft(wanted, timed=True)
        seconds = self._target.clock.since(mark)
        if from_nothing and seconds is not None:
            self._token_seconds = seconds / self._width

        others = [request for request in requests if request not in wanted]
        other_trees = self._inner.propose(others, [width_of[request] for request in others])
        trees = dict(zip(others, other_trees, strict=True))
        for request, count in wanted.items():
            trees[request] = Proposal.chain(request.tokens[-1:] + self._drafts[request][:count])
        self._meanwhile = self._for_the_resting(width_of) or self._past_the_proposals(wanted)
        return [trees[request] for request in requests]

    def sources(self, request: Request, proposal: Proposal) -> list[str]:
        return super().sources(request, proposal) if request in self._able else self._inner.sources(request, proposal)

    @property
    def needs_the_device(self) -> bool:
        return bool(self._meanwhile)

    def while_verifying(self, pending: Pending) -> None:
        wanted = self._meanwhile
        self._meanwhile = {}
        self._draft(wanted, timed=False)

    def observe(self, batch: Batch, result: RoundResult) -> None:
        self._inner.observe(batch, result)
        self._report()
        for entry, accepted in zip(batch.entries, result.accepted, strict=True):
            drafts = self._drafts.pop(entry.request, None)
            if not drafts:
                continue
            self._whole_chance += ((len(accepted.path) == entry.max_tokens) - self._whole_chance) / 8
            taken = len(accepted.tokens)
            if drafts[:taken] == entry.request.tokens[-taken:] and accepted.tokens[-1].token >= 0:
                self._drafts[entry.request] = drafts[taken:]

    def forget(self) -> None:
        self._inner.forget()
        self._inner_widths.forget()
        self._token_seconds = math.inf  # to draft one token for every request
        self._whole_chance = 0.5  # that a proposal is accepted to its end
        self._target.cache.placement.copy_pays = self._copy_pays

    @property
    def executors(self) -> list[Executor]:
        return self._inner.executors

    def recover(self) -> None:
        self._inner.recover()
        self._drafts.clear()
        self._able.clear()
        self._meanwhile = {}
        self._target.cache.placement.copy_pays = self._copy_pays

    def shut_down(self) -> None:
        self._inner.shut_down()

    def _copy_pays(self, histories: Sequence[History]) -> bool:
        """The target drafts about as fast as it decodes with no transfers, so that must at least double its speed."""
        link = self._target.transfer_seconds(offloaded_chunks(histories))
        compute = self._target.pass_seconds(histories, INNER_WIDTHS[1])
        pays = self._insists or link > compute
        times = f"a pass needs the link for {link:.3g} s, and computes for {compute:.3g} s"
        self._reason = times if pays else None
        if not pays:
            self._say("Self-drafting is off while the link keeps up", times)
        return pays

    @property
    def _copy(self) -> Directory:
        assert self._target.cache.draft_copy
        return self._target.cache.draft_copy

    def _report(self) -> None:
        """What came of asking for a copy."""
        reason, copy = self._reason, self._copy
        self._reason = None
        if reason and copy.listed:
            share = copy.tokens / (len(copy.listed) * copy.shape.layout.chunk_tokens)
            self._say("Self-drafting is on", f"{reason}. The draft copy starts at {share:.1%} of what is offloaded")
        elif reason and not copy.pages:
            remedy = "the output is the same, but slower. Raise device_kv_bytes or draft_copy_share"
            self._say("The device has no room for a draft copy", f"{remedy}, or lower max_num_seqs", logging.WARNING)

    def _say(self, what: str, detail: str, level: int = logging.INFO) -> None:
        if what not in self._said:
            self._said.add(what)
            _log.log(level, "%s: %s.", what, detail)

    def _for_the_resting(self, served: Mapping[Request, int]) -> dict[Request, int]:
        """The requests that sit this round out draft for the next."""
        resting = (request for request in self._able if request not in served)
        return {request: min(self._width, _tokens_left(request)) - 1 for request in resting}

    def _past_the_proposals(self, counts: Mapping[Request, int]) -> dict[Request, int]:
        """With nobody else to draft for, the time in which the pass only waits for the link goes to a guess."""
        shape = self._target.shape
        # The first inner pass computes all drafts so far again, since the round has taken their rows.
        drafted = max((len(self._drafts[request]) for request in counts), default=0)
        fits = drafted + INNER_WIDTHS[-1] <= shape.program_set.quantised_buckets[-1]
        histories = [self._able[request] for request in counts]
        promising = counts and fits and self._whole_chance >= LEAST_CHANCE
        if not (promising and self._target.can_carry(histories, self._width)):
            return {}
        computing = self._target.pass_seconds(histories, self._width)
        tokens = int(min(self._width, (self._transfer_seconds - computing) / max(self._token_seconds, 1e-9)))
        longer = {request: min(count + tokens, _tokens_left(request) - 1) for request, count in counts.items()}
        # The first of them only guesses the token that the pass gives anyway.
        return {request: count for request, count in longer.items() if count > counts[request] + 1}

    def _draft(self, wanted: Mapping[Request, int], timed: bool) -> None:
        """Extends the drafts to the lengths that are wanted, as far as the frontier has rows for them."""
        asked = []
        for request, count in wanted.items():
            if len(self._drafts.setdefault(request, [])) < count:
                # The last draft is sampled and never computed.
                asked.append(Entry(request, self._able[request], request.tokens[-1:], max_drafts=count - 1))
        entries = self._target.hold(asked)
        while True:
            missing = {}
            for entry in entries:
                drafts = self._drafts[entry.request]
                count = min(wanted[entry.request], entry.max_tokens) - len(drafts)
                if count > 0 and entry.request.stop_tokens.isdisjoint(drafts):
                    missing[entry.request] = count
            entries = [entry for entry in entries if entry.request in missing]
            if not entries:
                return
            entries = self._speculate(entries, missing, timed)

    def _speculate(self, entries: Sequence[Entry], missing: Mapping[Request, int], timed: bool) -> list[Entry]:
        """One inner pass, over what the inner drafter proposes. Returns the entries whose drafts have grown."""
        clock = self._target.clock
        load = Load(len(entries), sum(len(entry.request.tokens) for entry in entries), 0.0)
        width = self._inner_widths.choose(load)
        widths = [min(width, missing[entry.request]) for entry in entries]
        starts = [Node(entry.request, tuple(self._drafts[entry.request])) for entry in entries]

        mark = clock.mark()
        # Chains, since what is accepted of them already lies in the right rows of the frontier.
        chains = self._inner.propose_from(starts, widths, branching=False)
        draft_seconds = clock.since(mark)
        steps = []
        for entry, start, chain in zip(entries, starts, chains, strict=True):
            whole = Proposal.chain([*entry.known, *start.path, *chain.tokens[1:]])
            steps.append(DraftStep(entry, whole, wanted=len(chain.tokens)))
        mark = clock.mark()
        passes = self._target.draft_with_hidden(steps, KVView.QUANTISED)
        verify_seconds = clock.since(mark)

        grown = []
        offers = []
        added = []
        for entry, start, own_width, chain, drafted in zip(entries, starts, widths, chains, passes, strict=True):
            tokens, hidden, rows = drafted
            path = accept(chain, tokens)
            offers.append((own_width, path))
            if new := [tokens[node] for node in path if tokens[node] >= 0]:
                self._drafts[entry.request] += new
                grown.append(entry)
                added.append(SelfDrafted(start, new, hidden, rows[: len(new)]))
        self._inner.observe_drafts(added)
        if timed and draft_seconds is not None and verify_seconds is not None:
            self._inner_widths.record(width, load, Measurement(draft_seconds, verify_seconds, offers))
        return grown


def _tokens_left(request: Request) -> int:
    return request.max_length - len(request.tokens)
