"""The rule token by token in float64, and random tokens to hold a backend against it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pallas_kernels.delta_net.contract import Memory, Sizes, memory_shapes
from pallas_kernels.delta_net.planning import Segments
from pallas_kernels.work_list import tree_intervals


class Inputs(NamedTuple):
    """Of some tokens, or of one without the first axis."""

    mixed: Float[np.ndarray, "tokens channels"]
    log_decay: Float[np.ndarray, "tokens value_heads"]
    beta: Float[np.ndarray, "tokens value_heads"]


class Past(NamedTuple):
    """What a slot holds."""

    state: Float[np.ndarray, "value_heads key_dim value_dim"]
    window: Float[np.ndarray, "taps-1 channels"]


class Tree(NamedTuple):
    """One request's part of a pass."""

    slot: int
    parents: Sequence[int]
    first_row: int = 0
    computed: int = 0
    fresh: bool = False
    writes: bool = False


def segments_of(trees: Sequence[Tree]) -> Segments:
    slots, parents, first_rows, computed, fresh, writes = zip(*trees, strict=True)
    enter, leave = zip(*map(tree_intervals, parents), strict=True)
    columns = map(np.array, (slots, fresh, writes, list(map(len, parents)), computed, first_rows))
    return Segments(*columns, *map(np.concatenate, (parents, enter, leave)))  # type: ignore[arg-type,call-arg]


def random_inputs(sizes: Sizes, tokens: int, random: np.random.Generator) -> Inputs:
    """Each head forgets at its own pace, from within a token to hardly at all."""
    gates = (tokens, sizes.value_heads)
    mixed = random.normal(size=(tokens, sizes.channels)).astype(sizes.dtype)
    log_decay = -np.geomspace(1e-3, 3, sizes.value_heads) * random.exponential(size=gates)
    return Inputs(*(each.astype(np.float32) for each in (mixed, log_decay, random.uniform(size=gates))))


def random_memory(sizes: Sizes, slots: int, rows: int, random: np.random.Generator) -> Memory:
    """Every bit of its frontier is set, which is NaN."""
    state, window, *frontier = memory_shapes(sizes, slots, rows)
    return Memory(
        random.normal(size=state.shape).astype(np.float32),
        random.normal(size=window.shape).astype(sizes.dtype).view(window.dtype),
        *(np.full(each.shape, -1, f"int{8 * each.dtype.itemsize}").view(each.dtype) for each in frontier),
    )


def past_in(sizes: Sizes, memory: Memory, slot: int) -> Past:
    return Past(np.array(memory.state[slot]), np.array(memory.window[slot]).view(sizes.dtype))


def follow(
    sizes: Sizes, convolution: Float[np.ndarray, "taps channels"], past: Past, inputs: Inputs, parents: Sequence[int]
) -> tuple[Float[np.ndarray, "tokens value_heads value_dim"], list[Past]]:
    """Each node's output, and what the slot would hold after it."""
    outputs = []
    pasts: list[Past] = []
    for parent, *token in zip(parents, *inputs, strict=True):
        output, after = _step(sizes, convolution, past if parent < 0 else pasts[parent], Inputs(*token))
        outputs.append(output)
        pasts.append(after)
    return np.array(outputs), pasts


def _step(sizes: Sizes, convolution: np.ndarray, past: Past, token: Inputs) -> tuple[np.ndarray, Past]:
    taps = np.concatenate([past.window.astype(np.float64), token.mixed[None]])
    convolved = (convolution * taps).sum(0)
    convolved /= 1 + np.exp(-convolved)
    key_channels = sizes.key_heads * sizes.key_dim
    query, key, value = np.split(convolved, [key_channels, 2 * key_channels])
    query = _unit_heads(sizes, query) / np.sqrt(sizes.key_dim)
    key = _unit_heads(sizes, key)

    state = np.exp(token.log_decay.astype(np.float64))[:, None, None] * past.state
    update = token.beta[:, None] * (value.reshape(sizes.value_heads, -1) - np.einsum("hk,hkv->hv", key, state))
    state += key[:, :, None] * update[:, None]
    return np.einsum("hk,hkv->hv", query, state), Past(state, taps[1:])


def _unit_heads(sizes: Sizes, channels: np.ndarray) -> Float[np.ndarray, "value_heads key_dim"]:
    heads = channels.reshape(sizes.key_heads, -1).repeat(sizes.value_heads // sizes.key_heads, 0)
    return heads / np.sqrt(np.square(heads).sum(1, keepdims=True) + 1e-6)
