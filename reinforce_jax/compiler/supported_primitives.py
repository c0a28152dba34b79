"""The allow-list of equations. No pass rewrites, moves, outlines or descends into any other equation.

`PARAMETERS` maps each primitive's parameters to predicates on their values. An equation with an unlisted parameter or
a rejected value is left to JAX, so a parameter that a new JAX adds cannot make a pass incorrect.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
from jax import lax

from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Literal, ShapedArray, Var

Atom = Var | Literal
type ParameterPredicate = Callable[[Any], bool]
type ParameterPredicates = Mapping[str, ParameterPredicate]


def allow_values(*values: object) -> ParameterPredicate:
    return lambda value: value in values


def allow_tuple_of(predicate: ParameterPredicate) -> ParameterPredicate:
    return lambda values: isinstance(values, tuple) and all(map(predicate, values))


def is_none(value: object) -> bool:
    return value is None


def _allow_any(*names: str) -> dict[str, ParameterPredicate]:
    """For parameters, such as axes and shapes, whose every value the passes handle."""
    return dict.fromkeys(names, lambda value: True)


def _allow_fields(*names: str) -> ParameterPredicate:
    return lambda value: getattr(value, "_fields", None) == names


def _is_replicated(sharding: object) -> bool:
    if isinstance(sharding, jax.NamedSharding):
        return not any(sharding.spec) and not sharding.spec.unreduced and not sharding.spec.reduced
    return sharding is None


def _is_unspecified(sharding: object) -> bool:
    return type(sharding).__name__ == "UnspecifiedValue"


def _is_plain_precision(precision: object) -> bool:
    """A `lax.Precision` only permits extra rounding, whereas a `lax.DotAlgorithm` prescribes it."""
    return precision is None or allow_tuple_of(lambda side: isinstance(side, lax.Precision))(precision)


def _allow_update(name: str) -> ParameterPredicate:
    def matches(update: Jaxpr) -> bool:
        equations = [(eqn.primitive.name, eqn.invars, eqn.outvars) for eqn in update.eqns]
        return equations == [(name, update.invars, update.outvars)]

    return matches


def _allow_part_count(count: int) -> ParameterPredicate:
    return lambda tree: len(tree.unpack()) == count


_REPLICATED = {"sharding": _is_replicated, "out_sharding": _is_replicated}
_MATMUL = _REPLICATED | {"precision": _is_plain_precision} | _allow_any("preferred_element_type")
_INDEXING = _REPLICATED | _allow_any("indices_are_sorted", "unique_indices")
_INDEXING["mode"] = allow_values(
    *(lax.GatherScatterMode[name] for name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"))
)
_SCATTER = _INDEXING | {
    "update_consts": lambda consts: len(consts) == 0,
    "dimension_numbers": _allow_fields(
        "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "operand_batching_dims",
        "scatter_indices_batching_dims",
    ),
}  # fmt: skip

_WITHOUT_PARAMETERS = (
    "abs", "add", "add_any", "and", "atan2", "ceil", "clamp", "div", "dynamic_update_slice", "eq", "erf", "erf_inv",
    "floor", "ge", "gt", "is_finite", "le", "lt", "max", "min", "ne", "neg", "not", "or", "population_count", "pow",
    "random_fold_in", "rem", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign",
    "square", "sub", "xor",
)  # fmt: skip
_APPROXIMATED = ("cos", "exp", "exp2", "expm1", "log", "log1p", "logistic", "rsqrt", "sin", "sqrt", "tan", "tanh")

# XLA generates the code for these at any size.
ARITHMETIC: dict[str, ParameterPredicates] = {
    **{name: {} for name in _WITHOUT_PARAMETERS},
    **{name: {"accuracy": is_none} for name in _APPROXIMATED},
    "argmax": _allow_any("axes", "index_dtype"),
    "argmin": _allow_any("axes", "index_dtype"),
    "bitcast_convert_type": _allow_any("new_dtype"),
    "concatenate": _allow_any("dimension"),
    "dynamic_slice": _allow_any("slice_sizes"),
    "gather": _INDEXING | _allow_any("dimension_numbers", "slice_sizes", "fill_value"),
    "integer_pow": _allow_any("y"),
    "mul": {"out_dtype": is_none},
    "pad": _allow_any("padding_config"),
    "random_bits": _REPLICATED | _allow_any("bit_width", "shape") | {"num_streams": allow_values(1)},
    "random_seed": _allow_any("impl"),
    "random_split": _REPLICATED | _allow_any("shape"),
    "reduce_and": _REPLICATED | _allow_any("axes"),
    "reduce_or": _REPLICATED | _allow_any("axes"),
    "rev": _allow_any("dimensions"),
    "round": _allow_any("rounding_method"),
    "split": _allow_any("sizes", "axis"),
    "stack": _allow_any("axis"),
    "tile": _allow_any("reps"),
    "unstack": _allow_any("axis"),
}
# These generate almost no code.
VIEWS: dict[str, ParameterPredicates] = {
    **{name: {} for name in ("copy", "optimization_barrier", "random_unwrap", "stop_gradient")},
    "broadcast_in_dim": _REPLICATED | _allow_any("shape", "broadcast_dimensions"),
    "convert_element_type": _REPLICATED | _allow_any("new_dtype", "weak_type"),
    "iota": _REPLICATED | _allow_any("dtype", "shape", "dimension"),
    "name": _allow_any("name"),
    "pvary": _allow_any("axes"),
    "random_wrap": _allow_any("impl"),
    "reshape": _REPLICATED | _allow_any("new_sizes", "dimensions"),
    "slice": _allow_any("start_indices", "limit_indices", "strides"),
    "squeeze": _allow_any("dimensions"),
    "transpose": _allow_any("permutation"),
}
REDUCTIONS: dict[str, ParameterPredicates] = {
    name: _REPLICATED | _allow_any("axes") for name in ("reduce_sum", "reduce_max", "reduce_min")
}
# XLA calls a library or its runtime for these.
LIBRARY: dict[str, ParameterPredicates] = {
    "conv_general_dilated": {
        **_MATMUL,
        **_allow_any("window_strides", "padding", "rhs_dilation"),
        "dimension_numbers": _allow_fields("lhs_spec", "rhs_spec", "out_spec"),
        "lhs_dilation": allow_tuple_of(allow_values(1)),
        "feature_group_count": allow_values(1),
        "batch_group_count": allow_values(1),
    },
    "cumsum": _allow_any("axis", "reverse"),
    "dot_general": _MATMUL | _allow_any("dimension_numbers"),
    "scatter": _SCATTER | {"update_jaxpr": is_none},  # `x.at[i].apply(f)` keeps `f` there
    "scatter-add": _SCATTER | {"update_jaxpr": _allow_update("add")},
    "sort": _allow_any("dimension") | {"is_stable": allow_values(True), "num_keys": allow_values(1)},
}
# Only the Triton back end uses these.
TRITON_ONLY: dict[str, ParameterPredicates] = {
    **{name: {} for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "lgamma", "sinh")},
    **{name: {} for name in ("le_to", "lt_to", "nextafter", "one_minus_square")},
    **{name: _allow_any("axis", "reverse") for name in ("cummax", "cummin", "cumprod")},
    **{f"scatter-{name}": _SCATTER | {"update_jaxpr": _allow_update(name)} for name in ("sub", "mul", "min", "max")},
    "cbrt": {"accuracy": is_none},
    "random_gamma": _allow_any("log_space"),
    "reduce_prod": _REPLICATED | _allow_any("axes"),
    "top_k": _allow_any("k", "axis", "is_stable"),
}
# After autodiff and batching, each of these is equivalent to its single body.
CALLS: dict[str, ParameterPredicates] = {
    "closed_call": _allow_any("call_jaxpr"),
    "custom_jvp_call": _allow_any("call_jaxpr", "jvp_jaxpr_fun", "num_consts", "symbolic_zeros"),
    "custom_vjp_call": _allow_any("call_jaxpr", "fwd_jaxpr_thunk", "num_consts", "bwd", "out_trees", "symbolic_zeros"),
    "custom_vmap_call": _allow_any("call", "rule", "in_tree", "out_tree"),
    "eval_jaxpr": _allow_any("call_jaxpr"),
    "jit": {
        **_allow_any("jaxpr", "name", "ctx_mesh", "donated_invars", "keep_unused", "inline"),
        **dict.fromkeys(("in_shardings", "out_shardings"), allow_tuple_of(_is_unspecified)),
        **dict.fromkeys(("in_layouts", "out_layouts"), allow_tuple_of(is_none)),
        "compiler_options_kvs": allow_values(()),
    },
    "deferred_cpu_passes": _allow_any("program"),
}
CONTROL_FLOW: dict[str, ParameterPredicates] = {
    "cond": _allow_any("branches"),
    "remat2": _allow_any("jaxpr", "prevent_cse", "differentiated", "policy"),
    "scan": {
        **_allow_any("jaxpr", "length", "reverse", "unroll"),
        "ft_in": _allow_part_count(3),  # constants, carry and scanned arrays
        "ft_out": _allow_part_count(2),
    },
    "while": _allow_any("cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"),
}
PARAMETERS = ARITHMETIC | VIEWS | REDUCTIONS | LIBRARY | TRITON_ONLY | CALLS | CONTROL_FLOW
PARAMETERS["noinline_call"] = _allow_any("body", "is_kernel")


def is_supported_equation(eqn: JaxprEqn, overrides: ParameterPredicates | None = None) -> bool:
    """Whether every parameter of `eqn` satisfies its predicate in `overrides`, or else in `PARAMETERS`."""
    if eqn.primitive.name not in PARAMETERS or eqn.ctx.xla_metadata:
        return False
    predicates = {**PARAMETERS[eqn.primitive.name], **(overrides or {})}
    return all(name in predicates and predicates[name](value) for name, value in eqn.params.items())


def is_on_plain_arrays(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has only replicated arrays of static shape: no references, shards or symbolic shapes."""
    return all(
        type(aval) is ShapedArray
        and _is_replicated(aval.sharding)
        and all(isinstance(size, int) for size in aval.shape)
        for aval in get_avals([*eqn.invars, *eqn.outvars])
    )


def get_avals(atoms: Sequence[Atom]) -> list[ShapedArray]:
    return [cast(ShapedArray, atom.aval) for atom in atoms]
