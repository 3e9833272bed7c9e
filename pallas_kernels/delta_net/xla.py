"""The recurrence as plain XLA loops, which take the lines in turn, and all heads of a block at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.delta_net import closed_form
from pallas_kernels.delta_net.closed_form import Block, Products, Recalled, Steps
from pallas_kernels.delta_net.contract import BLOCK_ROWS, Accepted, DeltaWork, Line, Lines, Memory, Tokens, lines_in_use

States = Float[Array, "value_heads key_dim value_dim"]
Rows = Int[Array, "block"]
Carry = tuple[Array, Array, Array]

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
# Over the heads, which share a mask.
_nothing_recalled = jax.vmap(closed_form.nothing_recalled, (0, None))
_recall = jax.vmap(functools.partial(closed_form.recall, _dot), (0, 0, 0, None))
_solve = jax.vmap(functools.partial(closed_form.solve, _dot), (0, 0, 0, 0, None))
_advance = jax.vmap(functools.partial(closed_form.advance, _dot))


def delta_rule(memory: Memory, tokens: Tokens, work: DeltaWork, runs: bool) -> tuple[Array, Memory]:
    """Runs and trees share one loop, since each loop takes long to compile."""
    size = min(BLOCK_ROWS, len(tokens.values))
    heads = tokens.values.shape[1]
    offsets = jnp.arange(size)

    def take_block(line: Line, index: Array, carry: Carry) -> Carry:
        state, outputs, updates = carry
        places = index * size + offsets
        real = places < line.size
        queries, keys, *others = (_read(array, line.first_token + places, real, heads) for array in tokens)
        block = Block(*others)
        rows = line.first_row + line.computed + places
        is_run = line.writes > 0
        visible = jnp.where(is_run, offsets[:, None] >= offsets, _sees(work, rows, rows)) & real

        def products(matrix: Array) -> Products:
            return Products(_dot(keys, matrix), _dot(queries, matrix))

        def recall(nth: Array, recalled: Recalled) -> Recalled:
            earlier = rows - (nth + 1) * size
            own = earlier >= line.first_row
            their_keys, steps = _read_steps(memory._replace(updates=updates), earlier, own)
            return _recall(recalled, steps, products(their_keys.mT), _sees(work, rows, earlier) & own)

        earlier_blocks = jnp.where(is_run, 0, _blocks(line.computed, size) + index)
        recalled = lax.fori_loop(0, earlier_blocks, recall, _nothing_recalled(block, visible))
        new_outputs, new_updates = _solve(block, recalled, products(keys.mT), products(state), visible)
        if runs:
            steps = Steps(jnp.where(real[:, None], new_updates, 0.0), block.log_decay)
            state = lax.cond(is_run, _advance, lambda state, *_: state, state, keys, steps)
        outputs = _write(outputs, line.first_token + places, real, new_outputs)
        return state, outputs, _write(updates, rows, real & ~is_run, new_updates)

    def take_line(index: Array, carry: Carry) -> Carry:
        states, outputs, updates = carry
        line = _line(work.lines, index)
        start = (_read_slot(states, line), outputs, updates)
        state, outputs, updates = lax.fori_loop(0, _blocks(line.size, size), functools.partial(take_block, line), start)
        if runs:  # a loop of one step or none, since a branch would copy every slot
            states = lax.fori_loop(0, line.writes, lambda _, states: _write_slot(states, line, state), states)
        return states, outputs, updates

    start = (memory.state, jnp.zeros_like(tokens.values), memory.updates)
    states, outputs, updates = lax.fori_loop(0, lines_in_use(work.lines), take_line, start)
    return outputs, memory._replace(state=states, updates=updates)


def delta_commit(memory: Memory, accepted: Accepted) -> Memory:
    def take_block(line: Line, index: Array, state: States) -> States:
        places = index * BLOCK_ROWS + jnp.arange(BLOCK_ROWS)
        rows = line.first_row + places
        return _advance(state, *_read_steps(memory, rows, (places < line.size) & _take(accepted.rows, rows)))

    def take_line(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, windows = carry
        line = _line(accepted.lines, index)
        blocks = _blocks(line.size, BLOCK_ROWS)
        state = lax.fori_loop(0, blocks, functools.partial(take_block, line), _read_slot(states, line))
        rows = accepted.window[index]
        older = _take(_read_slot(windows, line), rows + len(rows))
        window = jnp.where(rows[:, None] < 0, older, _take(memory.mixed, rows))
        return _write_slot(states, line, state), _write_slot(windows, line, window)

    states, windows = lax.fori_loop(0, lines_in_use(accepted.lines), take_line, (memory.state, memory.window))
    return memory._replace(state=states, window=windows)


def _line(lines: Lines, index: Array) -> Line:
    return Line(*lax.dynamic_index_in_dim(lines, index, keepdims=False, allow_negative_indices=False))


def _blocks(rows: Array, size: int) -> Array:
    return lax.div(rows + size - 1, size)


def _sees(work: DeltaWork, rows: Rows, others: Rows) -> Bool[Array, "block block"]:
    order = _take(work.enter, rows)[:, None]
    return (_take(work.enter, others) <= order) & (order < _take(work.leave, others))


def _read_slot(array: Array, line: Line) -> Array:
    held = lax.dynamic_index_in_dim(array, line.slot, keepdims=False, allow_negative_indices=False)
    return jnp.where(line.fresh > 0, 0, held)


def _write_slot(array: Array, line: Line, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, line.slot, 0, allow_negative_indices=False)


def _read_steps(memory: Memory, rows: Rows, wanted: Bool[Array, "block"]) -> tuple[Array, Steps]:
    """With their keys."""
    heads = memory.updates.shape[1]
    keys, *steps = (_read(array, rows, wanted, heads) for array in (memory.keys, memory.updates, memory.log_decay))
    return keys, Steps(*steps)


def _read(array: Any, rows: Rows, wanted: Bool[Array, "block"], heads: int) -> Float[Array, "heads block ..."]:
    """For each value head, with zeros for the rows that are not wanted."""
    values = jnp.where(wanted.reshape(-1, *[1] * (array.ndim - 1)), _take(array, rows), 0.0)
    return values.swapaxes(0, 1).repeat(heads // array.shape[1], 0)


def _write(array: Array, rows: Rows, wanted: Bool[Array, "block"], values: Float[Array, "heads block dim"]) -> Array:
    return array.at[jnp.where(wanted, rows, -1)].set(values.swapaxes(0, 1), mode="drop", wrap_negative_indices=False)


def _take(array: Any, rows: Rows) -> Array:
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)
