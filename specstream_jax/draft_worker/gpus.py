"""Asks the CUDA driver about the visible GPUs, from a child: a process can join MPS only before it starts CUDA."""

import ctypes
import json
import subprocess
import sys
import uuid
from typing import NamedTuple

_MULTIPROCESSORS = 16  # CUdevice_attribute
_MAJOR = 75
_MINOR = 76


class Gpu(NamedTuple):
    uuid: str
    memory_bytes: int
    tpcs: int
    capability: tuple[int, int]


def visible_gpus() -> list[Gpu]:
    """Empty where there is no driver."""
    asked = subprocess.run([sys.executable, "-I", __file__], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    found = json.loads(asked.stdout) if asked.returncode == 0 else []
    return [Gpu(name, memory, tpcs, (major, minor)) for name, memory, tpcs, (major, minor) in found]


def _ask_driver() -> list[Gpu]:
    cuda = ctypes.CDLL("libcuda.so.1")
    number = ctypes.c_int()

    def call(function: str, *arguments: object) -> int:
        if status := getattr(cuda, function)(*arguments):
            raise OSError(f"{function} returned {status}")
        return number.value

    def name_of(device: int) -> str:
        """As CUDA_VISIBLE_DEVICES takes it. Only the newer call tells a MIG instance from its GPU."""
        own = ctypes.create_string_buffer(16)
        parent = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2", own, device)
        call("cuDeviceGetUuid", parent, device)
        return f"{'GPU' if own.raw == parent.raw else 'MIG'}-{uuid.UUID(bytes=own.raw)}"

    call("cuInit", 0)
    gpus = []
    for index in range(call("cuDeviceGetCount", ctypes.byref(number))):
        device = call("cuDeviceGet", ctypes.byref(number), index)
        memory = ctypes.c_size_t()
        call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        multiprocessors, major, minor = (
            call("cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
            for attribute in (_MULTIPROCESSORS, _MAJOR, _MINOR)
        )
        gpus.append(Gpu(name_of(device), memory.value, multiprocessors // 2, (major, minor)))
    return gpus


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
