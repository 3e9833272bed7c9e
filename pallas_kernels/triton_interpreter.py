"""Runs a Triton kernel on NumPy arrays.

Triton's own switch, TRITON_INTERPRET, holds for a whole process, takes only PyTorch tensors, and multiplies bfloat16
values as if their bits were integers. This drives the same interpreter for one call, without those limits.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {"float32": tl.float32, "float16": tl.float16, "bfloat16": tl.bfloat16}
_TYPES |= {"int32": tl.int32, "int16": tl.int16, "uint32": tl.uint32, "uint16": tl.uint16}
_one_at_a_time = threading.Lock()  # the interpreter's state is global, and each device calls from its own thread


def interpret(
    kernel: Any, grid: tuple[int, ...], constants: dict[str, Any], updated: Sequence[Any], others: Sequence[Any]
) -> list[np.ndarray]:
    """The kernel takes `updated`, `others` and `updated` again. It writes to copies, which are returned."""
    results = [np.array(array, order="C") for array in updated]
    arrays = [*results, *map(np.ascontiguousarray, others), *results]
    with _one_at_a_time, _interpreting():
        interpreter.InterpretedFunction(kernel.fn)[grid](*map(_pointer, arrays), **constants)
    return results


def _pointer(array: np.ndarray) -> Any:
    kind = tl.pointer_type(_TYPES[array.dtype.name])
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    own_cast, own_dot = builder.cast_impl, builder.create_dot

    def widen(handle: Any) -> Any:
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def cast(handle: Any, kind: Any) -> Any:
        if kind.scalar != tl.bfloat16:
            return own_cast(widen(handle), kind)
        return interpreter.TensorHandle(widen(handle).data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **keywords)

    # The kernel's module shows the interpreter `tl`, but functions such as `tl.sum` are written against `tl.core`.
    language = interpreter._patch_lang(tl.sum.fn)
    try:
        with (
            mock.patch.object(triton.JITFunction, "__call__", call),
            mock.patch.object(builder, "cast_impl", cast),
            mock.patch.object(builder, "create_dot", lambda a, b, *rest: own_dot(widen(a), widen(b), *rest)),
        ):
            yield
    finally:
        language.restore()
