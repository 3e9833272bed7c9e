"""A prediction as text."""

from specstream_jax.core.options import Options
from specstream_jax.core.sizes import format_bytes
from specstream_jax.engine.warm_up import planned_programs
from specstream_jax.models import weight_bytes
from specstream_jax.planning.planner import Prediction


def describe(prediction: Prediction, options: Options) -> str:
    gpu = prediction.gpu
    heading = (
        "A prediction from configs and data sheets. Nothing here was measured.\n"
        f"{options.tensor_parallel} x {gpu.name}: {format_bytes(gpu.memory)}, {gpu.bandwidth:g} GB/s, "
        f"{gpu.tflops:g} TFLOP/s, and a link of {gpu.link:g} GB/s for each"
    )
    sections = [_memory(prediction, options), _programs(prediction), _capacity(prediction), _throughput(prediction)]
    return "\n\n".join([heading, *sections])


def _memory(prediction: Prediction, options: Options) -> str:
    memory = prediction.memory
    weights = sum(weight_bytes(shape.model) for shape in (memory.target, memory.draft) if shape)
    device = f"{format_bytes(memory.device_kv_bytes)}: {memory.device_tokens:,} tokens"
    if memory.draft:
        device += f", and {memory.draft.pool_pages * memory.draft.layout.page_tokens:,} of the draft"
    assumed = " (assumed; set --host_kv_bytes)" if options.host_kv_bytes is None else ""
    limit = "the KV budgets" if prediction.longest_context < memory.target.model.max_context else "max_context"
    return _section(
        "Memory",
        {
            "Weights on each GPU": format_bytes(weights),
            "KV on each GPU": device,
            "KV in host memory": f"{format_bytes(memory.host_kv_bytes)}: {memory.host_tokens:,} tokens{assumed}",
            "Longest context": f"{prediction.longest_context:,} tokens, set by {limit}",
        },
    )


def _programs(prediction: Prediction) -> str:
    programs = planned_programs(prediction.memory)
    rows = {
        "To start": f"{len(programs.resident)}, for requests whose KV is all on the GPU",
        "In all": f"{len(programs.all)}",
    }
    return _section("Programs to compile", rows)


def _capacity(prediction: Prediction) -> str:
    most, first, drafts = prediction.most_requests, prediction.first_offloading, prediction.whole_drafts
    limit = "max_num_seqs" if most == prediction.memory.limits.max_requests else "the KV budgets"
    rows = {
        "Most requests": f"{most} at once, set by {limit}",
        "Offloading starts": f"with request {first}" if first else "never",
        "Time to first token": f"at least {prediction.first_token_seconds:.3g} s, for one request alone",
    }
    if drafts is not None and drafts < most:
        rows["The draft sees whole"] = f"{drafts} of them; beyond that it sees windows, and fewer drafts are accepted"
    return _section(f"Requests of {prediction.request_tokens:,} tokens (--request_tokens)", rows)


def _throughput(prediction: Prediction) -> str:
    most, first = prediction.most_requests, prediction.first_offloading or 1
    lines = [
        f"Most output tokens/s while decoding, at {prediction.accept_length:g} a round (--accept_length). "
        "The lower figure holds.",
        f"  {'Requests':>8}  {'Streamed a GPU':>14}  {'Link-bound':>10}  {'GPU-bound':>10}",
    ]
    for requests in sorted({max(first - 1, 1), first, most, *(1 << power for power in range(most.bit_length()))}):
        link, streamed = prediction.link_bound(requests), format_bytes(prediction.host_bytes(requests))
        link_text = f"{link:,.1f}" if link else "-"
        lines.append(f"  {requests:>8}  {streamed:>14}  {link_text:>10}  {prediction.gpu_bound(requests):>10,.1f}")
    return "\n".join(lines)


def _section(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:22}{value}" for name, value in rows.items())])
