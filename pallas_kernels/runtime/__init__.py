"""The devices that share a model, and programs compiled for them."""

from pallas_kernels.runtime.devices import AXIS, Devices, Program, Spec, compile_together, release

__all__ = ["AXIS", "Devices", "Program", "Spec", "compile_together", "release"]
