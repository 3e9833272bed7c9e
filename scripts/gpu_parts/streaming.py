"""How much of the link a streamed round keeps busy."""

from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.runtime import Devices
from scripts.gpu_parts import configs
from scripts.gpu_parts.rounds import Load, Round
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.link import link_bandwidth
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.diagnostics.timing import seconds_per_call


def target_round(devices: Devices, packs: bool) -> Round:
    """Qwen3-8B verifies 8 tokens for each of 8 requests of 16K tokens.

    Packed, it is the engine's default, and also refreshes a draft copy. Raw, it shows the link without either.
    """
    share = 0.2 if packs else 0.0
    if devices.platform == "gpu":
        return Round(configs.QWEN3_8B, Load(8, 8, 8, 2048, 512, share), devices, packs)
    return Round(configs.SMALL, Load(2, 2, 4, 16, 16, share), devices, packs)


def hybrid_round(devices: Devices) -> Round:
    """Qwen3.6-27B verifies 8 tokens for each of 2 requests of 64K tokens, packed."""
    if devices.platform == "gpu":
        return Round(configs.QWEN3_6_27B, Load(2, 8, 32, 2048, 512), devices, packs=True)
    return Round(configs.SMALL_HYBRID, Load(2, 2, 4, 16, 16), devices, packs=True)


def round_seconds(round_: Round) -> float:
    """Each ends before the next is planned, as in the engine."""
    return seconds_per_call(lambda: jax.block_until_ready(round_.start().finish()), lambda _: None)


def measure_round(packs: bool) -> Iterator[Finding]:
    name = f"streamed round, {'packed and refreshing the draft copy' if packs else 'raw'}"
    yield _measure(name, "engine", target_round(first_device(), packs))


def measure_hybrid_round() -> Iterator[Finding]:
    yield _measure("streamed round of a hybrid, packed", "hybrid", hybrid_round(first_device()))


def _measure(name: str, subject: str, round_: Round) -> Finding:
    link = link_bandwidth(jax.local_devices()[0])
    seconds = round_seconds(round_)
    layout = round_.shape.layout
    speed = round_.streamed_bytes / seconds
    history = speed * layout.chunk_bytes / layout.offloaded_bytes
    figures: dict[str, Any] = {
        "subject": subject,
        "seconds": seconds,
        "bytes_per_s": speed,
        "history_bytes_per_s": history,
    }
    figures |= {"packs": layout.packs, "link_bytes_per_s": link, "share_of_link": speed / link}
    detail = f"{speed / 1e9:.3g} GB/s, {speed / link:.0%} of the link's {link / 1e9:.1f}"
    if layout.packs:
        detail += f"; {history / 1e9:.3g} GB/s once unpacked"
    remedy = "Report this with the JSON result."
    if not round_.last_batch_arrived():
        return Finding(name, "failed", "the chunks changed on their way", remedy, figures)
    if round_.shape.copy and not round_.copy_is_full():
        return Finding(name, "failed", "the refresh left cells empty", remedy, figures)
    return Finding(name, "ok", detail, figures=figures)
