"""Tracing of functions, and static analysis of their jaxprs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from reinforce_jax.utils.typing import PyTree

if TYPE_CHECKING:
    from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Literal, Var

_DATA_MOVEMENT_PRIMITIVES = {
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reshape", "rev", "select_n",
    "slice", "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
_COPY_PRIMITIVES = {"copy", "random_unwrap", "random_wrap", "stop_gradient", "transpose"}


def find_binary_outputs(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it provably holds only 0 and 1, because it consists of cast or rearranged booleans."""
    return _propagate_marks(jaxpr, [], dtype_kinds="b", source_primitives=())


def find_sparse_outputs(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it is likely to be sparse, because it comes from integers or from indexed updates."""
    return _propagate_marks(jaxpr, [], dtype_kinds="biu", source_primitives=("scatter", "dynamic_update_slice"))


def _propagate_marks(
    jaxpr: Jaxpr, input_marks: list[bool], dtype_kinds: str, source_primitives: tuple[str, ...]
) -> list[bool]:
    """For each output, whether it only casts and rearranges marked values.

    The initial marks are `input_marks`, arrays of NumPy's `dtype_kinds`, and the results of `source_primitives`.
    """
    marked_ids = {id(var) for var, mark in zip(jaxpr.invars, input_marks, strict=False) if mark}

    def is_marked(var: Var | Literal) -> bool:
        dtype = getattr(var.aval, "dtype", None)
        return id(var) in marked_ids or (isinstance(dtype, np.dtype) and dtype.kind in dtype_kinds)

    for equation in jaxpr.eqns:
        name, operand_marks = equation.primitive.name, [is_marked(var) for var in equation.invars]
        if name == "jit":
            result_marks = _propagate_marks(equation.params["jaxpr"], operand_marks, dtype_kinds, source_primitives)
            marked_ids.update(id(var) for var, mark in zip(equation.outvars, result_marks, strict=True) if mark)
        elif name.startswith(source_primitives) or (name in _DATA_MOVEMENT_PRIMITIVES and all(operand_marks)):
            marked_ids.update(map(id, equation.outvars))
    return [is_marked(var) for var in jaxpr.outvars]


def is_copy_only(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` only transposes values and forwards them through calls and loops."""
    for equation in jaxpr.eqns:
        subjaxprs = _get_subjaxprs(equation)
        if not (all(map(is_copy_only, subjaxprs)) if subjaxprs else equation.primitive.name in _COPY_PRIMITIVES):
            return False
    return True


def _get_subjaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    values = [item for value in equation.params.values() for item in (value if type(value) is tuple else [value])]
    return [value for value in values if hasattr(value, "eqns")]


class CostEstimate(NamedTuple):
    """The approximate cost of a jaxpr. The body of a loop with an unknown trip count is counted once."""

    operations: int = 0
    elements: int = 0  # array elements that the operations write


def estimate_cost(jaxpr: Jaxpr) -> CostEstimate:
    operations = elements = 0
    for equation in jaxpr.eqns:
        costs = [estimate_cost(subjaxpr) for subjaxpr in _get_subjaxprs(equation)]
        output_size = sum(getattr(var.aval, "size", 0) for var in equation.outvars)
        trip_count = equation.params.get("length", 1)
        operations += trip_count * (1 + sum(cost.operations for cost in costs))
        elements += trip_count * (sum(cost.elements for cost in costs) if costs else output_size)
    return CostEstimate(operations, elements)


def find_forwarded_inputs(function: Callable, tree: PyTree, *args: PyTree) -> list[bool]:
    """For each leaf of `tree`, whether `function(tree, *args)` returns it unchanged at the same leaf index."""
    jaxpr = jax.make_jaxpr(function)(tree, *args)
    return [outvar is invar for outvar, invar in zip(jaxpr.outvars, jaxpr.invars, strict=False)]


def trace_function(function: Callable, *args: PyTree) -> tuple[Jaxpr, Any]:
    """The jaxpr of `function` over the leaves of `args`, and the tree structure of its result."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*args)
    return jaxpr, jax.tree.structure(result)
