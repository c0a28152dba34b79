"""Outlines many small operations into one CPU kernel.

XLA's CPU runtime schedules each operation separately, which on a small batch costs more than the arithmetic. A call
marked `xla_cpu_small_call` becomes one native function instead, loops included. XLA fails to compile such a call if it
contains a library call, so only equations that `supported_primitives.py` lists are outlined.
"""

import collections
from collections.abc import Iterator

from reinforce_jax.compiler.cpu.noinline_call import make_kernel_call
from reinforce_jax.compiler.passes import filter_variables, map_subjaxprs
from reinforce_jax.compiler.supported_primitives import (
    ARITHMETIC,
    REDUCTIONS,
    VIEWS,
    get_avals,
    is_on_plain_arrays,
    is_supported_equation,
)
from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Var, jaxprs_in_params

MAX_ARRAY_BYTES = 2**19  # on larger arrays, XLA's multithreaded kernels are as fast
MIN_LIBRARY_REDUCTION_SIZE = 4096  # elements from which XLA calls a library for a reduction
_MAX_CODE_SIZE = 600  # equations; compile time is quadratic in the size of a kernel
_HASH_CODE_SIZE = 20  # equations that a random primitive counts as
_DTYPES = {"bool", "float32", "key<fry>", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


def has_kernel_dtypes(eqn: JaxprEqn) -> bool:
    """Whether every array of `eqn` is non-empty, and has a dtype that kernels have been tested with."""
    return all(str(aval.dtype) in _DTYPES and aval.size for aval in get_avals([*eqn.invars, *eqn.outvars]))


def is_small(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has kernel dtypes, and accesses at most `MAX_ARRAY_BYTES` of each array."""
    match eqn.primitive.name:
        case "gather" | "dynamic_slice":
            accessed = get_avals(eqn.outvars)
        case "scatter" | "scatter-add" | "dynamic_update_slice":
            accessed = get_avals(eqn.invars[1:])
        case "reshape" | "while" | "jit":
            accessed = []
        case _:
            accessed = get_avals([*eqn.invars, *eqn.outvars])
    return has_kernel_dtypes(eqn) and all(aval.size * aval.dtype.itemsize <= MAX_ARRAY_BYTES for aval in accessed)


def _is_outlinable(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "noinline_call":
        return True
    if not (is_supported_equation(eqn) and is_on_plain_arrays(eqn) and is_small(eqn)):
        return False
    if name in REDUCTIONS:
        return get_avals(eqn.invars)[0].size < MIN_LIBRARY_REDUCTION_SIZE
    if name == "jit" or (name == "while" and len(eqn.outvars) > 1):  # the root of a loop body must be a tuple
        return _estimate_code_size(eqn) <= _MAX_CODE_SIZE and all(map(_is_outlinable, _get_inner_equations(eqn)))
    return name in ARITHMETIC or name in VIEWS


def _get_inner_equations(eqn: JaxprEqn) -> list[JaxprEqn]:
    return [inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns]


def _estimate_code_size(eqn: JaxprEqn) -> int:
    if eqn.primitive.name in VIEWS:
        return 0
    if eqn.primitive.name.startswith("random"):
        return _HASH_CODE_SIZE
    size = 1 + sum(map(_estimate_code_size, _get_inner_equations(eqn)))
    return min(size, _HASH_CODE_SIZE) if eqn.primitive.name == "noinline_call" else size  # XLA optimizes it separately


def outline_kernels(jaxpr: Jaxpr) -> Jaxpr:
    """Group the outlinable equations into as few kernels as their dependencies on other equations allow."""
    reversed_eqns = []
    live_variables = set(filter_variables(jaxpr.outvars))
    for is_outlinable, group in _iterate_groups_in_reverse(jaxpr):
        if is_outlinable and sum(map(_estimate_code_size, group)) > 1:
            outputs = [var for eqn in group for var in eqn.outvars if var in live_variables]
            reversed_eqns.append(_outline_group(jaxpr, group, outputs))
        else:
            reversed_eqns += [map_subjaxprs(eqn, outline_kernels) for eqn in reversed(group)]
        live_variables.update(var for eqn in group for var in filter_variables(eqn.invars))
    return jaxpr.replace(eqns=reversed_eqns[::-1])


def _iterate_groups_in_reverse(jaxpr: Jaxpr) -> Iterator[tuple[bool, list[JaxprEqn]]]:
    """Yield groups of equations that are all outlinable or all not. Each equation is scheduled as late as possible."""
    stages = collections.defaultdict(list)  # numbered from the end; the even ones hold the outlinable equations
    first_use_stage: dict[Var, int] = collections.defaultdict(int)
    for eqn in reversed(jaxpr.eqns):
        stage = max((first_use_stage[var] for var in eqn.outvars), default=0)
        if (stage % 2 == 0) != _is_outlinable(eqn):
            stage += 1
        stages[stage].append(eqn)
        for var in filter_variables(eqn.invars):
            first_use_stage[var] = max(first_use_stage[var], stage)
    for stage, eqns in sorted(stages.items()):
        group: list[JaxprEqn] = []
        code_size = 0
        for eqn in eqns:
            if code_size and code_size + _estimate_code_size(eqn) > _MAX_CODE_SIZE:
                yield stage % 2 == 0, group[::-1]
                group, code_size = [], 0
            group.append(eqn)
            code_size += _estimate_code_size(eqn)
        yield stage % 2 == 0, group[::-1]


def _outline_group(parent: Jaxpr, eqns: list[JaxprEqn], outputs: list[Var]) -> JaxprEqn:
    defined = {var for eqn in eqns for var in eqn.outvars}
    inputs = list(dict.fromkeys(var for eqn in eqns for var in filter_variables(eqn.invars) if var not in defined))
    body = parent.replace(constvars=[], invars=inputs, outvars=outputs, eqns=eqns, effects=frozenset())
    return make_kernel_call(body, inputs, outputs)
