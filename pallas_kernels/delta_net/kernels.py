"""The recurrence and its commit as Pallas-Triton kernels.

A thread block has some columns of one head's state, which depend on no others. A lone token, a tree of up to 16
nodes and a commit each read them once. Longer lines go block by block, and find them in the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool

from pallas_kernels.delta_net import closed_form
from pallas_kernels.delta_net.closed_form import Block, Products, Recalled, State, Steps
from pallas_kernels.delta_net.contract import BLOCK_ROWS, Accepted, DeltaWork, Line, Lines, Memory, Tokens, lines_in_use
from pallas_kernels.pallas_matmul import exact_dot

Ref = Any
Wanted = Bool[Array, "block"]

_COLUMNS = 32  # of a thread block
_WARPS = 4
_STAGES = 3
# Of the key axis, in one step of a loop. A float32 product holds all of its operands in registers, and so would spill.
_PIECE = 16
# Enough to fill any card. Beyond these, thread blocks take several lines each, so that padding lines launch nothing.
_THREAD_BLOCKS = 1024
_WHOLE = slice(None)


class _Share(NamedTuple):
    """This thread block's part of a layer."""

    head: Array
    key_head: Array
    columns: Any

    @classmethod
    def of(cls, memory: Memory) -> "_Share":
        _, value_heads, _, value_dim = memory.state.shape
        width = min(_COLUMNS, value_dim)
        head = pl.program_id(1)
        return cls(head, lax.div(head, value_heads // memory.keys.shape[1]), pl.ds(pl.program_id(0) * width, width))

    def state(self, states: Ref, line: Line, piece: Any = _WHOLE) -> Ref:
        return states.at[line.slot, self.head, piece, self.columns]

    def read_state(self, states: Ref, line: Line, piece: Any = _WHOLE) -> State:
        return jnp.where(line.fresh > 0, 0.0, self.state(states, line, piece)[...])

    def keys(self, ref: Ref, rows: Any, piece: Any = _WHOLE) -> Ref:
        return ref.at[rows, self.key_head, piece]

    def values(self, ref: Ref, rows: Any) -> Ref:
        return ref.at[rows, self.head, self.columns]

    def block_refs(self, tokens: Tokens, rows: Any) -> list[Ref]:
        return [self.values(tokens.values, rows), tokens.log_decay.at[rows, self.head], tokens.beta.at[rows, self.head]]

    def read_steps(self, memory: Memory, rows: Any, wanted: Wanted) -> Steps:
        updates = _load(self.values(memory.updates, rows), wanted)
        return Steps(updates, _load(memory.log_decay.at[rows, self.head], wanted))


def delta_rule(memory: Memory, tokens: Tokens, work: DeltaWork, runs: bool, interpret: bool) -> tuple[Array, Memory]:
    kernel = functools.partial(_rule_kernel, runs=runs, native=not interpret)
    written = ("state", "updates") if runs else ("updates",)
    return _launch(kernel, "delta_rule", memory, written, (tokens, work), work.lines, _like(tokens.values), interpret)


def delta_commit(memory: Memory, accepted: Accepted, interpret: bool) -> Memory:
    kernel = functools.partial(_commit_kernel, native=not interpret)
    accepted = accepted._replace(rows=accepted.rows.astype(jnp.int32))
    return _launch(kernel, "delta_commit", memory, ("state", "window"), accepted, accepted.lines, None, interpret)[1]


def _launch(
    take_line: Callable[..., None],
    name: str,
    memory: Memory,
    written: tuple[str, ...],
    inputs: Any,
    lines: Lines,
    outputs: Any,
    interpret: bool,
) -> tuple[Any, Memory]:
    """Calls `take_line(index, share, memory, inputs, outputs)`. The `written` fields change in place."""
    _, value_heads, key_dim, value_dim = memory.state.shape
    if any(dim < _PIECE or dim.bit_count() != 1 for dim in (key_dim, value_dim)):
        raise ValueError(
            f"The DeltaNet kernels need head sizes that are powers of two from {_PIECE} up, and this model's "
            f"are {key_dim} and {value_dim}. Use attention_backend=xla."
        )
    parts = pl.cdiv(value_dim, _COLUMNS)
    lanes = min(len(lines), pl.cdiv(_THREAD_BLOCKS, parts * value_heads))

    def kernel(memory: Memory, inputs: Any, in_use: Ref, changed: dict[str, Ref], outputs: Ref) -> None:
        lane = pl.program_id(2)
        memory = memory._replace(**changed)
        share = _Share.of(memory)

        def take_nth(nth: Array, _: None) -> None:
            take_line(lane + nth * lanes, share, memory, inputs, outputs)

        lax.fori_loop(0, lax.div(in_use[0] - lane + lanes - 1, lanes), take_nth, None)

    changed, outputs = pl.pallas_call(
        kernel,
        out_shape=({field: _like(getattr(memory, field)) for field in written}, outputs),
        grid=(parts, value_heads, lanes),
        input_output_aliases={Memory._fields.index(field): index for index, field in enumerate(sorted(written))},
        compiler_params=plt.CompilerParams(num_warps=_WARPS, num_stages=_STAGES),
        interpret=interpret,
        name=name,
    )(memory, inputs, lines_in_use(lines)[None])
    return outputs, memory._replace(**changed)


def _rule_kernel(
    index: Array,
    share: _Share,
    memory: Memory,
    inputs: tuple[Tokens, DeltaWork],
    outputs: Ref,
    *,
    runs: bool,
    native: bool,
) -> None:
    tokens, work = inputs
    line = _read_line(work.lines, index)

    def take_block(nth: Array, _: None) -> None:
        _take_block(_rest(line, nth * BLOCK_ROWS), share, memory, tokens, work, outputs, runs)
        if native:  # in the next block, other threads read what this one wrote
            plt.debug_barrier()

    lax.cond(
        line.computed + line.size == 1,
        lambda: _take_token(line, share, memory, tokens, outputs, runs),
        lambda: lax.fori_loop(0, _blocks(line.size), take_block, None),
    )


def _take_token(line: Line, share: _Share, memory: Memory, tokens: Tokens, outputs: Ref, runs: bool) -> None:
    """A step of plain decoding."""
    state = share.read_state(memory.state, line)
    query, key = (share.keys(ref, line.first_token)[...] for ref in (tokens.queries, tokens.keys))
    value, log_decay, beta = (ref[...] for ref in share.block_refs(tokens, line.first_token))
    output, update = closed_form.step(state, query, key, value, log_decay, beta)
    share.values(outputs, line.first_token)[...] = output

    @pl.when(line.writes == 0)
    def _() -> None:
        share.values(memory.updates, line.first_row)[...] = update

    @pl.when(runs and line.writes > 0)
    def _() -> None:
        share.state(memory.state, line)[...] = jnp.exp(log_decay) * state + key[:, None] * update[None, :]


def _take_block(
    line: Line, share: _Share, memory: Memory, tokens: Tokens, work: DeltaWork, outputs: Ref, runs: bool
) -> None:
    """The line's first tokens."""
    offsets = jnp.arange(BLOCK_ROWS)
    real = offsets < line.size
    own_tokens = pl.ds(line.first_token, BLOCK_ROWS)
    block = Block(*(_load(ref, real) for ref in share.block_refs(tokens, own_tokens)))
    is_run = line.writes > 0
    in_tree = real & ~is_run
    own_rows = pl.ds(line.first_row + line.computed, BLOCK_ROWS)
    order = _load(work.enter.at[own_rows], in_tree)[:, None]
    key_dim = tokens.keys.shape[2]

    def sees(rows: Any, wanted: Wanted) -> Array:
        enter, leave = (_load(ref.at[rows], wanted)[None, :] for ref in (work.enter, work.leave))
        return (enter <= order) & (order < leave)

    def own_keys(piece: Any) -> Array:
        return _load(share.keys(tokens.keys, own_tokens, piece), real)

    def products(columns: int, read_matrix: Callable[[Any], Array]) -> Products:
        def add_piece(piece: Any, sums: Products) -> Products:
            matrix = read_matrix(piece)
            queries = _load(share.keys(tokens.queries, own_tokens, piece), real)
            of_keys = sums.of_keys + exact_dot(own_keys(piece), matrix)
            return Products(of_keys, sums.of_queries + exact_dot(queries, matrix))

        zeros = jnp.zeros((BLOCK_ROWS, columns), jnp.float32)
        return _in_pieces(key_dim, add_piece, Products(zeros, zeros))

    def recall(nth: Array, recalled: Recalled) -> Recalled:
        first = (_blocks(line.computed) - 1 - nth) * BLOCK_ROWS
        rows = pl.ds(line.first_row + first, BLOCK_ROWS)
        wanted = first + offsets < line.computed
        with_keys = products(BLOCK_ROWS, lambda piece: _load(share.keys(memory.keys, rows, piece), wanted).T)
        steps = share.read_steps(memory, rows, wanted)
        return closed_form.recall(exact_dot, recalled, steps, with_keys, sees(rows, wanted))

    visible = sees(own_rows, in_tree) | (is_run & (offsets[:, None] >= offsets[None, :]))
    recalled = lax.fori_loop(0, _blocks(line.computed), recall, closed_form.nothing_recalled(block, visible))
    with_state = products(share.columns.size, functools.partial(share.read_state, memory.state, line))
    with_keys = products(BLOCK_ROWS, lambda piece: own_keys(piece).T)
    new_outputs, updates = closed_form.solve(exact_dot, block, recalled, with_keys, with_state, visible)
    plt.store(share.values(outputs, own_tokens), new_outputs, mask=real[:, None])
    plt.store(share.values(memory.updates, own_rows), updates, mask=in_tree[:, None])

    def advance_piece(piece: Any, _: None) -> None:
        state = share.read_state(memory.state, line, piece)
        state = closed_form.advance(exact_dot, state, own_keys(piece), Steps(updates, block.log_decay))
        share.state(memory.state, line, piece)[...] = state

    pl.when(runs and is_run)(lambda: _in_pieces(key_dim, advance_piece, None))


def _rest(line: Line, done: Array) -> Line:
    """After so many of its tokens."""
    return line._replace(
        fresh=jnp.where(line.writes * done > 0, 0, line.fresh),
        size=line.size - done,
        first_token=line.first_token + done,
        computed=jnp.where(line.writes > 0, 0, line.computed + done),
    )


def _in_pieces(key_dim: int, take: Callable[[Any, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(0, key_dim // _PIECE, lambda nth, carry: take(pl.ds(nth * _PIECE, _PIECE), carry), carry)


def _commit_kernel(index: Array, share: _Share, memory: Memory, accepted: Accepted, _: None, *, native: bool) -> None:
    line = _read_line(accepted.lines, index)

    def take_block(index: Array, state: State) -> State:
        done = index * BLOCK_ROWS
        rows = pl.ds(line.first_row + done, BLOCK_ROWS)
        wanted = _load(accepted.rows.at[rows], done + jnp.arange(BLOCK_ROWS) < line.size) > 0
        keys = _load(share.keys(memory.keys, rows), wanted)
        return closed_form.advance(exact_dot, state, keys, share.read_steps(memory, rows, wanted))

    state = lax.fori_loop(0, _blocks(line.size), take_block, share.read_state(memory.state, line))
    share.state(memory.state, line)[...] = state
    new_rows = [accepted.window[index, tap] for tap in range(memory.window.shape[1])]
    _move_window(line, share, memory, new_rows, native)


def _move_window(line: Line, share: _Share, memory: Memory, new_rows: list[Array], native: bool) -> None:
    """The thread blocks of a line share out its channels."""
    _, length, channels = memory.window.shape
    _, value_heads, _, value_dim = memory.state.shape
    value_channels = value_heads * value_dim
    ratio = pl.next_power_of_2(pl.cdiv(channels, value_channels))
    width = ratio * share.columns.size
    first = ratio * (share.head * value_dim + share.columns.start)
    own = pl.ds(first, width)
    inside = first + jnp.arange(width) < channels

    window = []
    for row in new_rows:
        older = _load(memory.window.at[line.slot, length + jnp.minimum(row, -1), own], inside & (line.fresh == 0))
        window.append(jnp.where(row < 0, older, _load(memory.mixed.at[jnp.maximum(row, 0), own], inside)))
    if native:
        plt.debug_barrier()
    for tap, values in enumerate(window):
        plt.store(memory.window.at[line.slot, jnp.int32(tap), own], values, mask=inside)


def _read_line(lines: Ref, index: Array) -> Line:
    return Line(*(lines[index, field] for field in range(len(Line._fields))))


def _blocks(rows: Array) -> Array:
    return lax.div(rows + BLOCK_ROWS - 1, BLOCK_ROWS)


def _load(ref: Ref, wanted: Array) -> Array:
    """With zeros for the rows that are not wanted."""
    return plt.load(ref, mask=wanted if len(ref.shape) == 1 else wanted[:, None], other=0)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
