"""The primitives that act on a lane's elements. A rule takes the builder, the operands' elements and the parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from reinforce_jax.compiler.triton import indexing
from reinforce_jax.compiler.triton.arrays import JOIN_KEY, apply_function, apply_operation, make_array, map_elements
from reinforce_jax.compiler.triton.builder import FLOAT, KEY, UINT, Builder, UnsupportedProgramError

REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul"} | {f"reduce_{x}": x for x in ("max", "min", "and", "or")}


def _broadcast(_: Builder, x: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **params: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [a for a in range(len(shape)) if a not in broadcast_dimensions]), shape)


def _slice(_: Builder, x: Any, start_indices: tuple, limit_indices: tuple, strides: Any) -> np.ndarray:
    return x[*map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True), ...]


def _pad(_: Builder, x: Any, fill: np.ndarray, padding_config: tuple) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        size = x.shape[axis]
        sources = {low + index * (interior + 1): index for index in range(size)}
        extended = np.insert(x, size, fill, axis)
        x = extended.take([sources.get(i, size) for i in range(low + high + size + max(size - 1, 0) * interior)], axis)
    return x


def select_case(builder: Builder, which: np.ndarray, result: Any, *cases: Any) -> np.ndarray:
    """`select_n`. An index out of range gives the nearest case."""
    dtype = builder.read(which.flat[0]).dtype
    for index, case in enumerate(cases, 1):
        bound = make_array(builder.emit_constant(index, dtype))
        is_reached = which if dtype.kind == "b" else apply_operation(builder, "ge", which, bound)
        result = apply_operation(builder, "select", is_reached, case, result)
    return result


def convert(builder: Builder, x: Any, new_dtype: Any, **_: Any) -> np.ndarray:
    return apply_function(builder, partial(builder.convert, np.dtype(new_dtype)), x)


def _bitcast(builder: Builder, x: np.ndarray, new_dtype: np.dtype) -> np.ndarray:
    if builder.read(x.flat[0]).dtype.itemsize != new_dtype.itemsize:
        raise UnsupportedProgramError("the primitive bitcast_convert_type is supported only between equal widths")
    return apply_function(builder, partial(builder.emit, f"{{0}}.to(tl.{new_dtype}, bitcast=True)", new_dtype), x)


def _accumulate(name: str, builder: Builder, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    flip = partial(np.flip, axis=axis if reverse else ())
    return flip(np.frompyfunc(partial(builder.apply, name), 2, 1).accumulate(flip(x), axis))


def _update_slice(builder: Builder, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    return indexing.write_window(builder, x, indexing.get_starts(builder, range(x.ndim), starts), update, True, "")


def _hash(builder: Builder, keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    return map_elements(partial(builder.emit, "threefry({0}, {1})", KEY), keys, counters)


def _split_keys(builder: Builder, keys: np.ndarray, shape: tuple, **_: Any) -> np.ndarray:
    """As `jax_threefry_partitionable` defines it: the hash of each flat index."""
    counters = make_array([builder.emit_constant(index, UINT) for index in range(math.prod(shape))]).reshape(shape)
    return _hash(builder, keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _draw_bits(builder: Builder, keys: np.ndarray, bit_width: int, shape: tuple, **_: Any) -> np.ndarray:
    template, dtype = f"(({{0}} >> 32) ^ {{0}}).to(tl.uint{bit_width})", np.dtype(f"uint{bit_width}")
    return map_elements(partial(builder.emit, template, dtype), _split_keys(builder, keys, shape))


def _unwrap_keys(builder: Builder, keys: np.ndarray) -> np.ndarray:
    templates = "({0} >> 32).to(tl.uint32)", "{0}.to(tl.uint32)"
    return np.stack([map_elements(partial(builder.emit, template, UINT), keys) for template in templates], -1)


RULES: dict[str, Callable] = {
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda _, *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": convert,
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "pow": lambda builder, x, exponent: apply_operation(builder, "pow", x, convert(builder, exponent, FLOAT)),
    "random_bits": _draw_bits,
    "random_fold_in": _hash,
    "random_seed": lambda builder, seeds, impl: convert(builder, convert(builder, seeds, UINT), KEY),
    "random_split": _split_keys,
    "random_unwrap": _unwrap_keys,
    "random_wrap": lambda builder, x, impl: map_elements(partial(builder.emit, JOIN_KEY, KEY), x[..., 0], x[..., 1]),
    "reshape": lambda _, x, new_sizes, dimensions, **__: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "rev": lambda _, x, dimensions: np.flip(x, dimensions),
    "round": lambda builder, x, rounding_method: apply_operation(builder, ("round", "rint")[rounding_method], x),
    "scatter": partial(indexing.emit_scatter, ""),
    "select_n": select_case,
    "slice": _slice,
    "split": lambda _, x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda _, x, dimensions: x.squeeze(dimensions),
    "stack": lambda _, *parts, axis: np.stack(parts, axis),
    "tile": lambda _, x, reps: np.tile(x, reps),
    "transpose": lambda _, x, permutation: x.transpose(permutation),
    "unstack": lambda _, x, axis: list(map(make_array, np.moveaxis(x, axis, 0))),
    **{f"cum{name}": partial(_accumulate, REDUCTIONS[f"reduce_{name}"]) for name in ("sum", "prod", "max", "min")},
    **{f"scatter-{name}": partial(indexing.emit_scatter, name) for name in ("add", "sub", "mul", "max", "min")},
}
