"""Kernels on a CPU, in Triton's interpreter, which has no CUDA math library and expects PyTorch's tensors."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_LOCK = threading.Lock()  # the interpreter patches Triton's globals, and each CPU device calls from its own thread
_FUNCTIONS: dict[str, Callable] = {
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "popc": lambda x: np.bitwise_count(x.view(np.uint32)),
    "round": lambda x: np.copysign(np.floor(np.abs(x.astype(np.float64)) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


class _Libdevice:
    def __getattr__(self, name: str) -> Callable:
        function = _FUNCTIONS.get(name) or getattr(np, name, None) or getattr(scipy.special, name)

        def apply_function(*operands: Any) -> Any:
            arrays, dtype = [operand.handle.data for operand in operands], operands[0].dtype
            result = function(*arrays).astype(arrays[0].dtype)
            return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)))

        return apply_function


Libdevice = _Libdevice()


def run_kernel(
    kernel: Any, scalars: list[int], shapes: list, program_count: int, block_size: int, *inputs: Any
) -> list[np.ndarray]:
    # A GPU does not clear outputs either. Bytes of 255 are NaN or −1, which shows a read of what was never written.
    outputs = [np.full(x.size * x.dtype.itemsize, 1 if x.dtype == bool else 255, np.uint8) for x in shapes]
    outputs = [data.view(x.dtype).reshape(x.shape) for data, x in zip(outputs, shapes, strict=True)]
    arrays = list(map(np.ascontiguousarray, inputs))

    def make_pointer(array: np.ndarray) -> Any:
        dtype = tl.pointer_type(tl.int1 if array.dtype == bool else getattr(tl, array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), dtype), dtype)

    with _LOCK, np.errstate(all="ignore"):
        interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
        kernel[(program_count,)](*map(make_pointer, arrays), *scalars, *map(make_pointer, outputs), BLOCK=block_size)
    return outputs
