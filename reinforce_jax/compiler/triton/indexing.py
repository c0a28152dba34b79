"""Dynamic indices. In global memory they are addresses; among a lane's registers they are chains of selects."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from reinforce_jax.compiler.triton import arrays
from reinforce_jax.compiler.triton.arrays import MAX_NARROW, MAX_TILE_WIDTH, apply_operation, make_array
from reinforce_jax.compiler.triton.builder import BOOL, INT, UINT, Builder, Tensor

type Starts = dict[int, Tensor]  # a window's first index, by axis; 0 on the other axes


def get_starts(builder: Builder, axes: Sequence[int], indices: Any) -> Starts:
    tensors = [builder.read(make_array(index).item()) for index in indices]
    tensors = [builder.apply("min", index, 2**31 - 1) if index.dtype == UINT else index for index in tensors]
    return {axis: builder.convert(INT, index) for axis, index in zip(axes, tensors, strict=True)}


def _require_all(builder: Builder, conditions: Sequence[Tensor]) -> np.ndarray:
    return arrays.reduce_axes(builder, "and", make_array(conditions), [0], BOOL)


def _test_bounds(builder: Builder, starts: Starts, shape: tuple, sizes: Sequence[int]) -> np.ndarray:
    conditions = [builder.apply("le", start, shape[axis] - sizes[axis]) for axis, start in starts.items()]
    return _require_all(builder, conditions + [builder.apply("ge", start, 0) for start in starts.values()])


def _slice_window(offsets: dict[int, int], sizes: Sequence[int]) -> tuple:
    return (*(slice(offsets.get(axis, 0), offsets.get(axis, 0) + size) for axis, size in enumerate(sizes)), ...)


def _flatten_index(builder: Builder, starts: Starts, shape: tuple, limits: Sequence) -> Tensor:
    """The flat index of `starts`, each clipped to between 0 and its axis's limit."""
    index = builder.emit_constant(0, INT)
    for axis, start in starts.items():
        start = builder.apply("min", builder.apply("max", start, 0), limits[axis])
        index = builder.apply("add", index, builder.apply("mul", start, math.prod(shape[axis + 1 :])))
    return index


def _mark_index(builder: Builder, index: Tensor, size: int) -> np.ndarray:
    """A one-hot vector, as tiles."""
    template, counts = (
        "{{0}} + {} == {{1}}[:, None]",
        {i: min(MAX_TILE_WIDTH, size - i) for i in range(0, size, MAX_TILE_WIDTH)},
    )
    tiles = {i: builder.emit(template.format(i), BOOL, builder.emit_columns(n), index) for i, n in counts.items()}
    return make_array([column for i, tile in tiles.items() for column in arrays.make_columns(tile, counts[i])])


def read_window(builder: Builder, operand: Any, starts: Starts, sizes: Sequence[int]) -> np.ndarray:
    """`dynamic_slice`: a window that is moved back inside `operand` if it would leave it."""
    uniform, is_static = arrays.find_uniform(operand), all(start.constant is not None for start in starts.values())
    if uniform and not (uniform.is_constant and (is_static or uniform.array.size <= MAX_NARROW)):
        return _load_window(builder, uniform, starts, sizes)
    window = arrays.get_elements(builder, operand)
    for axis, start in starts.items():
        offsets = range(window.shape[axis] - sizes[axis] + 1)
        window, *others = (window.take(range(offset, offset + sizes[axis]), axis) for offset in offsets)
        for offset, other in enumerate(others, 1):
            window = apply_operation(builder, "select", make_array(builder.apply("ge", start, offset)), other, window)
    return window[_slice_window({}, sizes)]


def _load_window(builder: Builder, uniform: arrays.Uniform, starts: Starts, sizes: Sequence[int]) -> np.ndarray:
    shape = uniform.array.shape
    limits: list = [length - size for length, size in zip(shape, sizes, strict=True)]
    if any(limits[:1]):  # as an argument, so that a short trial compiles the kernel that training runs
        builder.integers.append(limits[0])
        limits[0] = builder.emit(f"tl.full([BLOCK], n{len(builder.integers) - 1}, tl.int32)", INT)
    index, offsets = (
        _flatten_index(builder, starts, shape, limits),
        np.ravel_multi_index(tuple(np.indices(sizes)), shape),
    )
    if offsets.size > MAX_NARROW and offsets.max() < offsets.size and not uniform.is_key:
        return arrays.load_vector(builder, uniform, 0, 1, offsets.size, index).reshape(sizes)
    return arrays.map_elements(functools.partial(arrays.load_element, builder, uniform, index), offsets)


