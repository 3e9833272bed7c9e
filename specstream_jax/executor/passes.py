"""A forward pass, as an object that is advanced one program at a time. Nothing in it waits for the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxtyping import Array, Float

from offload import KVStore, Staging
from specstream_jax.executor.metadata import Transfer
from specstream_jax.executor.programs import Attention, PassPrograms
from specstream_jax.models import Weights

Copy = tuple[list[Array], list[Array]]  # chunks in host memory, and the slots that they go to
Carrier = Callable[[Copy], list[Array]]  # issues a program of its own that also makes a copy, and gives the slots

NO_COPY: Copy = ([], [])


@dataclass
class Pass:
    programs: PassPrograms
    weights: Weights
    store: KVStore
    plan: Array
    layers: range
    hidden: Float[Array, "rows hidden"]  # the result, once the pass is over
    markers: list[Any] = field(default_factory=list, init=False)  # each is ready once the device has ended a stage

    def __post_init__(self) -> None:
        self._steps, self._stages_done = self._run(), 0

    @property
    def stages(self) -> int:
        return len(self.layers)

    def stages_done(self) -> int:
        """By the device, which may be far behind what has been issued."""
        while self._stages_done < len(self.markers) and self.markers[self._stages_done].is_ready():
            self._stages_done += 1
        return self._stages_done

    def advance(self) -> bool:
        """Issues the next program. False once there is none left."""
        return next(self._steps, False) is None

    def finish(self) -> Float[Array, "rows hidden"]:
        while self.advance():
            pass
        return self.hidden

    def hand_over(self, carrier: Carrier) -> bool:
        """Advances until the carrier has made one of this pass's copies. False if none is left for it.

        A device runs one program at a time, and each waits for its own copies. So other work overlaps with a transfer
        only from inside the same program.
        """
        return False

    def _run(self) -> Iterator[None]:
        raise NotImplementedError


@dataclass
class ResidentPass(Pass):
    layers_per_program: int

    @property
    def stages(self) -> int:
        return -(-len(self.layers) // self.layers_per_program)

    def _run(self) -> Iterator[None]:
        count = min(self.layers_per_program, len(self.layers))
        program, store = self.programs.resident(count), self.store
        for first in self.layers[::count]:
            part = slice(first, first + count)
            self.hidden, store.frontier[part] = program(
                self.weights.layers[part], self.hidden, store.frontier[part], store.pool[part], self.plan
            )
            self.markers.append(self.hidden)
            yield


@dataclass
class CoarsePass(Pass):
    """Reads the 4-bit copies in place of the offloaded history, and so moves nothing of its own."""

    coarse_plan: Array
    beside: Pass | None = None  # whose copies its layers carry

    def _run(self) -> Iterator[None]:
        for layer in self.layers:
            run = partial(self._layer, layer)
            if not (self.beside and self.beside.hand_over(run)):
                run(NO_COPY)
            self.markers.append(self.hidden)
            yield

    def _layer(self, layer: int, copy: Copy) -> list[Array]:
        store, program = self.store, self.programs.coarse(len(copy[0]))
        inputs = (self.weights.layers[layer], self.hidden, store.pool[layer], self.plan, self.coarse_plan)
        filled, self.hidden, store.frontier[layer] = program(*copy, store.frontier[layer], inputs)
        return filled


@dataclass
class StreamedPass(Pass):
    """Every program but the first and last copies one transfer batch while it computes on the one before."""

    staging: Staging
    transfers: Sequence[Transfer]
    _carrier: Carrier | None = field(default=None, init=False)

    def hand_over(self, carrier: Carrier) -> bool:
        if (self.staging.slots, False) not in (transfer.form for transfer in self.transfers[1:]):
            return False
        self._carrier = carrier
        while self._carrier is not None and self.advance():
            pass
        taken, self._carrier = self._carrier is None, None
        return taken

    def _run(self) -> Iterator[None]:
        programs, staging, first = self.programs, self.staging, self.transfers[0]
        steps = [programs.step(*ahead.form) for ahead in self.transfers[1:]]
        staging.swap(programs.fetch(*first.form)(*staging.issue(first.chunks, self.layers[0])))
        attention = self._begin(self.layers[0])
        for layer in self.layers:
            for step, current, ahead in zip(steps, self.transfers, self.transfers[1:], strict=False):
                yield
                copy, buffer = staging.issue(ahead.chunks, layer), staging.current
                if self._carrier and ahead.form == (staging.slots, False):
                    carrier, self._carrier = self._carrier, None
                    staging.swap(carrier(copy))
                    _, attention = programs.step(0)(*NO_COPY, attention, buffer, current.work)
                else:
                    filled, attention = step(*copy, attention, buffer, current.work)
                    staging.swap(filled)
            yield
            if layer + 1 in self.layers:
                copy = staging.issue(first.chunks, layer + 1)
                filled, attention = self._turn(layer, attention, staging.current, copy)
                staging.swap(filled)
            else:
                self._finish(layer, attention, staging.current)

    def _begin(self, layer: int) -> Attention:
        attention, self.store.frontier[layer] = self.programs.begin()(
            self.weights.layers[layer], self.hidden, self.store.frontier[layer], self.store.pool[layer], self.plan
        )
        return attention

    def _turn(self, layer: int, attention: Attention, last: list[Array], copy: Copy) -> tuple[list[Array], Attention]:
        """Folds the layer's last transfer batch, ends the layer and begins the next, with `copy` in flight."""
        store, weights, following = self.store, self.weights.layers, layer + 1
        ending = (weights[layer], self.hidden, attention, last, self.transfers[-1].work)
        beginning = (weights[following], store.pool[following], self.plan)
        turn = self.programs.turn(len(copy[0]), self.transfers[0].chunks[0].raw)
        filled, self.hidden, attention, store.frontier[following], marker = turn(
            *copy, store.frontier[following], ending, beginning
        )
        self.markers.append(marker)
        return filled, attention

    def _finish(self, layer: int, attention: Attention, last: list[Array]) -> None:
        work = self.transfers[-1].work
        self.hidden = self.programs.finish()(self.weights.layers[layer], self.hidden, attention, last, work)
        self.markers.append(self.hidden)
