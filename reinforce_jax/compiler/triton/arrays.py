"""One lane's arrays: NumPy arrays of `Tensor` and `Column` objects, so that moving elements costs the kernel nothing.

Runs of elements that form a tile, such as a hidden layer, are computed as a tile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from reinforce_jax.compiler.triton import builder as ir
from reinforce_jax.compiler.triton.builder import FLOAT, KEY, UINT, Builder, Column, Tensor

MAX_NARROW = 8  # elements of a vector that stay apart
MAX_TILE_WIDTH = 64  # wider vectors are several tiles, so that no weight matrix has to fit in shared memory at once
MAX_ELEMENTS = 4096
JOIN_KEY = "({0}.to(tl.uint64) << 32) | {1}.to(tl.uint64)"
make_array = functools.partial(np.asarray, dtype=object)


class Uniform:
    """An array that all lanes share, such as a weight. It stays in global memory, unless it is a small constant."""

    def __init__(self, array: Any) -> None:
        self.is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        self.is_constant = not (isinstance(array, jax.core.Tracer) or self.is_key or array.size > MAX_ELEMENTS)
        self.array = np.asarray(array) if self.is_constant else array

    def get_pointer(self, builder: Builder) -> str:
        if self.array.size >= 2**30:
            raise ir.UnsupportedProgramError(f"an array of {self.array.size:,} elements overflows 32-bit indices")
        return builder.pointers.setdefault(self, f"p{len(builder.pointers)}")


@dataclasses.dataclass(frozen=True, eq=False)
class Outer:
    """An outer product of two vectors, not evaluated: one lane's gradient of a weight matrix."""

    left: np.ndarray
    right: np.ndarray


def find_uniform(value: Any) -> Uniform | None:
    """`value` as a `Uniform`, if it is one or holds only constants."""
    if (
        isinstance(value, np.ndarray)
        and value.size
        and all(getattr(x, "constant", None) is not None for x in value.flat)
    ):
        return Uniform(np.array([element.constant for element in value.flat]).reshape(value.shape))
    return value if isinstance(value, Uniform) else None


def map_elements(function: Callable, *arrays: Any) -> np.ndarray:
    return make_array(np.frompyfunc(function, len(arrays), 1)(*arrays))


def make_columns(tile: Tensor, count: int) -> list[Column]:
    return [Column(tile, index, count) for index in range(count)]


def load_element(builder: Builder, uniform: Uniform, index: Tensor | None, offset: int) -> Tensor:
    """Element `index + offset` of the flattened `uniform`."""

    def load_word(word_count: int, word: int, dtype: np.dtype) -> Tensor:
        address = f"{uniform.get_pointer(builder)} + {offset * word_count + word}"
        if index is None:
            return builder.emit(f"tl.broadcast_to(tl.load({address}), [BLOCK])", dtype)
        return builder.emit(f"tl.load({address} + {{0}} * {word_count})", dtype, index)

    if (dtype := ir.get_element_dtype(uniform.array.dtype)) == KEY:
        return builder.emit(JOIN_KEY, KEY, load_word(2, 0, UINT), load_word(2, 1, UINT))
    return load_word(1, 0, dtype)


def load_vector(builder: Builder, uniform: Uniform, offset: int, stride: int, length: int, *index: Tensor) -> Any:
    """`length` elements of the flattened `uniform` as tiles, from `offset` plus any `index` on."""
    columns: list[Column] = []
    pointer, hoist = uniform.get_pointer(builder) + " + {1}[:, None]" * len(index), not builder.reloads_vectors
    while count := min(MAX_TILE_WIDTH, length - len(columns)):
        template = f"tl.load({pointer} + {offset + len(columns) * stride} + {{0}} * {stride}, {{0}} < {count}, 0)"
        tile = builder.emit(template, np.dtype(uniform.array.dtype), builder.emit_columns(count), *index, hoist=hoist)
        columns += make_columns(tile, count)
    return make_array(columns)


def get_elements(builder: Builder, value: Any, prefer_tiles: bool = False) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    shape = (len(value.left), len(value.right)) if isinstance(value, Outer) else value.array.shape
    if (size := math.prod(shape)) > MAX_ELEMENTS:
        raise ir.UnsupportedProgramError(f"an array of shape {list(shape)} has more than {MAX_ELEMENTS:,} elements")
    if isinstance(value, Outer):
        return apply_operation(builder, "mul", value.left[:, None], value.right[None])
    dtype, width = ir.get_element_dtype(value.array.dtype), shape[-1] if shape and shape[-1] > MAX_NARROW else size
    if prefer_tiles and dtype == FLOAT and width > MAX_NARROW:
        elements: Any = [load_vector(builder, value, offset, 1, width) for offset in range(0, size, width)]
    elif value.is_constant:
        elements = [builder.emit_constant(number, dtype) for number in value.array.flat]
    else:
        elements = [load_element(builder, value, None, offset) for offset in range(size)]
    return make_array(elements).reshape(shape)