def write_window(builder: Builder, array: np.ndarray, starts: Starts, update: np.ndarray, clip: bool, name: str) -> Any:
    """`array` with `update` written, or combined by the operation `name`. Without `clip`, it is dropped if outside."""
    if update.size == 1 and array.size > 2 * MAX_NARROW and any(start.constant is None for start in starts.values()):
        index = _flatten_index(builder, starts, array.shape, [length - 1 for length in array.shape])
        is_inside = _test_bounds(builder, {} if clip else starts, array.shape, update.shape).item()
        index = builder.apply("select", is_inside, index, builder.emit_constant(-1, INT))
        is_chosen = _mark_index(builder, index, array.size).reshape(array.shape)
        new = apply_operation(builder, name, array, update) if name else update
        return apply_operation(builder, "select", is_chosen, new, array)

    def list_choices(axis: int) -> list[tuple[int, Tensor]]:
        limit = array.shape[axis] - update.shape[axis]
        start = builder.apply("min", builder.apply("max", starts[axis], 0), limit) if clip else starts[axis]
        return [(i, builder.apply("eq", start, i)) for i in range(limit + 1) if start.constant in (None, i)]

    result = array.copy()
    for choices in itertools.product(*map(list_choices, starts)):
        window = _slice_window({axis: offset for axis, (offset, _) in zip(starts, choices, strict=True)}, update.shape)
        is_chosen = _require_all(builder, [condition for _, condition in choices])
        new = apply_operation(builder, name, array[window], update) if name else update
        result[window] = apply_operation(builder, "select", is_chosen, new, result[window])
    return result


def _iterate_starts(builder: Builder, indices: np.ndarray, *axes: Sequence[int]) -> Iterator[tuple[tuple, Starts]]:
    """Each position among `indices` with its window's start. `axes` are the last three of the dimension numbers."""
    for position in np.ndindex(indices.shape[:-1]):
        batch = [builder.emit_constant(position[axis], INT) for axis in axes[2]]
        yield position, get_starts(builder, [*axes[0], *axes[1]], [*indices[position], *batch])


def emit_gather(builder: Builder, operand: Any, indices: np.ndarray, equation: Any) -> np.ndarray:
    (window_axes, _, *axes), sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, result = equation.invars[0].aval.shape, np.empty(equation.outvars[0].aval.shape, object)
    windows = np.moveaxis(result, window_axes, range(-len(window_axes), 0))  # a view
    for position, starts in _iterate_starts(builder, indices, *axes):
        window = read_window(builder, operand, starts, sizes)
        if equation.params["mode"] == GatherScatterMode.FILL_OR_DROP:
            fill = builder.emit_constant(equation.params["fill_value"] or 0, builder.read(window.flat[0]).dtype)
            window = apply_operation(
                builder, "select", _test_bounds(builder, starts, shape, sizes), window, make_array(fill)
            )
        windows[*position, ...] = window.reshape(windows.shape[len(position) :])
    return result


def emit_scatter(name: str, builder: Builder, array: Any, indices: Any, updates: Any, **params: Any) -> np.ndarray:
    (window_axes, inserted_axes, *axes), clip = params["dimension_numbers"], params["mode"] == GatherScatterMode.CLIP
    windows = np.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    for position, starts in _iterate_starts(builder, indices, *axes):
        update = np.expand_dims(windows[*position, ...], (*inserted_axes, *axes[1]))
        array = write_window(builder, array, starts, update, clip, name)
    return array


def store_rows(builder: Builder, pointer: str, rows: np.ndarray, start: Tensor) -> None:
    """Write `rows` of the active lanes to a buffer `[rows, lanes, ...]`, from row `start` on."""
    for offset, row in enumerate(rows.reshape(len(rows), -1)):
        for part in arrays.partition(row, MAX_TILE_WIDTH if len(row) > MAX_NARROW else 1):
            index = f"(({{0}} + {offset}).to(tl.int64) * lane_count + lane) * {len(row)} + {part.start}"
            operands = builder.emit(f"{pointer} + {index}", INT, start), builder.active
            if (count := len(row[part])) == 1:
                builder.emit_statement("tl.store({0}, {2}, {1})", *operands, *row[part])
            else:
                template = f"tl.store({{0}}[:, None] + {{2}}, {{3}}, {{1}}[:, None] & ({{2}} < {count}))"
                builder.emit_statement(
                    template, *operands, builder.emit_columns(count), arrays.pack_tile(builder, row[part])
                )
