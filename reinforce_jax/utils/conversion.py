"""The conversion of values that enter from NumPy, Gymnasium, a config or a checkpoint.

NumPy's casts and JAX's narrowing to 32 bits both wrap integers around and turn large floats into infinities silently.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike


def convert_value(name: str, value: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """`value` as a NumPy array of `dtype`. An array that already has that dtype is not copied.

    An integer or boolean dtype must hold every entry exactly. A floating-point dtype may round an entry, but must hold
    its magnitude. Anything else raises a `ValueError` that names `name`.

    Without `dtype`, the result has the dtype that JAX would give `value`, or JAX's default floating-point dtype for
    integers that are out of that dtype's range.

    >>> convert_value("count", 3).dtype, convert_value("count", 3_000_000_000).dtype
    (dtype('int32'), dtype('float32'))
    """
    array = np.asarray(value)
    if dtype is not None and array.dtype == dtype:
        return array
    if array.dtype == object and all(isinstance(entry, int | float) for entry in array.flat):
        try:  # NumPy has no integer dtype for more than 64 bits
            array = array.astype(np.float64)
        except OverflowError as error:
            raise ValueError(f"{name} holds an integer that is out of the range of float64. Rescale it.") from error
    if _get_range(array.dtype) is None:
        raise ValueError(f"{name} is {value!r}. Pass a real number, a boolean, or an array of them.")
    if dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype.kind in "iu" and _find_unrepresentable(array, dtype) is not None:
            dtype = jax.dtypes.canonicalize_dtype(float)
    dtype = np.dtype(dtype)
    if (entry := _find_unrepresentable(array, dtype)) is not None:
        raise ValueError(
            f"{name} holds {entry!r}, which {dtype} cannot represent. Rescale it, or use a dtype that can. "
            "JAX has 64-bit dtypes only with JAX_ENABLE_X64=1."
        )
    return array.astype(dtype, copy=False)


@functools.cache
def _get_range(dtype: np.dtype) -> tuple[float, float] | None:
    """The lowest and highest finite values, as Python ints unless `dtype` is floating-point. None if it is not real."""
    if dtype.kind == "b":
        return 0, 1
    if jnp.issubdtype(dtype, jnp.floating):
        return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    return (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)) if dtype.kind in "iu" else None


def _find_unrepresentable(array: np.ndarray, dtype: np.dtype) -> float | None:
    """An entry of `array` that a cast to `dtype` would corrupt, or None."""
    source_range, target_range = _get_range(array.dtype), _get_range(dtype)
    if source_range is None or target_range is None:
        raise ValueError(f"Cannot convert {array.dtype} to {dtype}. Use boolean, integer or floating-point dtypes.")
    (source_low, source_high), (low, high) = source_range, target_range
    is_integer = isinstance(high, int)
    if is_integer and isinstance(source_high, float):
        if (is_inexact := ~np.isfinite(array) | (array != np.trunc(array))).any():
            return float(array[is_inexact][0])
    elif low <= source_low and source_high <= high:
        return None
    # Python compares ints with floats exactly, and on a few entries it is faster than NumPy's reductions.
    if array.size > 32:
        array = array[np.isfinite(array)] if isinstance(source_high, float) else array
        array = np.array([array.min(initial=0), array.max(initial=0)])
    for entry in array.ravel().tolist():
        if not low <= entry <= high and math.isfinite(entry):
            return entry
    return None
