"""Samples the next token at nodes of a proposal, for target and drafter alike."""

import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from pallas_kernels.runtime import Devices, Program, Spec
from specstream_jax.core.proposal import NO_TOKEN, Node
from specstream_jax.core.request import SampledToken
from specstream_jax.core.sampling_params import MAX_LOGPROBS
from specstream_jax.executor import sampling
from specstream_jax.executor.program_set import ProgramSet

Tile = Float[Array, "sampler_rows vocab"]
Children = dict[int, float]  # a node's likeliest next tokens with their chances, the best first

_FLOAT_SETTINGS = 4  # the leading ones
_ENTRIES_PER_ROW = 1024  # on average, in one call; more take further calls


class Role(enum.Enum):
    """Who samples."""

    TARGET = enum.auto()
    DRAFT = enum.auto()
    SELF_DRAFT = enum.auto()


class SamplingScript:
    """Sees every token once it is sampled. This one changes none; a benchmark's sets the rate of acceptance."""

    def sampled(self, role: Role, node: Node, token: SampledToken) -> SampledToken:
        return token

    def ranked(self, node: Node, children: Children) -> Children:
        return children


class SamplerPrograms(NamedTuple):
    greedy: Program
    draw: Program
    process: Program
    log_probabilities: Program
    rank: Program

    @property
    def for_target(self) -> list[Program]:
        return [self.greedy, self.draw, self.process, self.log_probabilities]


