"""Primitives written as JAX functions of simpler ones. Each takes the equation's operands and parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import random_gamma_p


def _rank_totally(x: jax.Array) -> jax.Array:
    """Integers in IEEE's total order of the floats `x`: −NaN < −∞ < −0 < 0 < ∞ < NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, bits ^ (2**31 - 1), bits)


def _sort_by(keys: jax.Array, operands: list[jax.Array], axis: int) -> list[jax.Array]:
    """Odd-even transposition sort, which is stable, and whose code is linear in the length."""
    length = keys.shape[axis]

    def exchange_pairs(arrays: list[jax.Array], start: int) -> list[jax.Array]:
        stop = start + (length - start) // 2 * 2
        pairs = [x[start:stop].reshape((stop - start) // 2, 2, *x.shape[1:]) for x in arrays]
        is_inverted = pairs[0][:, :1] > pairs[0][:, 1:]
        ordered = [jnp.where(is_inverted, lax.rev(x, [1]), x) for x in pairs]
        return [x.at[start:stop].set(lax.collapse(new, 0, 2)) for x, new in zip(arrays, ordered, strict=True)]

    def run_iteration(state: tuple) -> tuple:
        return state[0] + 2, exchange_pairs(exchange_pairs(state[1], 0), 1)

    arrays = [jnp.moveaxis(x, axis, 0) for x in (keys, *operands)]
    _, arrays = lax.while_loop(lambda state: state[0] < length, run_iteration, (0, arrays))
    return [jnp.moveaxis(x, 0, axis) for x in arrays[1:]]


def _sort(*operands: jax.Array, dimension: int, **_: Any) -> list[jax.Array]:
    keys = operands[0]
    if jnp.issubdtype(keys.dtype, jnp.floating):  # both zeros are equal, and every NaN comes last
        keys = jnp.where(jnp.isnan(keys), jnp.nan, jnp.where(keys == 0, 0, keys))
    return _sort_by(_rank_totally(keys), list(operands), dimension)


def _top_k(x: jax.Array, k: int, axis: int, **_: Any) -> list[jax.Array]:
    descending = _sort_by(~_rank_totally(x), [x, lax.broadcasted_iota(jnp.int32, x.shape, axis)], axis)
    return [lax.slice_in_dim(array, 0, k, axis=axis) for array in descending]


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y <= 1:
        return x if y == 1 else jnp.ones_like(x) if y == 0 else 1 / _integer_pow(x, -y)
    square = _integer_pow(x * x, y // 2)
    return square * x if y % 2 else square


def _find_extreme(is_better: Callable, x: jax.Array, axes: tuple[int], index_dtype: Any) -> jax.Array:
    """The index of the first NaN, or else of the first extreme."""
    best, *others = jnp.unstack(x, axis=axes[0])
    best_index = jnp.zeros(best.shape, index_dtype)
    for index, other in enumerate(others, 1):
        replaces = is_better(other, best) | ((other != other) & (best == best))
        best, best_index = lax.select(replaces, other, best), jnp.where(replaces, index, best_index)
    return best_index


DECOMPOSITIONS: dict[str, Callable] = {
    "argmax": functools.partial(_find_extreme, lax.gt),
    "argmin": functools.partial(_find_extreme, lax.lt),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": _integer_pow,
    "le_to": lambda x, y: _rank_totally(x) <= _rank_totally(y),
    "lt_to": lambda x, y: _rank_totally(x) < _rank_totally(y),
    "random_gamma": random_gamma_p.impl,
    "sort": _sort,
    "top_k": _top_k,
}
