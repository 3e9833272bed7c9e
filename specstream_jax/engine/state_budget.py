"""What a hybrid model's recurrent state gets of the KV budgets: slots and frontier rows, and snapshots on the host."""

from collections.abc import Sequence

from offload import StateShape
from specstream_jax.core.options import Options
from specstream_jax.drafting.width import Widths
from specstream_jax.models import ShardedConfig

_SLOTS_SHARE = 1 / 4  # of the device's budget, unless max_num_seqs is given
_FRONTIER_SHARE = 1 / 8  # of the same, unless one request's round needs more
_FRONTIER_ROWS = 128  # a row weighs as much as some 40 tokens of KV, and a pass of more is bound by arithmetic
_SNAPSHOT_SHARES = (1 / 16, 1 / 4)  # of the host's budget: the least and the most
_FEWEST_SNAPSHOTS = 2  # for the end of a document, and for the last turn


def slot_bytes(models: Sequence[ShardedConfig]) -> int:
    """One request's state on each device, in all of these models."""
    return sum(model.state_layout.slot_bytes for model in models if model.state_layout)


def most_requests(options: Options, models: Sequence[ShardedConfig], budget: int) -> int:
    """Each that may run has a slot for good, so by default there are no more than leave most of the budget to KV."""
    size = slot_bytes(models)
    if options.max_num_seqs or not size:
        return options.most_requests
    return max(1, min(options.most_requests, int(budget * _SLOTS_SHARE) // size))


def frontier_rows(
    models: Sequence[ShardedConfig], budget: int, requests: int, widths: Widths, max_tokens: int
) -> int | None:
    """Of the recurrence's frontier, and so of a round's proposals together. None if no model has one."""
    size = sum(model.state_layout.row_bytes for model in models if model.state_layout)
    if not size:
        return None
    # A request may draft its next proposal while the last is verified.
    own = widths.all[-1] * (2 if widths.self_drafts else 1)
    least = max(own, requests)
    rows = min(max(_FRONTIER_ROWS, least), requests * own)
    while rows // 2 >= least and rows * size > budget * _FRONTIER_SHARE:
        rows //= 2
    return min(rows, max_tokens)


def state_shape(model: ShardedConfig, requests: int, rows: int | None) -> StateShape | None:
    return StateShape(model.state_layout, requests, rows) if model.state_layout and rows else None


def snapshot_bytes(models: Sequence[ShardedConfig]) -> int:
    """Of one snapshot in each of these models, for all devices together."""
    return slot_bytes(models) * models[0].devices.count


def snapshot_count(options: Options, models: Sequence[ShardedConfig], host_budget: int) -> int:
    """For each hybrid among the models. Past their least share, they take nothing that the longest request needs."""
    size = snapshot_bytes(models)
    if not (size and options.prefix_cache):
        return 0
    target = models[0]
    longest = target.max_context * target.kv_layout(options.chunk_tokens).token_bytes * target.devices.count
    least, most = (int(host_budget * share) for share in _SNAPSHOT_SHARES)
    count = max(least, min(most, host_budget - longest)) // size
    return max(count, min(_FEWEST_SNAPSHOTS, host_budget // 2 // size))
