"""Picks the next token at nodes of a proposal, for target and drafter alike."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from pallas_kernels.runtime import Devices, Program
from specstream_jax.core.request import Request, SampledToken
from specstream_jax.core.sampling_params import MAX_LOGPROBS
from specstream_jax.executor import sampling

Logits = Iterator[Float[Array, "tile vocab"]]

_FLOAT_SETTINGS = 4  # the leading ones
_ENTRIES_PER_ROW = 1024  # on average, in one call; more take further calls


class Node(NamedTuple):
    request: Request
    path: Sequence[int] = ()  # proposed tokens from the request's last one to this node; NO_TOKEN where not known

    @property
    def token(self) -> int:
        return (self.path or self.request.tokens)[-1]


class SamplerPrograms(NamedTuple):
    adjust: Program
    pick: Program
    rank: Program
    log_probabilities: Program

    @property
    def for_target(self) -> list[Program]:
        return [self.adjust, self.pick, self.log_probabilities]


class Sampler:
    def __init__(self, devices: Devices, vocab_size: int) -> None:
        self.devices, self.vocab_size = devices, vocab_size

    def programs(self, tile: int) -> SamplerPrograms:
        return _programs(self.devices, self.vocab_size, tile)

    def pick(self, logits: Logits, nodes: Sequence[Node], with_logprobs: bool = True) -> list[SampledToken]:
        """This is where the host waits for the device."""
        pending = [(part, self._issue(tile, part, with_logprobs)) for tile, part in _tiles(logits, nodes)]
        return [pick for part, results in pending for pick in _read(part, *jax.device_get(results))]

    def rank(self, logits: Logits, nodes: Sequence[Node]) -> list[dict[int, float]]:
        """For each node, its likeliest children with their chances, the best first."""
        pending = [self.programs(len(tile)).rank(*self._inputs(tile, part)) for tile, part in _tiles(logits, nodes)]
        rows = (row for result in jax.device_get(pending) for row in zip(*map(np.ndarray.tolist, result), strict=True))
        return [
            {token: chance for token, chance in zip(*row, strict=True) if token >= 0 and chance > 0}
            for row in itertools.islice(rows, len(nodes))
        ]

    def _inputs(self, raw: Array, nodes: Sequence[Node]) -> tuple[Array, Array]:
        logits = self._adjust(raw, nodes) if any(node.request.logits_processors for node in nodes) else raw
        return logits, self.devices.upload(_settings(nodes, len(raw)))

    def _issue(self, raw: Array, nodes: Sequence[Node], with_logprobs: bool) -> tuple[Array, Any]:
        programs, upload = self.programs(len(raw)), self.devices.upload
        tokens = programs.pick(*self._inputs(raw, nodes))
        counts = [node.request.params.logprobs for node in nodes if node.request.params.logprobs is not None]
        if not (counts and with_logprobs):
            return tokens, None
        return tokens, programs.log_probabilities(raw, tokens, upload(np.int32(max(counts))))

    def _adjust(self, logits: Array, nodes: Sequence[Node]) -> Array:
        tile, entries = len(logits), [np.zeros((0, 4), np.int32)]
        penalties, allowed = np.ones((tile, 3), np.float32), np.full((tile, -(-self.vocab_size // 8)), 255, np.uint8)
        for row, (request, path) in enumerate(nodes):
            params = request.params
            penalties[row] = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            known = [token for token in path if token != sampling.NO_TOKEN]
            for change in (adjustment.change(request.tokens, known) for adjustment in request.logits_processors):
                if change.entries is not None:
                    entries.append(np.insert(change.entries, 0, row, axis=1))
                if change.allowed is not None and len(known) == len(path):
                    allowed[row] &= np.packbits(change.allowed)
        table, size = np.concatenate(entries), tile * _ENTRIES_PER_ROW
        padded = np.full((max(1, -(-len(table) // size)) * size, 4), tile, np.int32)
        padded[: len(table)] = table
        parts, *common = self.devices.upload((list(padded.reshape(-1, size, 4)), penalties, allowed))
        for part in parts:
            logits = self.programs(tile).adjust(logits, part, *common)
        return logits


def _tiles(logits: Logits, nodes: Sequence[Node]) -> Iterator[tuple[Array, Sequence[Node]]]:
    for index, tile in enumerate(logits):
        yield tile, nodes[index * len(tile) : (index + 1) * len(tile)]


def _settings(nodes: Sequence[Node], tile: int) -> UInt32[np.ndarray, "tile settings"]:
    """Floats travel as their bits, so that there is one upload."""
    floats, integers = [], []
    for request, path in nodes:
        params: Any = request.params
        top_k, top_p = params.top_k if params.top_k > 0 else math.inf, params.top_p if params.top_p < 1 else math.inf
        floats.append((params.temperature, top_k, top_p, params.min_p))
        integers.append((params.seed % 2**32, params.seed % 2**64 >> 32, len(request.tokens) + len(path)))
    table = np.zeros((tile, len(sampling.Settings._fields)), np.uint32)
    table[: len(nodes)] = np.hstack([np.array(floats, np.float32).view(np.uint32), np.array(integers, np.uint32)])
    return table


def _read(nodes: Sequence[Node], tokens: np.ndarray, logprobs: Any) -> Iterator[SampledToken]:
    for row, (node, token) in enumerate(zip(nodes, tokens.tolist(), strict=False)):
        count = node.request.params.logprobs
        if logprobs is None or count is None:
            yield SampledToken(token)
        else:
            own, ids, top = (part[row].tolist() for part in logprobs)
            yield SampledToken(token, own, list(zip(ids[:count], top[:count], strict=True)))


@functools.cache
def _programs(devices: Devices, vocab_size: int, tile: int) -> SamplerPrograms:
    def choose(how: Any, logits: Array, table: UInt32[Array, "tile settings"]) -> Any:
        columns = jnp.split(table, table.shape[1], 1)
        floats = [lax.bitcast_convert_type(column, jnp.float32) for column in columns[:_FLOAT_SETTINGS]]
        # A GPU pays for each step of the search, and a CPU for each comparison.
        search_bits = 4 if devices.platform == "gpu" else 1
        return how(logits, sampling.Settings(*floats, *columns[_FLOAT_SETTINGS:]), search_bits)

    def spec(dtype: Any, *columns: int) -> Any:
        return devices.spec((tile, *columns), dtype)

    logits, tokens = spec(jnp.float32, vocab_size), spec(jnp.int32)
    entries = devices.spec((tile * _ENTRIES_PER_ROW, 4), jnp.int32)
    logits_processors = (logits, entries, spec(jnp.float32, 3), spec(jnp.uint8, -(-vocab_size // 8)))
    top = (spec(jnp.float32), spec(jnp.int32, MAX_LOGPROBS), spec(jnp.float32, MAX_LOGPROBS))
    settings, count = spec(jnp.uint32, len(sampling.Settings._fields)), devices.spec((), jnp.int32)
    ranked = (spec(jnp.int32, sampling.BRANCHES), spec(jnp.float32, sampling.BRANCHES))
    pick, rank = (functools.partial(choose, how) for how in (sampling.pick, sampling.rank))
    return SamplerPrograms(
        Program(f"penalties for {tile} rows", devices, sampling.adjust, logits_processors, logits),
        Program(f"sampling for {tile} rows", devices, pick, (logits, settings), tokens),
        Program(f"ranking for {tile} rows", devices, rank, (logits, settings), ranked),
        Program(f"logprobs for {tile} rows", devices, sampling.log_probabilities, (logits, tokens, count), top),
    )