class Sampler:
    """Takes the logits of some nodes in tiles, of which the last may be padded. Both methods wait for the device."""

    def __init__(
        self, devices: Devices, vocab_size: int, program_set: ProgramSet, script: SamplingScript | None = None
    ) -> None:
        self.vocab_size = vocab_size
        self.programs = sampler_programs(devices, vocab_size, program_set.sampler_rows, program_set.search_bits)
        self._devices = devices
        self._rows = program_set.sampler_rows
        self._script = script or SamplingScript()

    def sample(self, tiles: Iterable[Tile], nodes: Sequence[Node], role: Role) -> list[SampledToken]:
        issued = [self._issue(tile, part, role) for tile, part in self._parts(tiles, nodes)]
        results = jax.device_get(issued)
        sampled = []
        for index, node in enumerate(nodes):
            part_index, row = divmod(index, self._rows)
            sampled.append(self._script.sampled(role, node, _read(node, row, *results[part_index])))
        return sampled

    def rank(self, tiles: Iterable[Tile], nodes: Sequence[Node]) -> list[Children]:
        issued = []
        for tile, part in self._parts(tiles, nodes):
            issued.append(self.programs.rank(self.processed(tile, part), self._settings(part)))
        results = jax.device_get(issued)
        ranked = []
        for index, node in enumerate(nodes):
            part_index, row = divmod(index, self._rows)
            tokens, chances = (part[row].tolist() for part in results[part_index])
            pairs = zip(tokens, chances, strict=True)
            children = {token: chance for token, chance in pairs if token >= 0 and chance > 0}
            ranked.append(self._script.ranked(node, children))
        return ranked

    def processed(self, logits: Tile, nodes: Sequence[Node]) -> Tile:
        """With what the requests' logits processors change at these nodes."""
        if not any(node.request.logits_processors for node in nodes):
            return logits
        rows = len(logits)
        entries = [np.zeros((0, 4), np.int32)]
        penalties = np.ones((rows, 3), np.float32)
        allowed = np.full((rows, -(-self.vocab_size // 8)), 255, np.uint8)
        for row, (request, path) in enumerate(nodes):
            params = request.params
            penalties[row] = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            known = [token for token in path if token != NO_TOKEN]
            for processor in request.logits_processors:
                edit = processor.edit(request.tokens, known)
                if edit.entries is not None:
                    entries.append(np.insert(edit.entries, 0, row, axis=1))
                if edit.allowed is not None and len(known) == len(path):
                    allowed[row] &= np.packbits(edit.allowed)

        table = np.concatenate(entries)
        call_size = rows * _ENTRIES_PER_ROW
        calls = max(1, -(-len(table) // call_size))
        padded = np.full((calls * call_size, 4), rows, np.int32)
        padded[: len(table)] = table
        parts, *common = self._devices.upload((np.split(padded, calls), penalties, allowed))
        for part in parts:
            logits = self.programs.process(logits, part, *common)
        return logits

    def _parts(self, tiles: Iterable[Tile], nodes: Sequence[Node]) -> Iterator[tuple[Tile, Sequence[Node]]]:
        for first, tile in zip(range(0, len(nodes), self._rows), tiles, strict=False):
            yield tile, nodes[first : first + self._rows]

    def _issue(self, raw: Tile, nodes: Sequence[Node], role: Role) -> tuple[Array, Any]:
        logits = self.processed(raw, nodes)
        if any(node.request.params.temperature for node in nodes):
            tokens = self.programs.draw(logits, self._settings(nodes))
        else:
            tokens = self.programs.greedy(logits)
        counts = [node.request.params.logprobs for node in nodes if node.request.params.logprobs is not None]
        if role is not Role.TARGET or not counts:
            return tokens, None
        return tokens, self.programs.log_probabilities(raw, tokens, self._devices.upload(np.int32(max(counts))))

    def _settings(self, nodes: Sequence[Node]) -> UInt32[Array, "sampler_rows settings"]:
        """Floats travel as their bits, so that there is one upload."""
        table = np.zeros((self._rows, len(sampling.Settings._fields)), np.uint32)
        floats = table.view(np.float32)
        for row, (request, path) in enumerate(nodes):
            params: Any = request.params
            top_k = params.top_k if params.top_k > 0 else math.inf
            top_p = params.top_p if params.top_p < 1 else math.inf
            seed_high, seed_low = divmod(params.seed % 2**64, 2**32)
            floats[row, :_FLOAT_SETTINGS] = params.temperature, top_k, top_p, params.min_p
            table[row, _FLOAT_SETTINGS:] = seed_low, seed_high, len(request.tokens) + len(path)
        return self._devices.upload(table)


def _read(node: Node, row: int, tokens: np.ndarray, logprobs: Any) -> SampledToken:
    count = node.request.params.logprobs
    if logprobs is None or count is None:
        return SampledToken(int(tokens[row]))
    own, ids, top = (part[row].tolist() for part in logprobs)
    return SampledToken(int(tokens[row]), own, list(zip(ids[:count], top[:count], strict=True)))


@functools.cache
def sampler_programs(devices: Devices, vocab_size: int, rows: int, search_bits: int) -> SamplerPrograms:
    def with_settings(function: Callable[..., Any]) -> Callable[[Tile, Array], Any]:
        def run(logits: Tile, table: UInt32[Array, "sampler_rows settings"]) -> Any:
            columns = jnp.split(table, table.shape[1], 1)
            floats = [lax.bitcast_convert_type(column, jnp.float32) for column in columns[:_FLOAT_SETTINGS]]
            return function(logits, sampling.Settings(*floats, *columns[_FLOAT_SETTINGS:]), search_bits)

        return run

    def spec(dtype: Any, *columns: int) -> Spec:
        return devices.spec((rows, *columns), dtype)

    logits = spec(jnp.float32, vocab_size)
    tokens = spec(jnp.int32)
    settings = spec(jnp.uint32, len(sampling.Settings._fields))
    entries = devices.spec((rows * _ENTRIES_PER_ROW, 4), jnp.int32)
    edits = (entries, spec(jnp.float32, 3), spec(jnp.uint8, -(-vocab_size // 8)))
    count = devices.spec((), jnp.int32)
    top = (spec(jnp.float32), spec(jnp.int32, MAX_LOGPROBS), spec(jnp.float32, MAX_LOGPROBS))
    ranked = (spec(jnp.int32, sampling.BRANCHES), spec(jnp.float32, sampling.BRANCHES))
    return SamplerPrograms(
        Program("greedy sampling", devices, sampling.greedy, (logits,), tokens),
        Program("sampling", devices, with_settings(sampling.draw), (logits, settings), tokens),
        Program("penalties", devices, sampling.process, (logits, *edits), logits),
        Program("logprobs", devices, sampling.log_probabilities, (logits, tokens, count), top),
        Program("ranking", devices, with_settings(sampling.rank), (logits, settings), ranked),
    )
