"""The devices that share a model, and programs compiled for them."""

from pallas_kernels.runtime.compilation import BackgroundCompilation, compile_together
from pallas_kernels.runtime.devices import AXIS, Devices, Spec, release, zeros
from pallas_kernels.runtime.program import Program

__all__ = ["AXIS", "BackgroundCompilation", "Devices", "Program", "Spec", "compile_together", "release", "zeros"]
