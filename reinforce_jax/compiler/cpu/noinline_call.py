"""Calls that XLA does not inline, so that nothing fuses across them. They exist only during lowering."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.utils.jax_internals import (
    InsertionPoint,
    Jaxpr,
    JaxprEqn,
    LoweringRuleContext,
    OptimizationBarrierOp,
    Primitive,
    Value,
    Var,
    core_call_lowering,
    ir_attribute,
    register_lowering,
)
from reinforce_jax.utils.jaxpr_analysis import trace_function

_noinline_call_p = Primitive("noinline_call")
_noinline_call_p.multiple_results = True
_noinline_call_p.def_abstract_eval(lambda *args, body, is_kernel: body.out_avals)


def call_without_fusion[T](function: Callable[..., T], *args: jax.Array | list[jax.Array]) -> T:
    """Compute `function(*args)` with its arguments and results materialized in memory.

    `function` must close over no array, and use only operations that a kernel may contain.
    """
    body, output_structure = trace_function(function, *args)
    return output_structure.unflatten(_noinline_call_p.bind(*jax.tree.leaves(args), body=body, is_kernel=False))


def force_row_major(x: jax.Array) -> jax.Array:
    """Store `x` in row-major order. XLA would otherwise implement a transpose as a change of layout."""
    return call_without_fusion(jnp.ravel, x).reshape(x.shape)


def make_kernel_call(body: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Var]) -> JaxprEqn:
    """The equation `outputs = body(*inputs)`, compiled as one native function."""
    # XLA aborts on a kernel with an unused argument. The inner call uses them all.
    wrapper = jax.make_jaxpr(lambda *args: _noinline_call_p.bind(*args, body=body, is_kernel=False))(*body.in_avals)
    params = {"body": wrapper, "is_kernel": True}
    return wrapper.eqns[0].replace(invars=list(inputs), outvars=list(outputs), params=params)


def _lower(context: LoweringRuleContext, *args: Value, body: Jaxpr, is_kernel: bool) -> Sequence[Value]:
    # A dummy output makes the body's root a tuple. XLA would parallelize a large array root, and then fail to link.
    body = body.replace(outvars=[*body.outvars, *jax.make_jaxpr(lambda: np.int32(0))().outvars])
    if is_kernel and args:  # otherwise XLA would sink constants into the kernel, and leave those arguments unused
        args = tuple(OptimizationBarrierOp(args).results)
    context = context.replace(avals_out=body.out_avals)
    outputs = core_call_lowering(context, *args, name="kernel" if is_kernel else "unfused", call_jaxpr=body)
    calls = [op for op in InsertionPoint.current.block.operations if op.operation.name == "func.call"]
    attributes = {"inlineable": "false"} | ({"xla_cpu_small_call": "true"} if is_kernel else {})
    calls[-1].attributes["mhlo.frontend_attributes"] = ir_attribute(attributes)
    return outputs[:-1]


register_lowering(_noinline_call_p, _lower)
