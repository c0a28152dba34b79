"""A jaxpr of one lane as source for a block of lanes. Only equations of the compiler's allow-list pass.

This runs inside the caller's trace, and leaves to XLA whatever is large and the same in every lane.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from reinforce_jax.compiler import supported_primitives
from reinforce_jax.compiler.cpu.decompositions import rewrite_scan
from reinforce_jax.compiler.triton import arrays, elementwise, indexing, matmul, rules
from reinforce_jax.compiler.triton.arrays import Outer, Uniform, make_array
from reinforce_jax.compiler.triton.builder import FLOAT, Builder, Tensor, UnsupportedProgramError, get_element_dtype
from reinforce_jax.compiler.triton.decompositions import DECOMPOSITIONS
from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, jaxprs_in_params
from reinforce_jax.utils.jaxpr_analysis import estimate_cost

_IDENTITIES = ("copy", "name", "optimization_barrier", "pvary", "stop_gradient")
PRIMITIVES = supported_primitives.PARAMETERS.keys() & {
    *_IDENTITIES, *supported_primitives.CALLS, *DECOMPOSITIONS, *elementwise.PRIMITIVES, *rules.RULES,
    *rules.REDUCTIONS, "cond", "dot_general", "dynamic_slice", "gather", "iota", "remat2", "scan", "while",
}  # fmt: skip
_MAX_FOLDED_CONSTANTS = 256
_MAX_UNROLLED_OPERATIONS = 600


class Output(NamedTuple):
    """A buffer or a sum of the kernel. It passes through loops as it is."""

    pointer: str


type Value = np.ndarray | Uniform | Outer | Output


def translate_jaxpr(builder: Builder, jaxpr: Jaxpr, arguments: list[Value]) -> list[Value]:
    values: dict = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(Uniform, jaxpr.consts), *arguments), strict=True))

    def read_atom(atom: Any) -> Value:
        return Uniform(np.asarray(atom.val, atom.aval.dtype)) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        results = _translate_equation(builder, equation, [read_atom(atom) for atom in equation.invars])
        values |= zip(equation.outvars, results if isinstance(results, list) else [results], strict=True)
    return [read_atom(atom) for atom in jaxpr.outvars]


def _is_large(value: Value) -> bool:
    limit = _MAX_FOLDED_CONSTANTS if getattr(value, "is_constant", False) else arrays.MAX_NARROW
    return isinstance(value, Uniform) and value.array.size > limit


def _translate_equation(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> Any:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = supported_primitives.get_avals(equation.invars), supported_primitives.get_avals(equation.outvars)
    is_supported = (
        name in PRIMITIVES
        and supported_primitives.is_supported_equation(equation)
        and supported_primitives.is_on_plain_arrays(equation)
    )
    if is_supported and name in _IDENTITIES:
        return operands
    if is_supported and (name in supported_primitives.CALLS or name == "remat2"):
        return translate_jaxpr(builder, next(jaxprs_in_params(params)), operands)
    is_for_xla = name not in supported_primitives.CONTROL_FLOW and (not is_supported or any(map(_is_large, operands)))
    if is_for_xla and all(uniforms := list(map(arrays.find_uniform, operands))):
        results = equation.primitive.bind(*(uniform.array for uniform in uniforms if uniform), **params)
        return list(map(Uniform, results if equation.primitive.multiple_results else [results]))
    if not is_supported:
        raise UnsupportedProgramError(
            f"the primitive {name} is not supported" + " with these parameters" * (name in PRIMITIVES)
        )
    dtypes = [get_element_dtype(aval.dtype) for aval in outputs]
    if not any(aval.size for aval in outputs):
        return [np.empty(aval.shape, object) for aval in outputs]
    if name == "scan" or name in DECOMPOSITIONS:
        if name == "scan":
            operation_count = params["length"] * estimate_cost(params["jaxpr"]).operations
            function = rewrite_scan(equation, unroll=operation_count <= _MAX_UNROLLED_OPERATIONS)
        else:
            function = functools.partial(DECOMPOSITIONS[name], **params)
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in inputs]
        with jax.numpy_dtype_promotion("standard"):
            jaxpr = jax.make_jaxpr(function)(*shapes)
        return translate_jaxpr(builder, jaxpr, operands)
    get_elements = functools.partial(arrays.get_elements, builder)
    match name, operands:
        case "while", _:
            return _translate_while(builder, operands, **params)
        case "cond", [index, *arguments]:
            return _translate_cond(builder, get_elements(index), arguments, params["branches"])
        case "iota", _:
            return Uniform(np.indices(outputs[0].shape)[params["dimension"]].astype(dtypes[0]))
        case "dynamic_update_slice", [Output() as buffer, rows, start, *_]:
            indexing.store_rows(builder, buffer.pointer, get_elements(rows), get_elements(start).item())
            return buffer
        case "add", [Output() as total, term]:
            with builder.schedule_early():
                matmul.accumulate(builder, total.pointer, term)
            return total
        case "transpose", [Outer() as outer] if params["permutation"] == (1, 0):
            return Outer(outer.right, outer.left)
        case "dot_general", _:
            pairs = zip(operands, inputs, strict=True)
            operands = [x if aval.dtype == dtypes[0] else rules.convert(builder, x, dtypes[0]) for x, aval in pairs]
            return matmul.emit_dot_general(builder, operands, equation)
        case "gather", [operand, indices]:
            return indexing.emit_gather(builder, operand, get_elements(indices), equation)
        case "dynamic_slice", [operand, *starts]:
            window = indexing.get_starts(builder, range(len(starts)), map(get_elements, starts))
            return indexing.read_window(builder, operand, window, params["slice_sizes"])
        case "tanh", [np.ndarray() as x] if builder.uses_tf32 and all(isinstance(e, arrays.Column) for e in x.flat):
            # A hidden layer is rounded to TF32 next, and the hardware's tanh is as exact as that.
            return arrays.apply_function(builder, functools.partial(builder.emit, "approximate_tanh({0})", FLOAT), x)
        case _, [operand] if name in rules.REDUCTIONS:
            return arrays.reduce_axes(builder, rules.REDUCTIONS[name], get_elements(operand), params["axes"], *dtypes)
        case _ if name in rules.RULES:
            result = rules.RULES[name](builder, *map(get_elements, operands), **params)
            return result if equation.primitive.multiple_results else make_array(result)
    return arrays.apply_operation(builder, name, *operands)


def _translate_cond(builder: Builder, index: np.ndarray, arguments: list[Value], branches: tuple) -> list[Value]:
    """Every branch runs, but its loops only in the lanes that chose it."""
    results = []
    for number, branch in enumerate(branches):
        with builder.restrict_lanes(builder.apply("and", builder.active, builder.apply("eq", index.item(), number))):
            results.append(translate_jaxpr(builder, branch, arguments))
    return [rules.select_case(builder, index, *cases) for cases in zip(*results, strict=True)]


def _translate_while(builder: Builder, operands: list, cond_nconsts: int, body_nconsts: int, **jaxprs: Jaxpr) -> list:
    """The loop ends with its last lane. The carry of a lane that ended earlier stays as it is."""
    const_count, avals = cond_nconsts + body_nconsts, supported_primitives.get_avals(jaxprs["body_jaxpr"].outvars)

    def test_condition(carry: list[Value]) -> Tensor:
        (condition,) = translate_jaxpr(builder, jaxprs["cond_jaxpr"], operands[:cond_nconsts] + carry)
        return builder.apply("and", builder.active, arrays.get_elements(builder, condition).item())

    def pack_value(value: Value, aval: Any) -> list[tuple[Tensor, int]]:
        """The tensors that hold `value`, each with its number of columns, or 0. A wide vector is carried as tiles."""
        vector = make_array([]) if isinstance(value, Output) else arrays.get_elements(builder, value).ravel()
        if aval.ndim != 1 or len(vector) <= arrays.MAX_NARROW:
            return [(builder.read(element), 0) for element in vector]
        parts = np.split(vector, range(arrays.MAX_TILE_WIDTH, len(vector), arrays.MAX_TILE_WIDTH))
        return [(builder.expand_tile(arrays.pack_tile(builder, part), len(part)), len(part)) for part in parts]

    carry, variables = operands[const_count:], []
    running = builder.declare_variable(test_condition(carry))
    for index, aval in enumerate(avals):
        pairs = [(builder.declare_variable(tensor), count) for tensor, count in pack_value(carry[index], aval)]
        elements = [x for tensor, n in pairs for x in make_array(arrays.make_columns(tensor, n) or [tensor])]
        carry[index] = make_array(elements).reshape(aval.shape) if elements else carry[index]
        variables += [tensor for tensor, _ in pairs]
    with builder.emit_loop(running):
        following = translate_jaxpr(builder, jaxprs["body_jaxpr"], operands[cond_nconsts:const_count] + carry)
        pairs = [pair for value, aval in zip(following, avals, strict=True) for pair in pack_value(value, aval)]
        masks = running, builder.emit("{0}[:, None]", running.dtype, running)
        updates = [
            builder.apply("select", masks[n > 0], new, old) for (new, n), old in zip(pairs, variables, strict=True)
        ]
        for assignment in zip([*variables, running], [*updates, test_condition(following)], strict=True):
            builder.emit_statement("{0} = {1}", *assignment)
    return carry
