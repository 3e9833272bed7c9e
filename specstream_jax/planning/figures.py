"""A prediction as plain values: the JSON that `plan` writes, and all that its text shows."""

from typing import Any

from specstream_jax.engine.warm_up import Programs, planned_programs
from specstream_jax.executor import catalogue
from specstream_jax.models import weight_bytes
from specstream_jax.planning.planner import Prediction, context_limit

VERSION = 1

Figures = dict[str, Any]


def figures(prediction: Prediction) -> Figures:
    gpu = prediction.gpu
    lengths = prediction.accept_lengths
    programs = _programs(prediction)
    return {
        "specstream_plan": VERSION,
        "gpu": {
            "name": gpu.name,
            "count": prediction.options.tensor_parallel,
            "memory_bytes": gpu.memory,
            "bandwidth": gpu.bandwidth,
            "tflops": gpu.tflops,
            "link": gpu.link,
        },
        "memory": _memory(prediction),
        "state": _state(prediction),
        "programs": {"to_start": len(programs.resident), "in_all": len(programs.all)},
        "requests": _requests(prediction),
        "disk": _disk(prediction),
        "accept_lengths": {"usual": lengths.usual, "self_drafted": lengths.self_drafted},
        "decoding": [prediction.decoding(requests)._asdict() for requests in _request_counts(prediction)],
    }


def _programs(prediction: Prediction) -> Programs:
    resident, offloading = planned_programs(prediction.memory)
    for shape in prediction.memory.shapes if prediction.options.disk_kv_dir else ():
        resident += catalogue.moving_programs(shape)
    return Programs.of(resident, offloading)


def _memory(prediction: Prediction) -> Figures:
    memory = prediction.memory
    draft = memory.draft
    return {
        "weight_bytes": sum(weight_bytes(shape.model) for shape in memory.shapes),
        "mtp_head_bytes": weight_bytes(draft.model) if draft and draft.model.is_mtp_head else None,
        "host_embedding_bytes": memory.host_weight_bytes,
        "device_kv_bytes": memory.device_kv_bytes,
        "device_tokens": memory.device_tokens,
        "draft_tokens": draft.pool_pages * draft.layout.page_tokens if draft else None,
        "host_kv_bytes": memory.host_kv_bytes,
        "host_kv_assumed": prediction.options.host_kv_bytes is None,
        "host_tokens": prediction.host_tokens,
        "host_tokens_unpacked": memory.host_tokens,
        "longest_context": prediction.longest_context,
        "longest_context_set_by": context_limit(memory),
        "self_drafting_tokens": prediction.self_drafting_tokens,
    }


def _state(prediction: Prediction) -> Figures | None:
    """Of the hybrids among the target and the draft."""
    memory = prediction.memory
    if not memory.device_state_bytes:
        return None
    return {
        "request_bytes": sum(shape.state_bytes for shape in memory.shapes),
        "slots": memory.limits.max_requests,
        "frontier_rows": memory.limits.max_decoding_rows,
        "device_bytes": memory.device_state_bytes,
        "snapshots": memory.tiering.snapshots,
        "snapshot_bytes": memory.host_snapshot_bytes,
    }


def _requests(prediction: Prediction) -> Figures:
    return {
        "tokens": prediction.request_tokens,
        "most": prediction.most_requests,
        "most_set_by": prediction.requests_limit,
        "first_offloading": prediction.first_offloading,
        "first_token_seconds": prediction.first_token_seconds,
        "whole_drafts": prediction.whole_drafts,
    }


def _disk(prediction: Prediction) -> Figures:
    return {
        "request_bytes": prediction.disk_bytes,
        "bandwidth": prediction.disk_bandwidth,
        "restore_seconds": prediction.restore_seconds,
        "max_bytes": prediction.options.disk_kv_bytes,
    }


def _request_counts(prediction: Prediction) -> list[int]:
    """Doubling, with those on either side of where offloading starts, and the most."""
    most = prediction.most_requests
    first = prediction.first_offloading or 1
    return sorted({max(first - 1, 1), first, most, *(1 << power for power in range(most.bit_length()))})
