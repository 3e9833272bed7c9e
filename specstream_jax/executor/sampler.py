"""Samples the next token at nodes of a proposal, for target and drafter alike."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.runtime import Devices, zeros
from specstream_jax.core.proposal import Node
from specstream_jax.core.request import SampledToken
from specstream_jax.executor.logits_edits import LogitsEditor
from specstream_jax.executor.program_set import ProgramSet
from specstream_jax.executor.sampler_programs import FIELDS, FLOAT_FIELDS, sampled_spec, sampler_programs

Tile = Float[Array, "sampler_rows vocab"]
Children = dict[int, float]  # a node's likeliest next tokens with their chances, the best first


class Role(enum.Enum):
    """Who samples."""

    TARGET = enum.auto()
    DRAFT = enum.auto()
    SELF_DRAFT = enum.auto()


class SamplingScript:
    """A benchmark's tokens in place of the model's, which sets the rate of acceptance."""

    def token(self, role: Role, node: Node) -> int:
        """It may not depend on the tokens of the node's path, which can still be on the device."""
        raise NotImplementedError

    def ranked(self, node: Node, children: Children) -> Children:
        raise NotImplementedError


class Sampled(NamedTuple):
    """Tokens on the device, where a later pass can take them from: one for each node, in order."""

    tokens: Int[Array, "capacity"]
    nodes: Sequence[Node] = ()
    logprobs: Sequence[tuple[range, Any]] = ()  # of the tiles in which they are wanted

    def read(self, beside: Any = None) -> tuple[list[SampledToken], Any]:
        """Waits for the device, once. Also gives the values of the arrays `beside` it."""
        tokens, logprobs, values = jax.device_get((self.tokens, [arrays for _, arrays in self.logprobs], beside))
        sampled = list(map(SampledToken, tokens[: len(self.nodes)].tolist()))
        for (indices, _), arrays in zip(self.logprobs, logprobs, strict=True):
            for index, own, ids, top in zip(indices, *(part.tolist() for part in arrays), strict=False):
                if (count := self.nodes[index].request.params.logprobs) is not None:
                    sampled[index] = SampledToken(sampled[index].token, own, list(zip(ids, top[:count], strict=False)))
        return sampled, values


class Sampler:
    """Takes the logits of some nodes in tiles, of which the last may be padded."""

    def __init__(
        self, devices: Devices, vocab_size: int, program_set: ProgramSet, script: SamplingScript | None = None
    ) -> None:
        self._programs = sampler_programs(devices, vocab_size, program_set)
        self._devices = devices
        self._rows = program_set.sampler_rows
        self._script = script
        self._editor = LogitsEditor(devices, vocab_size, self._rows, self._programs.process)
        self._number = functools.cache(functools.partial(_number, devices))
        self.nothing = Sampled(zeros(sampled_spec(devices, program_set)))
        self._all_greedy = devices.upload(self._blank_settings())

    def sample(self, tiles: Iterable[Tile], nodes: Sequence[Node], role: Role, after: Sampled | None = None) -> Sampled:
        """Waits for nothing. The tokens follow those that it comes `after`."""
        tokens, earlier, _ = after or self.nothing
        draws = [bool(node.request.params.temperature) for node in nodes]
        settings = self._settings(nodes, len(earlier), role) if self._script or any(draws) else self._all_greedy
        logprobs = []
        for first, raw, part in self._parts(tiles, nodes):
            indices = range(len(earlier) + first, len(earlier) + first + len(part))
            offset = self._number(indices.start)
            choose = self._programs.draw if any(draws[first : first + self._rows]) else self._programs.greedy
            tokens = choose(self._editor.edited(raw, part), settings, offset, tokens)
            counts = [count for node in part if (count := node.request.params.logprobs) is not None]
            if counts and role is Role.TARGET:
                arrays = self._programs.log_probabilities(raw, tokens, offset, self._number(max(counts)))
                logprobs.append((indices, arrays))
        return Sampled(tokens, [*earlier, *nodes], logprobs)

    def rank(self, tiles: Iterable[Tile], nodes: Sequence[Node]) -> list[Children]:
        """Waits for the device."""
        settings = self._settings(nodes, 0, Role.DRAFT)
        issued = []
        for first, tile, part in self._parts(tiles, nodes):
            issued.append(self._programs.rank(self._editor.edited(tile, part), settings, self._number(first)))
        results = jax.device_get(issued)
        ranked = []
        for index, node in enumerate(nodes):
            part_index, row = divmod(index, self._rows)
            tokens, chances = (part[row].tolist() for part in results[part_index])
            pairs = zip(tokens, chances, strict=True)
            children = {token: chance for token, chance in pairs if token >= 0 and chance > 0}
            ranked.append(self._script.ranked(node, children) if self._script else children)
        return ranked

    def _parts(self, tiles: Iterable[Tile], nodes: Sequence[Node]) -> Iterator[tuple[int, Tile, Sequence[Node]]]:
        for first, tile in zip(range(0, len(nodes), self._rows), tiles, strict=False):
            yield first, tile, nodes[first : first + self._rows]

    def _blank_settings(self) -> UInt32[np.ndarray, "capacity fields"]:
        return np.zeros((len(self.nothing.tokens), FIELDS), np.uint32)

    def _settings(self, nodes: Sequence[Node], first: int, role: Role) -> UInt32[Array, "capacity fields"]:
        """Floats travel as their bits, so that there is one upload."""
        floats: list[float] = []
        integers: list[int] = []
        for node in nodes:
            params: Any = node.request.params
            top_k = params.top_k if params.top_k > 0 else math.inf
            top_p = params.top_p if params.top_p < 1 else math.inf
            floats += params.temperature, top_k, top_p, params.min_p
            seed_high, seed_low = divmod(params.seed % 2**64, 2**32)
            scripted = self._script.token(role, node) + 1 if self._script else 0
            integers += seed_low, seed_high, len(node.request.tokens) + len(node.path), scripted
        table = self._blank_settings()
        rows = table[first : first + len(nodes)]
        rows[:, :FLOAT_FIELDS] = np.array(floats, np.float32).view(np.uint32).reshape(len(nodes), -1)
        rows[:, FLOAT_FIELDS:] = np.array(integers, np.uint32).reshape(len(nodes), -1)
        return self._devices.upload(table)


def _number(devices: Devices, value: int) -> Int[Array, ""]:
    return devices.upload(np.int32(value))
