"""A loaded model, from prompts to results. The Python API and the commands drive this."""

import functools
import gc
import logging
import threading
import traceback
from collections.abc import Callable, Generator, Hashable, Iterable

from specstream_jax.api.capacity import Capacity
from specstream_jax.api.interrupts import deferring_interrupt
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.api.tenancy import plan_with_room
from specstream_jax.api.tokenizer import ModelTokenizer
from specstream_jax.core.options import Options
from specstream_jax.core.progress import clear_progress
from specstream_jax.core.request import Request
from specstream_jax.core.results import Delta
from specstream_jax.engine.assembly import Parts, build_engine, plan_for_this_machine
from specstream_jax.engine.engine import Engine
from specstream_jax.engine.memory import Room, held_bytes
from specstream_jax.engine.opening import open_models
from specstream_jax.engine.runtime import explaining_memory, return_freed_memory
from specstream_jax.executor import ProgramSet

_log = logging.getLogger("specstream")


class LLMEngine:
    def __init__(
        self,
        options: Options,
        *,
        lends_drafts: bool = False,
        compiles_ahead: bool = False,
        program_set: ProgramSet | None = None,
        before_loading: Callable[[RequestMaker, Capacity], None] | None = None,
    ) -> None:
        """Everything that can be refused is refused before any weights are loaded.

        With `lends_drafts`, the plan's `draft` is room in which this model can draft for remote targets. If it
        `compiles_ahead`, a first call compiles what later ones may need too. `program_set` replaces the device's own.
        `before_loading` may refuse the caller's own input, by raising, once the limits are known.
        """
        self.options = options
        self.placement = None
        self._models = open_models(options)
        for name in options.idle_draft_options():
            _log.warning("%s has no effect while the draft's placement is %s.", name, options.placement)
        if options.placement != "inline":
            from specstream_jax.draft_worker.placement import place_draft

            self.placement = place_draft(options, self._models, program_set)
        self.lock = threading.RLock()  # callers on several threads take turns at running rounds for all
        self._abandoned: list[Request] = []
        self._lends_drafts = lends_drafts
        self._compiles_ahead = compiles_ahead
        self._program_set = program_set
        self._closed = False
        self._engine: Engine | None = self._load(before_loading)

    @property
    def engine(self) -> Engine:
        if self._closed:
            raise ValueError("This LLM is closed. Make a new one.")
        if self._engine is None:
            self._engine = self._load()
        return self._engine

    @property
    def requests(self) -> RequestMaker:
        """Its limits are those of the engine, which may have less room after it was unloaded."""
        if self._engine is None:
            with self.lock:
                _ = self.engine
        return self._maker

    @property
    def tokenizer(self) -> ModelTokenizer:
        """Needs no weights, so an engine that was unloaded stays so."""
        return ModelTokenizer(self._maker)

    @property
    def reuses_prefixes(self) -> bool:
        return self.options.prefix_cache and bool(self.plan.tiering.snapshots or not self.plan.target.state)

    def run(self, requests: Iterable[Request | None]) -> Generator[Request, None, None]:
        """Yields each request as it ends, and draws new ones only as they are needed.

        While some are open, None stands for one that has yet to arrive.
        """
        source = iter(requests)
        open_requests: list[Request] = []
        call = object()
        try:
            while True:
                while len(open_requests) < 2 * self.options.most_requests:
                    request = next(source, None)
                    if request is None:
                        call = object()  # what comes later comes by the clock
                        break
                    open_requests.append(request)
                    self._add(request, call)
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
            self._add(request, call=None)
            while True:
                with self.lock:
                    delta = request.take_delta()
                    done = request.done
                if delta:
                    yield delta
                if request.error:
                    raise request.error
                if done:
                    return
                self._step()
        finally:
            self._abandon([request])

    def warm_up(self) -> None:
        with self.lock:
            self.engine.warm_up.now()
            if not self.engine.busy:
                self._step()  # which reads or measures the cost table

    def reset_prefix_cache(self) -> None:
        with self.lock:
            unloaded = self._engine is None and not self._closed  # so it holds nothing
            if not unloaded and not self.engine.reset_prefix_cache():
                raise ValueError("The prefix cache cannot be reset while a request is open. Finish or close streams.")

    def idle_room(self) -> Room | None:
        engine = self._engine
        return Room(held_bytes(self.plan), engine.stats().host_kv_cached_bytes) if engine and not engine.busy else None

    def unload(self) -> None:
        """Gives back all memory until the next use, unless it is in use now."""
        if self.lock.acquire(blocking=False):
            try:
                if self.idle_room():
                    self._release()
            finally:
                self.lock.release()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._release()

    def _load(self, before_loading: Callable[[RequestMaker, Capacity], None] | None = None) -> Engine:
        target, draft, tokenizer, template = self._models
        options = self.options
        parts = Parts()
        if self.placement:
            options = self.placement.target_options
            draft = None
            parts = Parts(outside_drafter=self.placement.drafter)
        drafts = target if self._lends_drafts else draft
        configs = target.config, drafts.config if drafts else None
        self.plan = plan_with_room(lambda more: plan_for_this_machine(options, *configs, self._program_set, more))
        max_context = self.plan.target.model.max_context
        self._maker = RequestMaker(target, tokenizer, template, max_context, self.plan.longest_request)
        if before_loading:
            replan = functools.partial(
                plan_for_this_machine, target=configs[0], draft=configs[1], program_set=self._program_set
            )
            before_loading(self._maker, Capacity(options, self.plan, replan))
        with explaining_memory():
            try:
                return build_engine(options, self.plan, target, draft, parts)
            except BaseException as error:
                # A notebook keeps the traceback, and with it whatever was loaded so far.
                traceback.clear_frames(error.__traceback__)
                gc.collect()
                return_freed_memory()
                raise

    def _release(self) -> None:
        engine = self._engine
        self._engine = None
        if engine:
            engine.close()
            return_freed_memory()

    def _add(self, request: Request, call: Hashable) -> None:
        with self.lock:
            engine = self.engine
            if request.max_length > self._maker.max_model_len:
                raise ValueError("This LLM was unloaded, and now has too little room for the request. Close the other.")
            engine.add(request, call)
            if self._compiles_ahead:
                self._compile_ahead(engine)

    def _compile_ahead(self, engine: Engine) -> None:
        """Offloading's programs only once a call comes near to needing them, so that a longer question finds them."""
        scheduler = engine.scheduler
        lengths = sorted((request.max_length for request in (*scheduler.running, *scheduler.waiting)), reverse=True)
        at_once = [length + length // 4 for length in lengths[: self.options.most_requests]]
        with explaining_memory():
            engine.warm_up.now(offloading=scheduler.cache.may_offload(at_once))

    def _step(self) -> None:
        with self.lock, deferring_interrupt():
            self.engine.step()
            self._abandon([])

    def _abandon(self, requests: list[Request]) -> None:
        # The garbage collector may close a forgotten stream in the middle of a round, which then frees it at its end.
        self._abandoned += requests
        if requests:
            clear_progress()
        with self.lock:
            while self._abandoned and self._engine and not self._engine.stepping:
                self._engine.remove(self._abandoned.pop())
