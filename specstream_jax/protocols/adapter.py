"""What an API provides."""

import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from specstream_jax.core.results import Delta
from specstream_jax.protocols.dialect import Dialect
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.generation import Generation, Step
from specstream_jax.protocols.json_text import Json, encode_in_pieces


class Adapter(abc.ABC):
    """One call. A subclass is made of a body, a RequestMaker and the model's name, quickly and without tokenising."""

    DIALECT: ClassVar[Dialect] = Dialect()

    def __init__(self, generation: Generation, stream: bool, constrained: bool) -> None:
        self.generation = generation
        self.stream = stream
        self.constrained = constrained  # it has a grammar to compile

    @abc.abstractmethod
    def prepare(self) -> None:
        """Adds the prompts to the generation. It belongs on a thread."""

    @abc.abstractmethod
    def whole(self, steps: Iterator[Step]) -> Json:
        """The reply to a call without a stream. There is one step for each choice, in order."""

    @abc.abstractmethod
    def events(self, step: Step) -> Iterable[Json]:
        """None if a stream has nothing to show yet."""

    def opening_events(self) -> Iterable[Json]:
        """They are sent before the prefill."""
        return ()

    def closing_events(self) -> Iterable[Json]:
        return ()

    def failure_events(self, error: ApiError) -> Iterable[Json]:
        """They take the place of the closing events."""
        return [self.DIALECT.error_event(error)]

    def keep_alive(self) -> bytes:
        return self.DIALECT.keep_alive

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Whether an error of `prepare` is sent as a stream that opens and fails, rather than with its status."""
        return False

    def answer(self, deltas: Mapping[int, Delta]) -> list[bytes]:
        """The whole reply's JSON, in pieces, from each choice's whole output."""
        return list(encode_in_pieces(self.whole(self._steps(deltas))))

    def answer_size(self) -> int:
        """Roughly, in bytes."""
        size = 0
        for request in self.generation.requests:
            logprobs = request.params.logprobs
            size += request.output_length * (8 if logprobs is None else 64 * (1 + logprobs))
        return size

    def _steps(self, deltas: Mapping[int, Delta]) -> Iterator[Step]:
        for choice in range(self.generation.choices):
            self.generation.check_wanted()
            yield self.generation.read(choice, deltas[choice])
