"""The link from pinned host memory to the devices: how fast it is, and whether chunks cross it unchanged."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array

from offload import Chunk, KVLayout, KVStore, Staging, fetch_program
from specstream_jax.diagnostics.findings import Finding
from specstream_jax.diagnostics.machine import first_device
from specstream_jax.diagnostics.timing import seconds_per_call
from specstream_jax.executor.program_set import GPU

SLOW_LINK = 10e9  # bytes a second; 16 lanes of PCIe 3 deliver about 12e9
_SLOTS = GPU.transfer_chunks
_BATCHES = 8  # of distinct chunks, which together outgrow a processor's cache


class RandomChunks:
    """One layer each, offloaded by the engine's own program. Neighbours have other values."""

    def __init__(self, layout: KVLayout, count: int) -> None:
        layout = dataclasses.replace(layout, layers=1)
        store = KVStore(layout, pool_pages=_SLOTS * layout.chunk_pages, frontier_pages=1)
        pool = layout.spec(store.pool_pages)
        values = np.random.default_rng(0).standard_normal(pool.shape, np.float32)
        stored = values.astype(layout.dtype).view(pool.dtype)
        store.pool[0] = jax.device_put(stored, pool.sharding)
        pages = np.arange(store.pool_pages).reshape(_SLOTS, -1).tolist()
        offloaded = [store.copy_to_host(pages[index % _SLOTS]) for index in range(count)]
        self.layers: list[Array] = jax.block_until_ready([copy.layers[0] for copy in offloaded if copy.is_whole()])
        if len(self.layers) < count:
            raise RuntimeError("Chunks of normally distributed values could not be packed.")
        originals = np.split(stored, _SLOTS)
        self._originals = {id(layer): originals[index % _SLOTS] for index, layer in enumerate(self.layers)}

    def arrived(self, sources: Sequence[Array], slots: Sequence[Array]) -> bool:
        """Whether the first slots hold what these of `layers` were made from."""
        pairs = zip(sources, jax.device_get(slots[: len(sources)]), strict=True)
        return all(slot.tobytes() == self._originals[id(source)].tobytes() for source, slot in pairs)


def check_link() -> Iterator[Finding]:
    devices = first_device()
    on_gpu = devices.platform == "gpu"
    for index, device in enumerate(jax.local_devices() if on_gpu else jax.local_devices()[:1]):
        yield judge_link(f"link to device {index}", link_bandwidth(device), on_gpu)
    # The heads of Qwen3-8B and of Qwen3-32B.
    yield _compare_copies(KVLayout(devices, 1, 8, 128, "bfloat16", 2048 if on_gpu else 16))


def link_bandwidth(device: jax.Device) -> float:  # type: ignore[valid-type]
    """In bytes a second, for copies so large that issuing them costs nothing."""
    size = (256 if device.platform == "gpu" else 4) << 20  # type: ignore[attr-defined]
    mesh = jax.sharding.Mesh(np.array([device]), ("only",))
    host, there = (jax.NamedSharding(mesh, jax.P(), memory_kind=kind) for kind in ("pinned_host", "device"))
    pinned = jax.device_put(np.ones(size // 4, np.float32), host)
    return _eager_bandwidth([[pinned]] * 4, there)


def judge_link(name: str, bandwidth: float, on_gpu: bool) -> Finding:
    detail, figures = f"{bandwidth / 1e9:.1f} GB/s", {"bytes_per_s": bandwidth}
    if not on_gpu:
        return Finding(name, "ok", f"{detail}, but a CPU has no link, and only copies within its memory", "", figures)
    if bandwidth >= SLOW_LINK:
        return Finding(name, "ok", detail, figures=figures)
    remedy = (
        "Offloaded decoding is as slow as this link. See that `nvidia-smi -q` shows 16 lanes of PCIe 4 or later, "
        "and bind the process to the GPU's NUMA node (`nvidia-smi topo -m`, numactl)."
    )
    return Finding(name, "warning", detail, remedy, figures)


def _compare_copies(layout: KVLayout) -> Finding:
    """Transfer batches by a program into donated buffers, as the engine moves them, and by `jax.device_put`."""
    chunks = RandomChunks(layout, _BATCHES * _SLOTS)
    staging = Staging(layout, _SLOTS)
    batches = [chunks.layers[first : first + _SLOTS] for first in range(0, len(chunks.layers), _SLOTS)]
    records = [[Chunk(b"", host=(layer,)) for layer in batch] for batch in batches]
    fetch = fetch_program(layout, _SLOTS)

    def stream() -> list[Array]:
        for batch in records:
            staging.swap(fetch(*staging.issue(batch, 0)))
        return staging.current

    in_program = len(chunks.layers) * layout.chunk_bytes / seconds_per_call(stream, jax.block_until_ready)
    # Arrays of its own, since on a CPU jax 0.12 cannot copy eagerly what a program wrote to pinned memory.
    pinned = [[jax.device_put(np.ones(like.shape, like.dtype), like.sharding) for like in batch] for batch in batches]
    eager = _eager_bandwidth(pinned, staging.current[0].sharding)
    name, figures = "chunk copies", {"in_program_bytes_per_s": in_program, "eager_bytes_per_s": eager}
    if not chunks.arrived(batches[-1], staging.current):
        remedy = "Do not offload on this machine (host_kv_bytes=0). Look for errors in `nvidia-smi -q` and dmesg."
        return Finding(name, "failed", "the chunks changed on their way to the device", remedy, figures)
    detail = f"unchanged; {in_program / 1e9:.1f} GB/s in a program, {eager / 1e9:.1f} GB/s by eager device_put"
    return Finding(name, "ok", detail, figures=figures)


def _eager_bandwidth(batches: Sequence[list[Array]], sharding: jax.sharding.Sharding) -> float:
    def copy() -> None:  # waits for them all, since eager copies need not end in order
        jax.block_until_ready([jax.device_put(batch, sharding) for batch in batches])

    return sum(array.nbytes for batch in batches for array in batch) / seconds_per_call(copy, lambda _: None)
