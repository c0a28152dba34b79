"""Conversion of the array arguments of the core functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from reinforce_jax.utils.conversion import convert_value


def convert_array(name: str, value: Any, dtype: DTypeLike | None = None, mask: ArrayLike | None = None) -> jax.Array:
    """`jnp.asarray(value, dtype)`, which raises a `ValueError` for a host value that `dtype` cannot represent.

    `mask` covers the leading axes. The entries where it is false are not checked.
    """
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, dtype)
    array = np.asarray(value)
    if array.dtype.itemsize < 8 or array.dtype.kind == "c":  # only 64-bit real values can overflow when narrowed
        return jnp.asarray(array, dtype)
    return jnp.asarray(convert_value(name, zero_masked(array, mask), dtype and jax.dtypes.canonicalize_dtype(dtype)))


def zero_masked(array: np.ndarray, mask: ArrayLike | None) -> np.ndarray:
    """`array` with 0 where `mask`, which covers the leading axes, is false. A traced mask is ignored."""
    if mask is None or isinstance(mask, jax.core.Tracer):
        return array
    return np.where(np.expand_dims(np.asarray(mask), tuple(range(np.ndim(mask), array.ndim))), array, 0)


def cast_to_float(array: jax.Array) -> jax.Array:
    """Cast `array` to float32, unless it is float64. Half precision is too coarse for sums and log-probabilities."""
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)
