"""Finds a backend by name."""

from pallas_kernels.contract import Backend


def choose_backend(name: str, platform: str, capability: int | None = None) -> Backend:
    """`platform` is JAX's: "gpu" or "cpu". A compute `capability`, such as 90, is for a GPU that is not there."""
    if name == "pallas" or (name == "auto" and platform == "gpu"):
        from pallas_kernels.pallas_fold import PallasBackend

        return PallasBackend(platform != "gpu", capability)
    if name == "triton":
        from pallas_kernels.triton_fold import TritonBackend

        return TritonBackend(platform != "gpu", capability)
    if name in ("xla", "auto"):
        from pallas_kernels.xla_fold import XlaBackend

        return XlaBackend(most_sums=0) if platform == "gpu" else XlaBackend()
    raise ValueError(f"There is no attention backend {name!r}. Use auto, pallas, triton or xla.")
