"""A loaded model, from prompts to results. The Python API and the commands drive this."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from checkpoints_convert import Checkpoint, ModelConfig, add_streams, find_folder, open_checkpoint, read_config
from checkpoints_convert.streams import read_streams_config
from specstream_jax.engine.assembly import Parts, build_engine, plan_for_this_machine
from specstream_jax.engine.engine import Engine
from specstream_jax.engine.request import Request
from specstream_jax.interrupts import deferring_interrupt
from specstream_jax.options import Options
from specstream_jax.prompts import RequestMaker
from specstream_jax.results import Delta
from specstream_jax.runtime import explaining_memory
from specstream_jax.text import ChatTemplate, Tokenizer, check_draft_tokenizer, load_chat_template, load_tokenizer

Opener = Callable[..., Checkpoint]

_log = logging.getLogger("specstream")


class Models(NamedTuple):
    """Opened and checked, with no weights read yet."""

    target: Checkpoint
    draft: Checkpoint | None
    tokenizer: Tokenizer | None
    template: ChatTemplate | None


def open_models(options: Options, opener: Opener = open_checkpoint) -> Models:
    target, draft = opener(options.model, revision=options.revision, rope_scaling=options.rope_scaling), None
    tokenizer, template = load_text(options, target.folder)
    if options.speculative_streams:
        target = add_streams(target, options.speculative_streams, drafts=options.uses_streams)
    if options.uses_draft_model:
        draft = opener(options.draft_model, rope_scaling=options.rope_scaling)
        if tokenizer and (draft_tokenizer := load_tokenizer(draft.folder)):
            check_draft_tokenizer(tokenizer, draft_tokenizer)
    return Models(target, draft, tokenizer, template)


def read_configs(options: Options) -> tuple[ModelConfig, ModelConfig | None]:
    """The target's and the draft's, as `open_models` would find them, with no weights downloaded."""
    target, draft = read_config(find_folder(options.model, options.revision, weights=False), options.rope_scaling), None
    if options.speculative_streams and options.uses_streams:
        target = dataclasses.replace(target, streams=read_streams_config(options.speculative_streams))
    if options.draft_model and options.uses_draft_model:
        draft = read_config(find_folder(options.draft_model, weights=False), options.rope_scaling)
    return target, draft


class Pipeline:
    def __init__(self, options: Options, lends_drafts: bool = False) -> None:
        """Everything that can be refused is refused before any weights are loaded.

        With `lends_drafts`, the plan's `draft` is room in which this model can draft for remote targets.
        """
        target, draft, tokenizer, template = models = open_models(options)
        self.options, self.placement, parts = options, None, Parts()
        for name in options.idle_draft_options():
            _log.warning("%s has no effect while the draft's placement is %s.", name, options.placement)
        if options.placement != "inline":
            from specstream_jax.coexec.placement import place_draft

            self.placement = place_draft(options, models)
            options, draft, parts = self.placement.target_options, None, Parts(outside_drafter=self.placement.drafter)
        self.plan = plan_for_this_machine(
            options, target.config, target.config if lends_drafts else draft.config if draft else None
        )
        max_context = self.plan.target.model.max_context
        self.requests = RequestMaker(target, tokenizer, template, max_context, self.plan.longest_request)
        with explaining_memory():
            self._engine: Engine | None = build_engine(options, self.plan, target, draft, parts)
        self.lock = threading.RLock()  # callers on several threads take turns at running rounds for all
        self._abandoned: list[Request] = []

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ValueError("This LLM is closed. Make a new one.")
        return self._engine

    def run(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Yields each request as it ends, and draws new ones only as they are needed."""
        source, open_requests = iter(requests), list[Request]()
        try:
            while True:
                while len(open_requests) < 2 * self.options.max_num_seqs and (request := next(source, None)):
                    open_requests.append(request)
                    self._add(request)
                if not open_requests:
                    return
                self._step()
                for request in [request for request in open_requests if request.done]:
                    open_requests.remove(request)
                    yield request
        finally:
            self._abandon(open_requests)

    def stream(self, request: Request) -> Generator[Delta, None, None]:
        try:
            self._add(request)
            while True:
                with self.lock:
                    delta, done = request.take_delta(), request.done
                if delta:
                    yield delta
                if request.error:
                    raise request.error
                if done:
                    return
                self._step()
        finally:
            self._abandon([request])

    def close(self) -> None:
        with self.lock:
            if self._engine:
                self._engine.close()
            self._engine = None

    def _add(self, request: Request) -> None:
        with self.lock:
            self.engine.add(request)

    def _step(self) -> None:
        with self.lock, deferring_interrupt(), explaining_memory():
            self.engine.step()
            self._abandon([])

    def _abandon(self, requests: list[Request]) -> None:
        # The garbage collector may close a forgotten stream in the middle of a round, which then frees it at its end.
        self._abandoned += requests
        with self.lock:
            while self._abandoned and self._engine and not self._engine.stepping:
                self._engine.remove(self._abandoned.pop())


def load_text(options: Options, model_folder: Path) -> tuple[Tokenizer | None, ChatTemplate | None]:
    folder = find_folder(options.tokenizer, weights=False) if options.tokenizer else model_folder
    tokenizer = load_tokenizer(folder)
    if tokenizer is None and (options.tokenizer or options.chat_template):
        raise ValueError(f"{folder} holds no tokenizer. Set tokenizer to a hub name or a folder that has one.")
    return tokenizer, load_chat_template(folder, tokenizer, options.chat_template) if tokenizer else None
