"""Cache keys for jaxprs. JAX compares jaxprs by identity, so each new trace of one function would compile again."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.utils.jax_internals import Jaxpr, Literal, Var


def extract_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[jax.Array]]:
    """Turn the literals of the top-level equations into leading arguments. Return the new jaxpr and their values."""
    values = {}

    def replace_literal(atom: Var | Literal) -> Var:
        if isinstance(atom, Var):
            return atom
        values[variable := Var(atom.aval)] = jnp.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return variable

    eqns = [eqn.replace(invars=list(map(replace_literal, eqn.invars))) for eqn in jaxpr.eqns]
    return jaxpr.replace(invars=[*values, *jaxpr.invars], eqns=eqns), list(values.values())


def compute_structural_key(value: Any) -> Hashable:
    """A key that two jaxprs share only if they compute the same function. Their custom derivative rules may differ.

    Constants are compared by identity, so keep the jaxpr alive for as long as its key.
    """
    if type(value) is tuple:
        return tuple(map(compute_structural_key, value))
    if not isinstance(value, Jaxpr):
        return value
    variable_ids: dict[Var, int] = {}

    def describe_atoms(atoms: list) -> tuple:
        return tuple(
            (
                x.aval,
                variable_ids.setdefault(x, len(variable_ids)) if isinstance(x, Var) else np.asarray(x.val).tobytes(),
            )
            for x in atoms
        )

    key: list[Hashable] = [tuple(map(id, value.consts)), describe_atoms([*value.constvars, *value.invars])]
    for eqn in value.eqns:
        has_custom_rules = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = eqn.params["call_jaxpr"] if has_custom_rules else tuple(eqn.params.items())
        key.append(
            (eqn.primitive, eqn.ctx, compute_structural_key(params), describe_atoms([*eqn.invars, *eqn.outvars]))
        )
    return *key, describe_atoms(value.outvars)
