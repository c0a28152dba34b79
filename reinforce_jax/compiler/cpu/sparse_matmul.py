"""Finds layers on sparse inputs, such as grids and one-hot codes, and sums only the weight rows of nonzero inputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from reinforce_jax.compiler import SPARSE_MARK
from reinforce_jax.compiler.cpu import bitsets, convolutions, matmul, sparse_convolution
from reinforce_jax.compiler.cpu.kernel_outlining import has_kernel_dtypes
from reinforce_jax.compiler.cpu.noinline_call import force_row_major
from reinforce_jax.compiler.cpu.patterns import (
    Pattern,
    Replacement,
    Rule,
    make_rewrite_pass,
    replace_equations,
    trace_replacement,
)
from reinforce_jax.compiler.passes import filter_variables, iterate_equations
from reinforce_jax.compiler.supported_primitives import allow_tuple_of, allow_values, get_avals, is_none
from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Var

_MIN_INPUT_COUNT = 128  # with fewer inputs or outputs, the dense matmul is as fast
_MIN_OUTPUT_COUNT = 16
_MAX_STEP_PATCHES_SIZE = 2**14  # elements for one step, so that a microbatch stays within the later passes' bounds
_MAX_OPERAND_SIZE = 2**22  # elements; XLA multithreads a dense matmul of larger operands


def _is_bounded_matmul(eqn: JaxprEqn) -> bool:
    are_matrices = all(aval.ndim == 2 and aval.size <= _MAX_OPERAND_SIZE for aval in get_avals(eqn.invars))
    return are_matrices and matmul.has_uniform_dtype(eqn, "float32")


def _is_bounded_convolution(eqn: JaxprEqn) -> bool:
    are_bounded = all(aval.size <= _MAX_OPERAND_SIZE for aval in get_avals([*eqn.invars, *eqn.outvars]))
    return are_bounded and matmul.has_uniform_dtype(eqn, "float32") and convolutions.has_small_patches(eqn)


def _only_adds_axes(eqn: JaxprEqn) -> bool:
    return has_kernel_dtypes(eqn) and get_avals(eqn.invars)[0].size == get_avals(eqn.outvars)[0].size


_UNIT_STRIDES = dict.fromkeys(("window_strides", "rhs_dilation"), allow_tuple_of(allow_values(1)))
_CONVOLUTION = Pattern("conv_general_dilated", _is_bounded_convolution, _UNIT_STRIDES)
_MATMUL = Pattern("dot_general", _is_bounded_matmul, matmul.WITHOUT_BATCH_AXES)
_CONCATENATION = Pattern("concatenate", has_kernel_dtypes)
_SPARSE_HINT = Pattern("name", has_kernel_dtypes, {"name": allow_values(SPARSE_MARK)})
# These preserve zeros and ones, and their order.
_VALUE_PRESERVING = (
    _SPARSE_HINT,
    Pattern("convert_element_type", has_kernel_dtypes),
    Pattern("reshape", has_kernel_dtypes, {"dimensions": is_none}),
    Pattern("broadcast_in_dim", _only_adds_axes, {"broadcast_dimensions": lambda axes: list(axes) == sorted(axes)}),
)


def _find_sparse_sources(jaxpr: Jaxpr) -> dict[Var, Var]:
    """Map each array that is probably sparse to the boolean array that it was cast from, or else to itself."""
    sources: dict[Var, Var] = {}
    for eqn in iterate_equations(jaxpr):
        inputs = filter_variables(eqn.invars)
        if inputs and any(pattern.matches(eqn) for pattern in _VALUE_PRESERVING):
            source = sources.get(inputs[0], inputs[0])
            if get_avals([source])[0].dtype == bool:
                sources[eqn.outvars[0]] = source
            elif inputs[0] in sources or _SPARSE_HINT.matches(eqn):
                sources[eqn.outvars[0]] = eqn.outvars[0]
        elif _CONCATENATION.matches(eqn):  # such as a grid with a few dense features appended
            dense_size = sum(aval.size for aval in get_avals([var for var in inputs if var not in sources]))
            if 2 * bitsets.MIN_ENTRIES_PER_NONZERO * dense_size <= get_avals(eqn.outvars)[0].size:
                sources[eqn.outvars[0]] = eqn.outvars[0]
    return sources


def rewrite_sparse_layers(jaxpr: Jaxpr) -> Jaxpr:
    """Make the matmuls and convolutions of booleans, or of arrays from `mark_sparse`, skip the zeros."""
    sources = _find_sparse_sources(jaxpr)

    def find_replacement(eqn: JaxprEqn) -> Replacement | None:
        inputs = filter_variables(eqn.invars)
        if len(inputs) == 2 and _MATMUL.matches(eqn):
            for index, operand in enumerate(inputs):
                if operand in sources and (multiply := rewrite_sparse_matmul(eqn, index)):
                    return trace_replacement(eqn, multiply, [sources[operand], inputs[1 - index]])
        elif _is_sparse_convolution(eqn, sources) and (convolve := sparse_convolution.rewrite_sparse_convolution(eqn)):
            return trace_replacement(eqn, convolve, [sources[inputs[0]], inputs[1]])
        return None

    return replace_equations(jaxpr, find_replacement)


def rewrite_dense_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    """Apply im2col to one step, before autodiff. Small sparse convolutions are left for `rewrite_sparse_layers`."""
    sources = _find_sparse_sources(jaxpr)

    def is_dense(eqn: JaxprEqn) -> bool:
        is_small = convolutions.count_patch_elements(eqn) <= _MAX_STEP_PATCHES_SIZE
        return convolutions.has_small_patches(eqn) and not (is_small and _is_sparse_convolution(eqn, sources))

    rule = Rule("im2col_before_autodiff", Pattern("conv_general_dilated", is_dense), convolutions.IM2COL.rewrite)
    return make_rewrite_pass(rule)(jaxpr)


def _is_sparse_convolution(eqn: JaxprEqn, sources: dict[Var, Var]) -> bool:
    inputs = filter_variables(eqn.invars)
    return len(inputs) == 2 and inputs[0] in sources and _CONVOLUTION.matches(eqn)


def rewrite_sparse_matmul(eqn: JaxprEqn, sparse_index: int) -> Callable | None:
    """A layer `[steps, inputs] @ [inputs, outputs]` or its weight gradient, with operand `sparse_index` sparse."""
    sparse_aval, dense_aval = get_avals([eqn.invars[sparse_index], eqn.invars[1 - sparse_index]])
    contracted_axes = eqn.params["dimension_numbers"][0]
    is_narrow = sparse_aval.shape[1] < _MIN_INPUT_COUNT or dense_aval.shape[1] < _MIN_OUTPUT_COUNT
    if is_narrow or tuple(contracted_axes[1 - sparse_index]) != (0,):
        return None
    (axis,) = contracted_axes[sparse_index]

    def multiply(sparse: jax.Array, dense: jax.Array) -> jax.Array:
        sparse = sparse.reshape(sparse_aval.shape)
        words = bitsets.pack_bits(sparse.astype(bool), axis)

        def compute_output_row(row_words: jax.Array, row_index: jax.Array) -> jax.Array:
            def add_row(total: jax.Array, position: jax.Array) -> jax.Array:
                if sparse.dtype == bool:
                    return total + bitsets.get_row(dense, position)
                indices = (row_index, position) if axis else (position, row_index)
                return total + bitsets.get_row(dense, position) * bitsets.get_entry(sparse, *indices)

            # Unrolled, because every iteration loads and stores the total.
            return bitsets.fold_set_bits(row_words, add_row, jnp.zeros_like(dense, shape=dense.shape[1:]), (4, 1))

        def multiply_sparse() -> jax.Array:
            return lax.map(lambda row: compute_output_row(*row), (words, lax.iota(jnp.int32, len(words))))

        def multiply_dense() -> jax.Array:
            rows = sparse if axis else force_row_major(sparse.T)
            return jnp.dot(rows.astype(dense.dtype), dense, precision=eqn.params["precision"])

        # Zero times infinity is NaN, so only finite rows may be skipped.
        can_skip = bitsets.is_sparse_enough(words, sparse) & bitsets.has_finite_sums(dense)
        output = lax.cond(can_skip, multiply_sparse, multiply_dense)
        return output.T if sparse_index else output

    return multiply
