"""A primitive that holds a jaxpr until lowering, so that the CPU passes run after every `vmap` and derivative."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from reinforce_jax.compiler import passes, pipelines
from reinforce_jax.compiler.cpu import fallback
from reinforce_jax.utils.jax_internals import (
    Jaxpr,
    LoweringRuleContext,
    Primitive,
    ShardingContext,
    Value,
    Zero,
    checkify_jaxpr,
    error_checks,
    fancy_primitive_batchers,
    jaxpr_as_fun,
    lower_fun,
    primitive_jvps,
    register_lowering,
)

_MAX_EQUATION_COUNT = 100_000  # the passes run in Python, on a copy of each call's body

_deferred_p = Primitive("deferred_cpu_passes")
_deferred_p.multiple_results = True


def defer_passes(jaxpr: Jaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluate `jaxpr`, with the CPU passes applied when it is lowered."""
    # Constants may be batched too, so they become arguments.
    return _deferred_p.bind(*jaxpr.consts, *args, program=jaxpr.with_consts([]))


def _evaluate(*args: jax.Array, program: Jaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(program)(*args)


def _lower_for_cpu(context: LoweringRuleContext, *args: Value, program: Jaxpr) -> Sequence[Value]:
    fallback.mark_rewritten(context.module_context)
    pipeline = _select_pipeline(context, program)
    return lower_fun(lambda *arrays: pipelines.evaluate_with_passes(pipeline, program, arrays))(context, *args)


def _select_pipeline(context: LoweringRuleContext, program: Jaxpr) -> Sequence[passes.Pass]:
    axes = context.module_context.axis_context
    if isinstance(axes, ShardingContext):
        is_partitioned = axes.num_devices > 1
    else:
        is_partitioned = set(axes.manual_axes) != set(axes.mesh.axis_names)
    # The partitioner could insert a collective into a kernel, and an exported program may meet an untested XLA.
    if is_partitioned or context.module_context.lowering_parameters.for_export:
        return pipelines.CPU_WITHOUT_KERNELS
    is_too_long = any(itertools.islice(passes.iterate_equations(program), _MAX_EQUATION_COUNT, None))
    return [] if is_too_long else pipelines.CPU


def _batch(
    axis: Any, args: list[jax.Array], in_axes: list[int | None], *, program: Jaxpr
) -> tuple[list[jax.Array], list[int | None]]:
    """As under plain `vmap`, an output that is constant over the batch, such as a `pmean`, has no batch axis."""
    if all(in_axis is None for in_axis in in_axes) and not program.effects:
        return _deferred_p.bind(*args, program=program), [None] * len(program.out_avals)
    is_batched = [axis.size == 0] * len(program.out_avals)

    def evaluate_member(*args: jax.Array) -> list[jax.Array]:
        outputs = _evaluate(*args, program=program)
        if axis.size != 0:
            _make_batch_axis_recorder(is_batched)(outputs)
        return outputs

    def evaluate_batch(*args: jax.Array) -> list[jax.Array]:
        options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        outputs = jax.vmap(evaluate_member, tuple(in_axes), **options)(*args)
        return [x if has_axis else x[0] for x, has_axis in zip(outputs, is_batched, strict=True)]

    outputs = defer_passes(jax.make_jaxpr(evaluate_batch)(*args), args)
    return outputs, [0 if has_axis else None for has_axis in is_batched]


def _make_batch_axis_recorder(is_batched: list[bool]) -> Callable[[list[jax.Array]], None]:
    """A function that, under `vmap`, stores in `is_batched` which of its arrays have a batch axis."""
    record = custom_vmap(lambda arrays: None)

    @record.def_vmap
    def record_batched(axis_size: int, in_batched: list[list[bool]], arrays: list[jax.Array]) -> tuple[None, None]:
        is_batched[:] = in_batched[0]
        return None, None

    return record


def _differentiate(primals: list[jax.Array], tangents: list, *, program: Jaxpr) -> tuple[list, list]:
    nonzero_tangents = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, Zero)}

    def evaluate_perturbed(perturbed: dict[int, jax.Array]) -> list[jax.Array]:
        return _evaluate(*(perturbed.get(index, primal) for index, primal in enumerate(primals)), program=program)

    return jax.jvp(evaluate_perturbed, [{index: primals[index] for index in nonzero_tangents}], [nonzero_tangents])


def _checkify(context: Any, error: Any, enabled_errors: Any, *args: jax.Array, program: Jaxpr) -> tuple:
    return checkify_jaxpr(context, program, enabled_errors, error, *args)


_deferred_p.def_impl(_evaluate)
_deferred_p.def_effectful_abstract_eval(lambda *args, program: (program.out_avals, program.effects))
fancy_primitive_batchers[_deferred_p] = _batch
primitive_jvps[_deferred_p] = _differentiate
error_checks[_deferred_p] = _checkify
register_lowering(_deferred_p, lower_fun(_evaluate))
register_lowering(_deferred_p, _lower_for_cpu, "cpu")
fallback.install_fallback(_deferred_p, lower_fun(_evaluate))
