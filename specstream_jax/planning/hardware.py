"""GPUs and links, as their data sheets describe them."""

import dataclasses
from dataclasses import dataclass

from specstream_jax.core import checks
from specstream_jax.core.sizes import parse_bytes

LINKS = {"pcie3": 15.75, "pcie4": 31.5, "pcie5": 63.0}  # GB/s one way: 16 lanes, less the 128b/130b coding
DISK_BANDWIDTH = 3.0  # GB/s that a disk is assumed to read: an NVMe SSD on four lanes of PCIe 3


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes, as nvidia-smi reports them
    bandwidth: float  # of that memory, in GB/s
    tflops: float  # dense bfloat16: half of the figure "with sparsity"
    link: float  # from the host to this GPU, in GB/s
    capability: int = 90  # compute capability. For a card outside the table, the engine's usual buckets


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100-40gb", 40960 << 20, 1555, 312, LINKS["pcie4"], 80),
        Gpu("a100-80gb", 81920 << 20, 2039, 312, LINKS["pcie4"], 80),  # SXM
        Gpu("a800", 81920 << 20, 1935, 312, LINKS["pcie4"], 80),  # 80 GB PCIe, the paper's
        Gpu("h100", 81559 << 20, 3350, 989, LINKS["pcie5"], 90),  # SXM
        Gpu("h200", 143771 << 20, 4800, 989, LINKS["pcie5"], 90),  # SXM
        Gpu("l40s", 46068 << 20, 864, 362, LINKS["pcie4"], 89),
        Gpu("l4", 23034 << 20, 300, 121, LINKS["pcie4"], 89),
        # A GeForce card sums in float32, as the engine does, at half of the rate that is advertised for float16.
        Gpu("rtx3090", 24576 << 20, 936, 71, LINKS["pcie4"], 86),
        Gpu("rtx4090", 24564 << 20, 1008, 165, LINKS["pcie4"], 89),
        Gpu("rtx5090", 32607 << 20, 1792, 210, LINKS["pcie5"], 120),
    )
}


def choose_gpu(
    name: str | None,
    memory: int | str | None = None,
    bandwidth: float | None = None,
    tflops: float | None = None,
    link: float | str | None = None,
) -> Gpu:
    """A card of the table with any of its figures replaced, or with all four, any card."""
    given = {
        "memory": None if memory is None else parse_bytes("gpu_memory", memory),
        "bandwidth": None if bandwidth is None else checks.number("gpu_bandwidth", bandwidth, 0, above=True),
        "tflops": None if tflops is None else checks.number("gpu_tflops", tflops, 0, above=True),
        "link": None if link is None else _link(link),
    }
    figures: dict = {figure: value for figure, value in given.items() if value is not None}
    if name is not None and name.lower() in GPUS:
        return dataclasses.replace(GPUS[name.lower()], **figures)
    if len(figures) < len(given):
        raise ValueError(
            f"{f'The GPU {name!r} is not in the table' if name else 'No GPU was given'}. Set gpu to one of "
            f"{', '.join(GPUS)}, or give all of gpu_memory, gpu_bandwidth, gpu_tflops and link."
        )
    return Gpu(name or "GPU", **figures)


def _link(link: float | str) -> float:
    try:
        return checks.number("link", LINKS.get(str(link).lower()) or float(link), 0, above=True)
    except ValueError:
        raise checks.invalid("link", link, f"one of {', '.join(LINKS)}, or a number of GB/s above 0") from None
