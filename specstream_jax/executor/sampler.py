"""Samples the next token at nodes of a proposal, for target and drafter alike."""

import enum
import math
import struct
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
from specstream_jax.executor.sampler_programs import FIELDS, sampled_spec, sampler_programs

Tile = Float[Array, "sampler_rows vocab"]
Children = dict[int, float]  # a node's likeliest next tokens with their chances, the best first

_OF_REQUEST = struct.Struct("<4fQ")  # the leading settings, in the order of `sampling.Settings`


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
        self._rows = program_set.sampler_rows
        self._script = script
        self._editor = LogitsEditor(devices, vocab_size, self._rows, self._programs.process)
        self.nothing = Sampled(zeros(sampled_spec(devices, program_set)))

    def sample(self, tiles: Iterable[Tile], nodes: Sequence[Node], role: Role, after: Sampled | None = None) -> Sampled:
        """Waits for nothing. The tokens follow those that it comes `after`."""
        tokens, earlier, _ = after or self.nothing
        requests = {node.request for node in nodes}
        edits = any(request.logits_processors for request in requests)
        reports = role is Role.TARGET and any(request.params.logprobs is not None for request in requests)
        logprobs = []
        for first, raw, part, settings in self._parts(tiles, nodes, role):
            indices = range(len(earlier) + first, len(earlier) + first + len(part))
            offset = np.int32(indices.start)
            choose = self._programs.draw if settings[:, 0].any() else self._programs.greedy
            tokens = choose(self._editor.edited(raw, part) if edits else raw, settings, offset, tokens)
            if reports and (counts := [count for node in part if (count := node.request.params.logprobs) is not None]):
                logprobs.append((indices, self._programs.log_probabilities(raw, tokens, offset, np.int32(max(counts)))))
        return Sampled(tokens, [*earlier, *nodes], logprobs)

    def rank(self, tiles: Iterable[Tile], nodes: Sequence[Node]) -> list[Children]:
        """Waits for the device."""
        issued = []
        for _, tile, part, settings in self._parts(tiles, nodes, Role.DRAFT):
            issued.append(self._programs.rank(self._editor.edited(tile, part), settings))
        results = jax.device_get(issued)
        ranked = []
        for index, node in enumerate(nodes):
            part_index, row = divmod(index, self._rows)
            tokens, chances = (part[row].tolist() for part in results[part_index])
            pairs = zip(tokens, chances, strict=True)
            children = {token: chance for token, chance in pairs if token >= 0 and chance > 0}
            ranked.append(self._script.ranked(node, children) if self._script else children)
        return ranked

    def _parts(
        self, tiles: Iterable[Tile], nodes: Sequence[Node], role: Role
    ) -> Iterator[tuple[int, Tile, Sequence[Node], UInt32[np.ndarray, "sampler_rows fields"]]]:
        """For each tile, the index of its first node, itself, its nodes and their settings. Floats are their bits."""
        packed = {request: _packed(request.params) for request in {node.request for node in nodes}}
        table = np.zeros((len(nodes) + self._rows, FIELDS), np.uint32)
        rows = table[: len(nodes)]
        joined = b"".join([packed[node.request] for node in nodes])
        rows[:, :-2] = np.frombuffer(joined, "<u4").reshape(len(nodes), -1)
        rows[:, -2] = [len(request.tokens) + len(path) for request, path in nodes]
        if self._script:
            rows[:, -1] = [self._script.token(role, node) + 1 for node in nodes]
        for first, tile in zip(range(0, len(nodes), self._rows), tiles, strict=False):
            yield first, tile, nodes[first : first + self._rows], table[first : first + self._rows]


def _packed(params: Any) -> bytes:
    """`params` has every field resolved."""
    top_k = params.top_k if params.top_k > 0 else math.inf
    top_p = params.top_p if params.top_p < 1 else math.inf
    return _OF_REQUEST.pack(params.temperature, top_k, top_p, params.min_p, params.seed % 2**64)
