"""Backend-independent passes over a jaxpr and its nested loops and calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from reinforce_jax.compiler.supported_primitives import (
    CALLS,
    CONTROL_FLOW,
    REDUCTIONS,
    Atom,
    get_avals,
    is_on_plain_arrays,
    is_supported_equation,
)
from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Var, dce_jaxpr, jaxprs_in_params

type Pass = Callable[[Jaxpr], Jaxpr]

_MAX_HOISTED_SIZE = 2**17  # elements; hoisting turns a view into a copy
_HIGHER_ORDER = CALLS.keys() | CONTROL_FLOW.keys()


def map_subjaxprs(eqn: JaxprEqn, run_pass: Pass) -> JaxprEqn:
    """Apply `run_pass` to the bodies of `eqn`, if it is a supported call, loop or branch."""

    def map_parameter(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(map_parameter, value))
        return run_pass(value) if isinstance(value, Jaxpr) else value

    if eqn.primitive.name not in _HIGHER_ORDER or not is_supported_equation(eqn):
        return eqn
    return eqn.replace(params={name: map_parameter(value) for name, value in eqn.params.items()})


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from iterate_equations(body)


def filter_variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def substitute_variables(atoms: Sequence[Atom], substitutions: Mapping[Var, Atom]) -> list[Atom]:
    return [substitutions.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def copy_equation(eqn: JaxprEqn, substitutions: dict[Var, Atom]) -> JaxprEqn:
    """Copy `eqn` with substituted inputs and fresh outputs, and add those outputs to `substitutions`."""
    outputs = [Var(var.aval) for var in eqn.outvars]  # one jaxpr may be copied into a scope many times
    substitutions.update(zip(eqn.outvars, outputs, strict=True))
    return eqn.replace(invars=substitute_variables(eqn.invars, substitutions), outvars=outputs)


def eliminate_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    eqns = dce_jaxpr(jaxpr, True, instantiate=True)[0].eqns
    return jaxpr.replace(eqns=[map_subjaxprs(eqn, eliminate_dead_code) for eqn in eqns])


def inline_calls(jaxpr: Jaxpr) -> Jaxpr:
    """Replace calls by their bodies. This discards custom derivative and batching rules."""
    eqns = []

    def append_body(jaxpr: Jaxpr, substitutions: dict[Var, Atom]) -> list[Atom]:
        for eqn in jaxpr.eqns:
            if (body := _get_inlinable_body(eqn)) is None:
                eqns.append(copy_equation(map_subjaxprs(eqn, inline_calls), substitutions))
            else:
                arguments = dict(zip(body.invars, substitute_variables(eqn.invars, substitutions), strict=True))
                substitutions.update(zip(eqn.outvars, append_body(body, arguments), strict=True))
        return substitute_variables(jaxpr.outvars, substitutions)

    return jaxpr.replace(outvars=append_body(jaxpr, {}), eqns=eqns)


def _get_inlinable_body(eqn: JaxprEqn) -> Jaxpr | None:
    if eqn.primitive.name not in CALLS or not is_supported_equation(eqn):
        return None
    (body,) = jaxprs_in_params(eqn.params)
    return None if body.constvars else body


def hoist_loop_invariants(jaxpr: Jaxpr) -> Jaxpr:
    """Move what is the same in every iteration of a loop, such as a transposed weight, in front of the loop."""
    eqns = []
    for eqn in jaxpr.eqns:
        eqn = map_subjaxprs(eqn, hoist_loop_invariants)
        eqns += _hoist_from_loop(eqn) if eqn.primitive.name == "while" and is_supported_equation(eqn) else [eqn]
    return jaxpr.replace(eqns=eqns)


def _is_hoistable(eqn: JaxprEqn) -> bool:
    # An inner loop might not terminate on inputs for which the outer loop runs zero times.
    if eqn.primitive.name in _HIGHER_ORDER or not is_supported_equation(eqn) or not is_on_plain_arrays(eqn):
        return False
    input_size, output_size = (sum(aval.size for aval in get_avals(atoms)) for atoms in (eqn.invars, eqn.outvars))
    stored_size = output_size if eqn.primitive.name in REDUCTIONS else input_size
    return output_size <= input_size and stored_size <= _MAX_HOISTED_SIZE  # a broadcast is faster fused than stored


def _hoist_from_loop(loop: JaxprEqn) -> list[JaxprEqn]:
    body, start, const_count = (loop.params[name] for name in ("body_jaxpr", "cond_nconsts", "body_nconsts"))
    invariants = dict(zip(body.invars[:const_count], loop.invars[start : start + const_count], strict=True))
    hoisted, remaining = [], []
    for eqn in body.eqns:
        if all(var in invariants for var in filter_variables(eqn.invars)) and _is_hoistable(eqn):
            hoisted.append(copy_equation(eqn, invariants))
        else:
            remaining.append(eqn)
    used = {*filter_variables(body.outvars), *(var for eqn in remaining for var in filter_variables(eqn.invars))}
    consts = [var for var in invariants if var in used]
    body = body.replace(invars=[*consts, *body.invars[const_count:]], eqns=remaining)
    inputs = [*loop.invars[:start], *substitute_variables(consts, invariants), *loop.invars[start + const_count :]]
    params = loop.params | {"body_jaxpr": body, "body_nconsts": len(consts)}
    return [*hoisted, loop.replace(invars=inputs, params=params)]
