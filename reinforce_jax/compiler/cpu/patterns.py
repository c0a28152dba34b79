"""Rewrite rules, which replace one equation by equivalent ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from reinforce_jax.compiler.passes import Pass, copy_equation, map_subjaxprs, substitute_variables
from reinforce_jax.compiler.supported_primitives import (
    Atom,
    ParameterPredicates,
    get_avals,
    is_on_plain_arrays,
    is_supported_equation,
)
from reinforce_jax.utils.jax_internals import Jaxpr, JaxprEqn, Var

type Replacement = tuple[list[JaxprEqn], list[Atom]]  # the new equations, and their outputs


class Pattern(NamedTuple):
    """The supported equations of one primitive that satisfy `condition`, which bounds their dtypes and sizes."""

    primitive: str
    condition: Callable[[JaxprEqn], bool]
    parameters: ParameterPredicates | None = None  # stricter than those of the allow-list

    def matches(self, eqn: JaxprEqn) -> bool:
        is_supported = eqn.primitive.name == self.primitive and is_supported_equation(eqn, self.parameters)
        return is_supported and is_on_plain_arrays(eqn) and self.condition(eqn)


class Rule(NamedTuple):
    """`rewrite(eqn)` returns an equivalent function of the equation's inputs, or None if that would be no faster."""

    name: str
    pattern: Pattern
    rewrite: Callable[[JaxprEqn], Callable | None]

    def apply(self, eqn: JaxprEqn) -> Callable | None:
        return self.rewrite(eqn) if self.pattern.matches(eqn) else None


def trace_replacement(
    eqn: JaxprEqn, function: Callable, inputs: Sequence[Atom], run_pass: Pass = lambda jaxpr: jaxpr
) -> Replacement | None:
    """Trace `function(*inputs)` to replace `eqn`, and apply `run_pass` to it. None if it closes over an array."""
    # The user's precision and promotion settings must not change what `function` computes.
    with (
        eqn.ctx.manager,
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        jaxpr = jax.make_jaxpr(function)(*get_avals(inputs))
    if jaxpr.consts:
        return None
    actual, expected = ([(aval.shape, aval.dtype) for aval in get_avals(x.outvars)] for x in (jaxpr, eqn))
    if actual != expected:
        raise TypeError(f"the rule for {eqn.primitive.name} returns {actual}, expected {expected}")
    jaxpr = run_pass(jaxpr)
    substitutions = dict(zip(jaxpr.invars, inputs, strict=True))
    eqns = [copy_equation(new_eqn, substitutions) for new_eqn in jaxpr.eqns]
    return eqns, substitute_variables(jaxpr.outvars, substitutions)


def replace_equations(jaxpr: Jaxpr, find_replacement: Callable[[JaxprEqn], Replacement | None]) -> Jaxpr:
    """Replace each equation, at any depth, for which `find_replacement` does not return None."""
    substitutions: dict[Var, Atom] = {}
    eqns = []
    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=substitute_variables(eqn.invars, substitutions))
        if (replacement := find_replacement(eqn)) is None:
            eqns.append(map_subjaxprs(eqn, lambda body: replace_equations(body, find_replacement)))
        else:
            new_eqns, outputs = replacement
            eqns += new_eqns
            substitutions.update(zip(eqn.outvars, outputs, strict=True))
    return jaxpr.replace(eqns=eqns, outvars=substitute_variables(jaxpr.outvars, substitutions))


def make_rewrite_pass(*rules: Rule) -> Pass:
    """A pass that rewrites each equation by the first of `rules` that accepts it, and the result recursively."""

    def find_replacement(eqn: JaxprEqn) -> Replacement | None:
        for rule in rules:
            if (function := rule.apply(eqn)) is not None:
                return trace_replacement(eqn, function, eqn.invars, apply_rules)
        return None

    def apply_rules(jaxpr: Jaxpr) -> Jaxpr:
        return replace_equations(jaxpr, find_replacement)

    return apply_rules
