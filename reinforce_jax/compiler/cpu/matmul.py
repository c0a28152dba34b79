"""Rewrites of matmuls `[m, k] @ [k, n]` into the forms that a backend computes fastest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from reinforce_jax.compiler import MAX_SKINNY_SIZE
from reinforce_jax.compiler.cpu.patterns import Pattern, Rule
from reinforce_jax.compiler.supported_primitives import get_avals
from reinforce_jax.utils.jax_internals import JaxprEqn

type Axes = tuple[int, ...]

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
WITHOUT_BATCH_AXES = {"dimension_numbers": lambda dimension_numbers: not dimension_numbers[1][0]}
_MAX_TRANSPOSED_SIZE = 2**24  # elements of the operand that a row-major matmul copies
_MAX_FUSED_SIZE = 2**30  # elements of any array of a fused matmul


def has_uniform_dtype(eqn: JaxprEqn, *dtypes: str) -> bool:
    """Whether both operands and the output are non-empty, and share one of `dtypes`."""
    left, right, output = get_avals([*eqn.invars, *eqn.outvars])
    is_uniform = left.dtype == right.dtype == output.dtype and output.dtype.name in dtypes and not output.weak_type
    return is_uniform and left.size * right.size * output.size > 0


def get_matmul_sizes(eqn: JaxprEqn) -> tuple[int, int, int]:
    """`(m, k, n)` of a `dot_general` without batch axes."""
    left, right = get_avals(eqn.invars)
    k = math.prod(left.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
    return left.size // k, k, right.size // k


def reshape_to_matrix(x: jax.Array, axes: Axes, destination: int) -> jax.Array:
    """Merge `axes` of `x` into the matrix axis `destination`, and the remaining axes into the other."""
    size = math.prod(x.shape[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, range(-len(axes), 0) if destination else range(len(axes)))
    return x.reshape((-1, size) if destination else (size, -1))


def adapt_matmul(eqn: JaxprEqn, matmul: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable:
    """Adapt `matmul([m, k], [k, n])` to the operand and output shapes of `eqn`."""
    left_axes, right_axes = eqn.params["dimension_numbers"][0]
    (output,) = get_avals(eqn.outvars)
    return lambda a, b: matmul(reshape_to_matrix(a, left_axes, 1), reshape_to_matrix(b, right_axes, 0)).reshape(
        output.shape
    )


def sum_outer_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` as elementwise operations, which XLA can fuse."""
    return jnp.asarray(sum(a[:, index, None] * b[None, index] for index in range(len(b))))


def _rewrite_row_major(eqn: JaxprEqn) -> Callable | None:
    """A weight gradient contracts the leading axes of both operands, for which XLA is up to 5 times slower.

    Transposing the smaller operand first selects the fast kernel. The barriers stop XLA from undoing the transpose.
    """
    left_axes, right_axes = eqn.params["dimension_numbers"][0]
    left, right, output = get_avals([*eqn.invars, *eqn.outvars])
    leading_axes = tuple(range(len(left_axes)))
    _, k, _ = get_matmul_sizes(eqn)
    if not tuple(left_axes) == tuple(right_axes) == leading_axes or left.ndim == len(leading_axes) or k < 16:
        return None

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        transposed = jax.lax.optimization_barrier(a.reshape(k, -1).T)
        product = jax.lax.dot(transposed, b.reshape(k, -1), precision=eqn.params["precision"])
        return jax.lax.optimization_barrier(product)

    if left.size <= right.size:
        return lambda a, b: multiply(a, b).reshape(output.shape)
    return lambda a, b: multiply(b, a).T.reshape(output.shape)


def _rewrite_fused(eqn: JaxprEqn) -> Callable | None:
    """A skinny matmul, such as a first or last layer, as multiplications and sums.

    Those fuse with adjacent operations, whereas a library call writes the hidden layer to memory and reads it back.
    """
    m, k, n = get_matmul_sizes(eqn)
    if min(m, k, n) > MAX_SKINNY_SIZE:
        return None

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        if k <= MAX_SKINNY_SIZE:
            return sum_outer_products(a, b)
        if k <= 1024 and m * n <= 2**16:  # at this size, the number of kernel launches dominates
            return (a[:, :, None] * b[None]).sum(1)
        if n <= m:
            return jnp.stack([(a * b[None, :, column]).sum(1) for column in range(n)], 1)
        return jnp.stack([(a[row, :, None] * b).sum(0) for row in range(m)])

    return adapt_matmul(eqn, multiply)


def _is_cheap_to_transpose(eqn: JaxprEqn) -> bool:
    min_size = min(aval.size for aval in get_avals(eqn.invars))
    return has_uniform_dtype(eqn, *FLOAT_DTYPES) and min_size <= _MAX_TRANSPOSED_SIZE


def _is_fusible(eqn: JaxprEqn) -> bool:
    max_size = max(aval.size for aval in get_avals([*eqn.invars, *eqn.outvars]))
    return has_uniform_dtype(eqn, "float32") and max_size <= _MAX_FUSED_SIZE


ROW_MAJOR = Rule(
    "row_major_matmul", Pattern("dot_general", _is_cheap_to_transpose, WITHOUT_BATCH_AXES), _rewrite_row_major
)
FUSED = Rule("fused_matmul", Pattern("dot_general", _is_fusible, WITHOUT_BATCH_AXES), _rewrite_fused)
