"""Selects the pipeline for a function, from the backend and from the function's effects."""

import functools
from collections.abc import Callable, Sequence

import jax

from reinforce_jax.compiler import pipelines
from reinforce_jax.compiler.cpu import lowering_primitive
from reinforce_jax.compiler.passes import Pass
from reinforce_jax.utils.jax_internals import Jaxpr
from reinforce_jax.utils.jaxpr_analysis import trace_function

type Evaluator = Callable[[Jaxpr, Sequence[jax.Array]], list[jax.Array]]


def optimize_function[T](function: Callable[..., T], with_kernels: bool) -> Callable[..., T]:
    if with_kernels:
        return _wrap_function(_evaluate_with_kernels, function)
    pipeline = {"cpu": pipelines.CPU_WITHOUT_KERNELS, "gpu": pipelines.GPU}.get(jax.default_backend())
    return function if pipeline is None else apply_pipeline(pipeline, function)


def optimize_before_autodiff[T](function: Callable[..., T]) -> Callable[..., T]:
    return apply_pipeline(pipelines.CPU_BEFORE_AUTODIFF, function) if jax.default_backend() == "cpu" else function


def apply_pipeline[T](pipeline: Sequence[Pass], function: Callable[..., T]) -> Callable[..., T]:
    return _wrap_function(functools.partial(pipelines.evaluate_with_passes, pipeline), function)


def _evaluate_with_kernels(jaxpr: Jaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    # Outlining reorders equations, which side effects forbid. JAX must expand high-level primitives before lowering.
    has_side_effects = any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects)
    if has_side_effects or jaxpr.is_high:
        return pipelines.evaluate_with_passes(pipelines.CPU_WITHOUT_KERNELS, jaxpr, args)
    return lowering_primitive.defer_passes(jaxpr, args)


def _wrap_function[T](evaluate: Evaluator, function: Callable[..., T]) -> Callable[..., T]:
    def call(*args: object) -> T:
        if jax.config.values["jax_disable_jit"]:  # a debugger needs concrete values
            return function(*args)
        jaxpr, output_structure = trace_function(function, *args)
        return output_structure.unflatten(evaluate(jaxpr, jax.tree.leaves(args)))

    return call