def count_tile_columns(elements: np.ndarray, start: int = 0) -> int:
    """The number of columns of the whole tile that begins at `elements[start]`, or 0."""
    if not isinstance(first := elements[start], Column) or first.index:
        return 0
    return first.count * (list(elements[start : start + first.count]) == make_columns(first.tile, first.count))


def partition(elements: np.ndarray, max_length: int = MAX_TILE_WIDTH) -> list[slice]:
    """A vector as consecutive segments: each a whole tile, or up to `max_length` other elements."""
    segments, start = [], 0
    while start < len(elements):
        if (stop := start + count_tile_columns(elements, start)) == start:
            limit = min(start + max_length, len(elements))
            stop = next((index for index in range(start + 1, limit) if count_tile_columns(elements, index)), limit)
        segments.append(slice(start, start := stop))
    return segments


def pack_tile(builder: Builder, elements: np.ndarray) -> Tensor:
    """Up to `MAX_TILE_WIDTH` elements as one tile. Its columns past them may hold anything."""
    if count_tile_columns(elements) == len(elements):
        return elements[0].tile
    tiles = [builder.emit("{0}[:, None]", builder.read(element).dtype, element) for element in elements]
    tile, columns = tiles[0], builder.emit_columns(len(tiles))
    if len(set(tiles)) <= MAX_NARROW:
        for index, other in enumerate(tiles):
            tile = builder.apply("select", builder.emit(f"{{0}} == {index}", ir.BOOL, columns), other, tile)
        return tile

    def interleave(parts: Sequence[Tensor]) -> Tensor:
        template = f"tl.reshape(tl.join({{0}}, {{1}}), [BLOCK, {len(parts)}])"
        return (
            builder.emit(template, tile.dtype, interleave(parts[::2]), interleave(parts[1::2]))
            if parts[1:]
            else parts[0]
        )

    return interleave(tiles + [tile] * (ir.get_tile_width(len(tiles)) - len(tiles)))


def pack_padded(builder: Builder, elements: np.ndarray) -> Tensor:
    """`pack_tile` as a full `[BLOCK, width]`, with zeros past the elements."""
    tile, count = pack_tile(builder, elements), len(elements)
    if count < ir.get_tile_width(count):
        tile = builder.emit(f"tl.where({{0}} < {count}, {{1}}, 0.0)", FLOAT, builder.emit_columns(count), tile)
    return builder.expand_tile(tile, count)


def apply_function(builder: Builder, function: Callable[..., Tensor], *operands: Any) -> np.ndarray:
    """An elementwise `function` of tensors, on `operands` that broadcast against each other."""
    arrays = np.broadcast_arrays(*(get_elements(builder, operand, prefer_tiles=True) for operand in operands))
    vectors, results = [array.ravel() for array in arrays], list[Tensor | Column]()
    while (start := len(results)) < len(vectors[0]):
        if count := max(count_tile_columns(vector, start) for vector in vectors):
            results += make_columns(function(*(pack_tile(builder, x[start : start + count]) for x in vectors)), count)
        else:
            results.append(function(*(vector[start] for vector in vectors)))
    return make_array(results).reshape(arrays[0].shape)


def apply_operation(builder: Builder, name: str, *operands: Any) -> np.ndarray:
    return apply_function(builder, functools.partial(builder.apply, name), *operands)


def reduce_axes(builder: Builder, name: str, array: np.ndarray, axes: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """`array` folded over `axes` with the operation `name`."""

    def reduce_row(row: np.ndarray) -> Tensor:
        terms = list(row)
        if name == "add" and dtype == FLOAT:  # tl.max and tl.min would skip NaN
            parts = [row[segment] for segment in partition(row, 1)]
            terms = [
                builder.emit("tl.sum({0}, 1)", FLOAT, pack_padded(builder, x)) if len(x) > 1 else x[0] for x in parts
            ]
        return functools.reduce(
            functools.partial(builder.apply, name), terms or [builder.emit_constant(name in ("mul", "and"), dtype)]
        )

    array = np.moveaxis(array, axes, range(-len(axes), 0))
    shape = array.shape[: array.ndim - len(axes)]
    return make_array([reduce_row(array[*index, ...].ravel()) for index in np.ndindex(shape)]).reshape(shape)
