"""Sets what was measured beside the goals for an 8B model on an H100, the peers and the card's limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specstream_jax.diagnostics.findings import Finding

DECODING = {"alone": ("alone", 155), "long": ("at 32K", 129), "batch": ("with 32 requests", 3200)}  # vLLM's tokens/s
PREFILL = 20_000  # tokens/s
SHARE_OF_MEMORY = 0.8
SHARE_OF_LINK = 0.9
MATMUL_SHARE = 0.7  # for quantised weights: of memory bandwidth at few rows, and of bfloat16's rate at many

RESIDENT = "transformers"
OFFLOADED = "transformers, offloaded cache"

_REMEDY = "The goal is an H100's. Run `specstream tune Qwen/Qwen3-8B`; `specstream bench --trace` shows the rest."

Beside = Mapping[str, float | None]


def judge_goals(findings: Sequence[Finding], on_gpu: bool) -> Iterator[Finding]:
    def figure(name: str, **where: Any) -> float | None:
        """The lowest, where several cases have it."""
        sound = [each.figures for each in findings if each.status != "failed" and name in each.figures]
        return min((each[name] for each in sound if where.items() <= each.items()), default=None)

    def tokens(phase: str, load: str, limit: str, work: str) -> tuple[float | None, Beside]:
        speed = f"{phase}_tokens_per_s"
        peers = {peer: figure(speed, subject=peer, load=load) for peer in (RESIDENT, OFFLOADED)}
        ceiling = _ratio(figure(limit), figure(work, subject="engine", load=load))
        return figure(speed, subject="engine", load=load), peers | {"the card's limit": ceiling}

    for load, (title, goal) in DECODING.items():
        found, beside = tokens("decode", load, "memory_bytes_per_s", "decode_bytes_per_token")
        yield _judge(f"resident decoding {title}", goal, found, "{:,.0f} tokens/s", beside, on_gpu)

    found, beside = tokens("prefill", "long", "matmul_flops_per_s", "prefill_flops_per_token")
    rates = {
        "its causal attention": figure("flops_per_s", subject="pallas"),
        "cuDNN's": figure("flops_per_s", subject="cuDNN"),
        "a matmul": figure("matmul_flops_per_s"),
    }
    yield _judge("prefill of 32K", PREFILL, found, "{:,.0f} tokens/s", beside, on_gpu, _rates(rates, 1e12, "TFLOP/s"))

    found = figure("share_of_memory", subject="pallas")
    beside = {"cuDNN": figure("share_of_memory", subject="cuDNN")}
    note = _rates({"memory": figure("memory_bytes_per_s")}, 1e9, "GB/s")
    yield _judge("attention's share of memory bandwidth", SHARE_OF_MEMORY, found, "{:.0%}", beside, on_gpu, note)

    forms = dict.fromkeys(each.figures["form"] for each in findings if "form" in each.figures)
    memory = figure("memory_bytes_per_s")
    for title, shares in {
        "memory bandwidth": {form: _ratio(figure("weight_bytes_per_s", form=form), memory) for form in forms},
        "bfloat16's rate": {form: figure("share_of_bfloat16", form=form) for form in forms},
    }.items():
        found = min(filter(None, shares.values()), default=None)
        yield _judge(f"quantised matmuls' share of {title}", MATMUL_SHARE, found, "{:.0%}", shares, on_gpu)

    link = figure("link_bytes_per_s")
    offloaded = _ratio(figure("cache_bytes_per_s"), link)
    beside = {"without packing": figure("share_of_link", subject="engine", packs=False), OFFLOADED: offloaded}
    beside["a hybrid's"] = figure("share_of_link", subject="hybrid")
    found = figure("share_of_link", subject="engine", packs=True)
    note = _rates({"the link": link}, 1e9, "GB/s")
    yield _judge("a streamed pass's share of the link", SHARE_OF_LINK, found, "{:.0%}", beside, on_gpu, note)


def _judge(
    name: str, goal: float, found: float | None, form: str, beside: Beside, on_gpu: bool, notes: Sequence[str] = ()
) -> Finding:
    known = {other: value for other, value in beside.items() if value is not None}
    lines = [f"{'not measured' if found is None else form.format(found)}, and the goal is {form.format(goal)}"]
    lines += [*(f"{other}: {form.format(value)}" for other, value in known.items()), *notes]
    detail = f"\n{'':11}".join(lines)
    figures = {"measured": found, "goal": goal, "beside": known}
    if found is None or not on_gpu:
        return Finding(name, "skipped", detail, figures=figures)
    return Finding(name, "ok" if found >= goal else "warning", detail, _REMEDY * (found < goal), figures)


def _rates(rates: Beside, scale: float, unit: str) -> list[str]:
    return [f"{name}: {rate / scale:.4g} {unit}" for name, rate in rates.items() if rate]


def _ratio(amount: float | None, other: float | None) -> float | None:
    return amount / other if amount and other else None
