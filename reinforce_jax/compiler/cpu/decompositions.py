"""Decomposes operations for which XLA would call a library or its runtime into operations that a kernel may contain."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reinforce_jax.compiler import MAX_SKINNY_SIZE
from reinforce_jax.compiler.cpu import matmul
from reinforce_jax.compiler.cpu.kernel_outlining import MAX_ARRAY_BYTES, is_small
from reinforce_jax.compiler.cpu.matmul import Axes, reshape_to_matrix
from reinforce_jax.compiler.cpu.noinline_call import call_without_fusion, force_row_major
from reinforce_jax.compiler.cpu.patterns import Pattern, Rule
from reinforce_jax.compiler.supported_primitives import get_avals, is_none
from reinforce_jax.utils.jax_internals import JaxprEqn, ShapedArray, jaxpr_as_fun

type Combine = Callable[[jax.Array, jax.Array], jax.Array]


def _rewrite_skinny_matmul(eqn: JaxprEqn) -> Callable | None:
    """A matmul with one very small dimension, such as a first or last layer."""
    m, k, n = matmul.get_matmul_sizes(eqn)
    left_axes, right_axes = eqn.params["dimension_numbers"][0]
    if min(m, k, n) > MAX_SKINNY_SIZE:
        return None
    if m >= 4 and min(k, n) > MAX_SKINNY_SIZE and k * n >= 2**14:
        return None  # each row would reread a matrix that does not fit the L1 cache
    if m == n == 1:
        return matmul.adapt_matmul(eqn, lambda a, b: (a * b.T).sum())

    def multiply_unrolled(a: jax.Array, b: jax.Array) -> jax.Array:
        return call_without_fusion(matmul.sum_outer_products, a, b if right_axes == (0,) else force_row_major(b))

    def multiply_vectors(a: jax.Array, b: jax.Array) -> jax.Array:
        if n <= m:
            output = jnp.stack(multiply_by_vectors(a, left_axes, list(reshape_to_matrix(b, right_axes, 1))), 1)
        else:
            output = jnp.stack(multiply_by_vectors(b, right_axes, list(reshape_to_matrix(a, left_axes, 1))))
        return output.reshape(get_avals(eqn.outvars)[0].shape)

    is_unrolled = k == 1 or (k <= MAX_SKINNY_SIZE and min(m, n) > 1)
    return matmul.adapt_matmul(eqn, multiply_unrolled) if is_unrolled else multiply_vectors


def multiply_by_vectors(x: jax.Array, axes: Axes, vectors: list[jax.Array]) -> list[jax.Array]:
    """Contract `axes` of `x` with each vector. XLA generates fast code for these products unless it fuses them."""
    # The matrix keeps its layout, unless its rows would be too short to fill a vector register.
    is_narrow = axes[0] == 0 and x.size < MAX_SKINNY_SIZE * len(vectors[0])
    contracted_axis = int(axes[0] != 0 or is_narrow)
    matrix = reshape_to_matrix(x, axes, contracted_axis)

    def multiply(matrix: jax.Array, vectors: list[jax.Array]) -> list[jax.Array]:
        return [lax.dot_general(vector, matrix, (((0,), (contracted_axis,)), ((), ()))) for vector in vectors]

    return call_without_fusion(multiply, force_row_major(matrix) if is_narrow else matrix, vectors)


def _rewrite_reduction(combine: Combine, eqn: JaxprEqn) -> Callable | None:
    """Unroll a short reduction, and turn a long sum into a product with ones."""
    axes = tuple(eqn.params["axes"])
    operand, output = get_avals([*eqn.invars, *eqn.outvars])
    length = math.prod(operand.shape[axis] for axis in axes)

    def reduce_unrolled(x: jax.Array) -> jax.Array:
        return functools.reduce(combine, jnp.moveaxis(x, axes, range(len(axes))).reshape(length, *output.shape))

    def sum_vectorized(x: jax.Array) -> jax.Array:
        if output.size > 1:
            return multiply_by_vectors(x, axes, [jnp.ones(length, x.dtype)])[0].reshape(output.shape)
        rows = call_without_fusion(lambda x: jnp.pad(x.ravel(), (0, -length % 16)).reshape(-1, 16), x)
        return rows.sum(0).sum().reshape(output.shape)

    if length <= 4:
        return reduce_unrolled
    return sum_vectorized if combine is lax.add and operand.dtype == jnp.float32 and operand.size >= 48 else None


def _rewrite_reshape(eqn: JaxprEqn) -> Callable | None:
    """Fused with its producer, a reshape that merges axes would cost an integer division for every element."""
    operand, output = get_avals([*eqn.invars, *eqn.outvars])
    input_rank, output_rank = (sum(size > 1 for size in aval.shape) for aval in (operand, output))
    if input_rank < 3 or output_rank >= input_rank:
        return None
    return lambda x: call_without_fusion(lambda x: x.reshape(output.shape), x)


def _rewrite_cumsum(eqn: JaxprEqn) -> Callable:
    def add_row(total: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = total + row
        return total, total

    def scan_rows(x: jax.Array) -> jax.Array:
        rows = jnp.moveaxis(x, eqn.params["axis"], 0)
        _, sums = lax.scan(add_row, jnp.zeros_like(rows, shape=rows.shape[1:]), rows, reverse=eqn.params["reverse"])
        return jnp.moveaxis(sums, 0, eqn.params["axis"])

    return scan_rows


def _rewrite_scatter(combine: Combine, eqn: JaxprEqn) -> Callable | None:
    """A loop that updates one slice for each index, in order."""
    dimensions = eqn.params["dimension_numbers"]
    operand, indices, updates = get_avals(eqn.invars)
    if indices.dtype != jnp.int32:
        return None
    index_axes = [axis for axis in range(updates.ndim) if axis not in dimensions.update_window_dims]
    window_sizes = (updates.shape[axis] for axis in dimensions.update_window_dims)
    collapsed_axes = (*dimensions.inserted_window_dims, *dimensions.operand_batching_dims)
    window = [1 if axis in collapsed_axes else next(window_sizes) for axis in range(operand.ndim)]
    batch_axes = list(zip(dimensions.operand_batching_dims, dimensions.scatter_indices_batching_dims, strict=True))

    def update_slice(operand: jax.Array, entry: tuple[dict[int, jax.Array], jax.Array]) -> tuple[jax.Array, None]:
        start_by_axis, update = entry
        start = [start_by_axis.get(axis, np.int32(0)) for axis in range(operand.ndim)]
        old = lax.dynamic_slice(operand, start, window, allow_negative_indices=False)  # clips the start
        new = combine(old, update)
        if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            in_bounds = [(i >= 0) & (i <= operand.shape[axis] - window[axis]) for axis, i in start_by_axis.items()]
            new = lax.select(functools.reduce(lax.bitwise_and, in_bounds, jnp.bool(True)), new, old)
        return lax.dynamic_update_slice(operand, new, start, allow_negative_indices=False), None

    def scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        starts = dict(zip(dimensions.scatter_dims_to_operand_dims, jnp.moveaxis(indices, -1, 0), strict=True))
        for operand_axis, indices_axis in batch_axes:
            starts[operand_axis] = lax.broadcasted_iota(jnp.int32, indices.shape[:-1], indices_axis)
        updates = updates.transpose(*index_axes, *dimensions.update_window_dims).reshape(-1, *window)
        return lax.scan(update_slice, operand, (jax.tree.map(jnp.ravel, starts), updates))[0]

    return scatter


class _ScanState(NamedTuple):
    iteration: jax.Array
    carry: list[jax.Array]
    stacked_outputs: list[jax.Array]


def rewrite_scan(eqn: JaxprEqn, unroll: bool = False) -> Callable:
    """A while loop whose slicing and counting are explicit, so that they can join the kernels of the body."""
    length = eqn.params["length"]
    const_count, carry_count, _ = (len(list(part)) for part in eqn.params["ft_in"].unpack())

    def scan(*args: jax.Array) -> list[jax.Array]:
        consts, scanned = args[:const_count], args[const_count + carry_count :]

        def run_iteration(state: _ScanState) -> _ScanState:
            index = length - 1 - state.iteration if eqn.params["reverse"] else state.iteration
            rows = [lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False) for x in scanned]
            outputs = jaxpr_as_fun(eqn.params["jaxpr"])(*consts, *state.carry, *rows)
            stacked_outputs = [
                lax.dynamic_update_index_in_dim(stacked, row, index, 0, allow_negative_indices=False)
                for stacked, row in zip(state.stacked_outputs, outputs[carry_count:], strict=True)
            ]
            return _ScanState(state.iteration + 1, outputs[:carry_count], stacked_outputs)

        zeros = list(map(_make_zeros, get_avals(eqn.outvars[carry_count:])))
        initial = _ScanState(jnp.zeros((), jnp.int32), list(args[const_count : const_count + carry_count]), zeros)
        if unroll:
            final = functools.reduce(lambda state, _: run_iteration(state), range(length), initial)
        else:
            final = lax.while_loop(lambda state: state.iteration < length, run_iteration, initial)
        return [*final.carry, *final.stacked_outputs]

    return scan


def _make_zeros(aval: ShapedArray) -> jax.Array:
    """Zeros of type `aval`, which inside `shard_map` includes the mesh axes that it varies over."""
    zeros = jnp.zeros(aval.shape, aval.dtype)
    varying_axes = tuple(aval.manual_axis_type.varying)
    return lax.pcast(zeros, varying_axes, to="varying") if varying_axes else zeros


def _is_small_matmul(eqn: JaxprEqn) -> bool:
    return matmul.has_uniform_dtype(eqn, "float32") and is_small(eqn)


def _is_cheap_to_copy(eqn: JaxprEqn) -> bool:
    return is_small(eqn) and get_avals(eqn.invars)[0].size <= MAX_ARRAY_BYTES // 4


def _has_int32_length(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.params["length"], int) and 0 < eqn.params["length"] < 2**31


RULES = (
    Rule("skinny_matmul", Pattern("dot_general", _is_small_matmul, matmul.WITHOUT_BATCH_AXES), _rewrite_skinny_matmul),
    Rule("reduction", Pattern("reduce_sum", is_small), functools.partial(_rewrite_reduction, lax.add)),
    Rule("reduction", Pattern("reduce_max", is_small), functools.partial(_rewrite_reduction, lax.max)),
    Rule("reduction", Pattern("reduce_min", is_small), functools.partial(_rewrite_reduction, lax.min)),
    Rule("unfused_reshape", Pattern("reshape", _is_cheap_to_copy, {"dimensions": is_none}), _rewrite_reshape),
    Rule("cumsum", Pattern("cumsum", is_small), _rewrite_cumsum),
    Rule("scatter", Pattern("scatter", is_small), functools.partial(_rewrite_scatter, lambda old, new: new)),
    Rule("scatter", Pattern("scatter-add", is_small), functools.partial(_rewrite_scatter, jnp.add)),
    Rule("scan_to_while", Pattern("scan", _has_int32_length), rewrite_scan),
)
