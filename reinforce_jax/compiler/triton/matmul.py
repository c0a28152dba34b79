"""Matrix products on the tensor cores: with weights, and summed over lanes into their gradients."""

import functools
import math
from typing import Any

import numpy as np

from reinforce_jax.compiler.triton import arrays
from reinforce_jax.compiler.triton.arrays import MAX_NARROW, MAX_TILE_WIDTH, Outer, Uniform, make_array
from reinforce_jax.compiler.triton.builder import FLOAT, INT, Builder, Tensor, get_tile_width

_MAX_RESIDENT_BYTES = 48 * 1024  # further matrices are read from the cache at every step
_MAX_SUMMED_OUTPUTS, _MAX_SUMMED_INPUTS = 4, 2  # a thinner layer takes fewer instructions and registers as sums


def _emit_dot(builder: Builder, left: Tensor, right: Tensor) -> tuple[str, Tensor, Tensor]:
    """The template of `left @ right + {2}` with its operands. The tensor cores truncate to TF32, where XLA rounds."""
    if builder.uses_tf32:
        left, right = (builder.emit("round_to_tf32({0})", FLOAT, tile) for tile in (left, right))
    return f"tl.dot({{0}}, {{1}}, {{2}}, input_precision='{'tf32' if builder.uses_tf32 else 'tf32x3'}')", left, right


def _format_block(builder: Builder, pointer: str, rows: slice, columns: slice, strides: tuple) -> tuple[str, str]:
    """The addresses and the mask of one block of a matrix."""
    row = builder.emit(f"tl.arange(0, {get_tile_width(rows.stop - rows.start)})[:, None] + {rows.start}", INT).name
    column = builder.emit(f"{{0}} + {columns.start}", INT, builder.emit_columns(columns.stop - columns.start)).name
    return (
        f"{pointer} + {row} * {strides[0]} + {column} * {strides[1]}",
        f"({row} < {rows.stop}) & ({column} < {columns.stop})",
    )


def _multiply_row(builder: Builder, row: np.ndarray, matrix: Uniform, strides: tuple[int, int]) -> np.ndarray:
    depth, width = len(row), matrix.array.size // len(row)
    multiply, add = (functools.partial(arrays.apply_operation, builder, name) for name in ("mul", "add"))
    if width <= _MAX_SUMMED_OUTPUTS:
        columns = np.stack(
            [arrays.load_vector(builder, matrix, n * strides[1], strides[0], depth) for n in range(width)]
        )
        return arrays.reduce_axes(builder, "add", multiply(row, columns), [1], FLOAT)
    if depth <= _MAX_SUMMED_INPUTS:
        rows = [arrays.load_vector(builder, matrix, k * strides[0], strides[1], width) for k in range(depth)]
        return functools.reduce(add, map(multiply, row[:, None], rows, strict=True))
    builder.resident_bytes += 4 * get_tile_width(depth) * get_tile_width(width)
    results, is_resident = [], builder.resident_bytes <= _MAX_RESIDENT_BYTES
    for start in range(0, width, MAX_TILE_WIDTH):
        count = min(MAX_TILE_WIDTH, width - start)
        product = builder.emit(f"tl.zeros([BLOCK, {get_tile_width(count)}], tl.float32)", FLOAT)
        for part in arrays.partition(row):
            address, mask = _format_block(
                builder, matrix.get_pointer(builder), part, slice(start, start + count), strides
            )
            block = builder.emit(f"permute_rows(tl.load({address}, {mask}, 0.0))", FLOAT, hoist=is_resident)
            tile = builder.emit("permute_columns({0})", FLOAT, arrays.pack_padded(builder, row[part]))
            template, *operands = _emit_dot(builder, tile, block)
            product = builder.emit(template, FLOAT, *operands, product)
        results += arrays.make_columns(product, count)
    return make_array(results)


def emit_dot_general(builder: Builder, operands: list, equation: Any) -> np.ndarray | Outer:
    """`dot_general` of `operands` that have the dtype of its result."""
    (contracted, batch), output = equation.params["dimension_numbers"], equation.outvars[0].aval
    shapes = [atom.aval.shape for atom in equation.invars]
    free = [[axis for axis in range(len(shapes[i])) if axis not in (*contracted[i], *batch[i])] for i in range(2)]
    batch_size, depth = (math.prod(shapes[0][axis] for axis in axes[0]) for axes in (batch, contracted))
    sizes = tuple(math.prod(shape[axis] for axis in axes) for shape, axes in zip(shapes, free, strict=True))

    def get_rows(side: int) -> np.ndarray:
        elements = arrays.get_elements(builder, operands[side]).transpose(*batch[side], *free[side], *contracted[side])
        return elements.reshape(batch_size, sizes[side], depth)

    if batch_size == 1 and output.dtype == FLOAT and depth:
        if depth == 1 and output.shape == sizes and min(sizes) > 1 and output.size > MAX_NARROW:
            return Outer(get_rows(0).ravel(), get_rows(1).ravel())
        for side, matrix in reversed(list(enumerate(operands))):
            strides = {(*free[side], *contracted[side]): (1, depth), (*contracted[side], *free[side]): (sizes[side], 1)}
            axes = tuple(range(len(shapes[side])))
            if isinstance(matrix, Uniform) and max(depth, sizes[side]) > MAX_NARROW and axes in strides:
                rows = np.stack([_multiply_row(builder, row, matrix, strides[axes]) for row in get_rows(1 - side)[0]])
                return (rows if side else rows.T).reshape(output.shape)
    products = arrays.apply_operation(builder, "mul", get_rows(0)[:, :, None], get_rows(1)[:, None])
    return arrays.reduce_axes(builder, "add", products, [3], output.dtype).reshape(output.shape)


def accumulate(builder: Builder, pointer: str, term: Any) -> None:
    """Add `term` of every lane to a sum that the program stores at `pointer`, after its last statement."""
    if not isinstance(term, Outer):
        vector = arrays.get_elements(builder, term).ravel()
        if len(vector) <= MAX_NARROW:
            for offset, element in enumerate(vector):
                total = builder.declare_variable(builder.emit_constant(0, FLOAT), outermost=True)
                builder.emit_statement("{0} += {1}", total, element)
                builder.epilogue.append(f"tl.store({pointer} + {offset}, tl.sum({total.name}))")
            return
        term = Outer(vector, make_array([builder.emit_constant(1, FLOAT)]))  # so a bias's sum is a product too
    # With the longer side as columns, Triton splits a tile's columns among the warps, and not only its few rows.
    order = 1 if len(term.left) <= len(term.right) else -1
    (left, right), strides = (term.left, term.right)[::order], (len(term.right), 1)[::order]
    for rows in arrays.partition(left):
        for columns in arrays.partition(right):
            tiles = [builder.expand_tile(arrays.pack_tile(builder, x), len(x)) for x in (left[rows], right[columns])]
            shape = [get_tile_width(axis.stop - axis.start) for axis in (rows, columns)]
            total = builder.declare_variable(builder.emit(f"tl.zeros({shape}, tl.float32)", FLOAT), outermost=True)
            template, *operands = _emit_dot(builder, *tiles)
            builder.emit_statement("{2} = " + template.replace("{0}", "tl.trans({0})"), *operands, total)
            address, mask = _format_block(builder, pointer, rows, columns, strides)
            builder.epilogue.append(f"tl.store({address}, {total.name}, {mask})")
