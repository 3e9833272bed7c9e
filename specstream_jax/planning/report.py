"""A prediction's figures as text."""

from specstream_jax.core.sizes import format_bytes
from specstream_jax.planning.figures import Figures
from specstream_jax.planning.planner import REMEDIES

_LIMITS = {
    "max_context": "max_context",
    "max_num_seqs": "max_num_seqs",
    "state": "the share of the KV budget that recurrent state gets by default: set max_num_seqs for more",
    "kv": "the KV budgets",
    "tails": "the GPU's pool, in which each keeps its tail and a chunk",
    "host_kv": "the KV budgets",
    "device_kv": f"a pool too small to offload from: {REMEDIES['device_kv']}",
}


def describe(figures: Figures) -> str:
    sections = [
        _heading(figures["gpu"]),
        _memory(figures["memory"], figures["state"]),
        _programs(figures["programs"]),
        _capacity(figures["requests"], _drafter(figures["memory"])),
        _disk(figures["disk"], figures["requests"]),
        _throughput(figures["decoding"], figures["accept_lengths"]),
    ]
    return "\n\n".join(sections)


def _heading(gpu: Figures) -> str:
    return (
        "A prediction from configs and data sheets. Nothing here was measured.\n"
        f"{gpu['count']} x {gpu['name']}: {format_bytes(gpu['memory_bytes'])}, {gpu['bandwidth']:g} GB/s, "
        f"{gpu['tflops']:g} TFLOP/s, and a link of {gpu['link']:g} GB/s for each"
    )


def _drafter(memory: Figures) -> str:
    return "head" if memory["mtp_head_bytes"] else "draft"


def _memory(memory: Figures, state: Figures | None) -> str:
    weights = format_bytes(memory["weight_bytes"])
    if head := memory["mtp_head_bytes"]:
        weights += f" ({format_bytes(head)} of them the MTP head's)"
    if table := memory["host_embedding_bytes"]:
        weights += f", with the embedding table ({format_bytes(table)}) in host memory"
    state_bytes = state["device_bytes"] if state else 0
    snapshot_bytes = state["snapshot_bytes"] if state else 0
    device = f"{format_bytes(memory['device_kv_bytes'] - state_bytes)}: {memory['device_tokens']:,} tokens"
    if memory["draft_tokens"]:
        device += f", and {memory['draft_tokens']:,} of the {_drafter(memory)}"
    host = f"{format_bytes(memory['host_kv_bytes'])}: {memory['host_tokens']:,} tokens"
    limit = memory["longest_context_set_by"]
    longest = f"{memory['longest_context']:,} tokens, set by {_LIMITS[limit]}"
    if memory["host_tokens"] != memory["host_tokens_unpacked"]:
        host += f" packed, or {memory['host_tokens_unpacked']:,} if none pack"
        longest += " if none pack" if limit == "host_kv" else ""
    if memory["host_kv_assumed"]:
        host += " (assumed; set --host_kv_bytes)"
    rows = {
        "Weights on each GPU": weights,
        "KV on each GPU": device,
        "KV in host memory": host,
        **(_state(state) if state else {}),
        "Pinned in all": f"{format_bytes(memory['host_kv_bytes'] + snapshot_bytes + table)} of host memory",
        "Longest context": longest,
        "Self-drafting": _self_drafting(memory["self_drafting_tokens"], memory["longest_context"]),
    }
    return _section("Memory", rows)


def _state(state: Figures) -> dict[str, str]:
    slots = f"{state['slots']} x {format_bytes(state['request_bytes'])} for requests"
    frontier = f"a frontier of {state['frontier_rows']} rows"
    snapshots = "none, so no prefix is reused"
    if state["snapshots"]:
        snapshots = f"{format_bytes(state['snapshot_bytes'])} of host memory: {state['snapshots']:,} places to resume"
    return {
        "State on each GPU": f"{format_bytes(state['device_bytes'])}: {slots}, and {frontier}",
        "State snapshots": snapshots,
    }


def _self_drafting(tokens: int | None, longest: int) -> str:
    if tokens is None:
        return "none, with this drafter and these budgets"
    fits = f"from all pages up to {tokens:,} tokens, for one request alone"
    return fits if tokens == longest else f"{fits}. Past that, from the best that fit"


def _programs(programs: Figures) -> str:
    rows = {
        "To start": f"{programs['to_start']}, for requests whose KV is all on the GPU",
        "In all": f"{programs['in_all']}",
    }
    return _section("Programs to compile", rows)


def _capacity(requests: Figures, drafter: str) -> str:
    first = requests["first_offloading"]
    drafts = requests["whole_drafts"]
    rows = {
        "Most requests": f"{requests['most']} at once, set by {_LIMITS[requests['most_set_by']]}",
        "Offloading starts": f"with request {first}" if first else "never",
        "Time to first token": f"at least {requests['first_token_seconds']:.3g} s, for one request alone",
    }
    if drafts is not None and drafts < requests["most"]:
        beyond = "beyond that it sees windows, and fewer drafts are accepted"
        rows[f"The {drafter} sees whole"] = f"{drafts} of them; {beyond}"
    return _section(f"Requests of {requests['tokens']:,} tokens (--request_tokens)", rows)


def _disk(disk: Figures, requests: Figures) -> str:
    size = format_bytes(disk["request_bytes"])
    if disk["max_bytes"]:
        size += f"; disk_kv_bytes holds {disk['max_bytes'] // disk['request_bytes']:,} whole"
    restore = f"at least {disk['restore_seconds']:.3g} s at {disk['bandwidth']:g} GB/s (--disk_bandwidth)"
    rows = {
        "Size": size,
        "Time to restore": f"{restore}, against {requests['first_token_seconds']:.3g} s to compute it",
    }
    return _section("Such a request on disk (--disk_kv_dir)", rows)


def _throughput(decoding: list[Figures], accept_lengths: Figures) -> str:
    pace = f"{accept_lengths['usual']:g} a round"
    if accept_lengths["self_drafted"]:
        pace += f", or {accept_lengths['self_drafted']:g} for a request that self-drafts"
    elif any(row["copy_share"] for row in decoding):
        pace += ", or what a smaller model reached with such a draft copy"
    table = [("Requests", "Draft copy", "A round", "Streamed a GPU", "Link-bound", "GPU-bound", "Predicted")]
    for row in decoding:
        copy = f"{row['copy_share']:.1%}" if row["copy_share"] else "-"
        link = f"{row['link_bound']:,.1f}" if row["link_bound"] else "-"
        streamed = format_bytes(row["streamed_bytes"])
        speeds = (link, f"{row['gpu_bound']:,.1f}", f"{row['predicted']:,.1f}")
        table.append((row["requests"], copy, f"{row['accept_length']:.1f}", streamed, *speeds))
    title = f"Output tokens/s while decoding, at {pace} (--accept_length)."
    lines = ("  {:>8}  {:>10}  {:>7}  {:>14}  {:>10}  {:>9}  {:>9}".format(*row) for row in table)
    return "\n".join([title, *lines])


def _section(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:22}{value}" for name, value in rows.items())])
