"""The JAX primitive behind `sum_over_steps`: a loop over microbatches, whose number depends on the mask.

JAX cannot transpose such a loop, and a `custom_vjp` has no forward mode. But its JVP, its transpose and its batched
form are again such loops, so one primitive with those three rules is differentiable to any order.
Importing this module registers the primitive, so `sum_over_steps` imports it on first use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax import compiler
from reinforce_jax.estimation.microbatches import accumulate_tree, fold_microbatches, make_accumulator
from reinforce_jax.utils.batching import count_iterations, vmap_sequentially
from reinforce_jax.utils.indexing import arange_int32, gather_rows, scatter_rows
from reinforce_jax.utils.jax_internals import (
    Jaxpr,
    Primitive,
    Zero,
    checkify_jaxpr,
    error_checks,
    fancy_primitive_batchers,
    is_undefined_primal,
    jaxpr_as_fun,
    lower_fun,
    primitive_jvps,
    primitive_transposes,
    register_lowering,
)
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.structural_keys import compute_structural_key, extract_literals

_SEARCH_LENGTH = 256  # entries of a mask in one iteration of the loop that packs it


class Loop(NamedTuple):
    """The static parameter of the primitive, whose arguments are `(*operands, mask [S])`.

    Attributes:
        body: maps `(*operands, valid [microbatch_size])` to outputs to which invalid steps contribute 0.
        per_step_inputs: which operands are `[S, ...]`. `body` gets a microbatch of those, and all of the others.
        per_step_outputs: which outputs are written to rows of an array `[S, ...]`. The others are summed.
        batch_shape: the axes that `vmap` has put in front of every array. An argument may have size 1 on them.
    """

    body: Jaxpr
    per_step_inputs: tuple[bool, ...]
    per_step_outputs: tuple[bool, ...]
    batch_shape: tuple[int, ...] = ()


masked_sum_p = Primitive("masked_sum")
masked_sum_p.multiple_results = True


def bind_loop(
    body: Callable[..., list],
    body_avals: Sequence[Any],
    args: Sequence[jax.Array],
    per_step_inputs: Sequence[bool],
    per_step_outputs: Sequence[bool],
    batch_shape: tuple[int, ...] = (),
) -> list[jax.Array]:
    """Run the `Loop` of `body`, whose arguments have `body_avals`. Its closure becomes extra operands."""
    jaxpr = jax.make_jaxpr(body)(*body_avals)
    consts = [jnp.expand_dims(const, range(len(batch_shape))) for const in jaxpr.consts]
    per_step_inputs = (*[False] * len(consts), *per_step_inputs)
    loop = Loop(jaxpr.with_consts([]), per_step_inputs, tuple(per_step_outputs), batch_shape)
    return masked_sum_p.bind(*consts, *args, **loop._asdict())


def _pack_indices(mask: jax.Array, padding_count: int) -> tuple[jax.Array, jax.Array]:
    """The indices where `mask` is true, followed by `len(mask)` up to `padding_count` more entries, and their count."""
    length = len(mask)
    if not is_cpu_backend():
        indices = jnp.flatnonzero(mask, size=length + padding_count, fill_value=length)
        return indices.astype(jnp.int32), mask.sum(dtype=jnp.int32)
    # Most padding is trailing, so the search stops at the last valid step.
    end, size = jnp.where(mask, arange_int32(length) + 1, 0).max(), min(_SEARCH_LENGTH, length)

    def pack_segment(iteration: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        indices, count = carry
        candidates = iteration * size + arange_int32(size)
        is_valid = gather_rows(mask, candidates) & (candidates < end)
        rank = count + jnp.cumsum(is_valid, dtype=jnp.int32)
        return scatter_rows(indices, candidates, jnp.where(is_valid, rank - 1, len(indices))), rank[-1]

    initial = (jnp.full_like(end, length, shape=length + padding_count), jnp.zeros_like(end))
    return jax.lax.fori_loop(jnp.int32(0), count_iterations(end, size), pack_segment, initial)


def _run_loop(loop: Loop, *args: jax.Array) -> list[jax.Array]:
    *operands, mask = args
    (microbatch_size,) = loop.body.in_avals[-1].shape
    indices, count = _pack_indices(mask, microbatch_size)
    # Under shard_map, the gradient of a replicated operand is a collective, so all shards iterate equally often.
    mesh_axes = tuple(jax.typeof(count).manual_axis_type.varying)

    def read_microbatch(operand: jax.Array, rows: jax.Array) -> jax.Array:
        if not mesh_axes:
            return gather_rows(operand, rows)
        # A shard without a valid step evaluates one of another shard, since its padding may be NaN.
        shard = jax.lax.axis_index(mesh_axes)
        is_source = shard == jax.lax.pmax(jnp.where(count > 0, shard, 0), mesh_axes)
        filler = jax.lax.psum(jnp.where(is_source, gather_rows(operand, indices[:1]), 0), mesh_axes)
        return jnp.where(count > 0, gather_rows(operand, rows), filler.astype(operand.dtype))

    def add_microbatch(outputs: list, step_indices: jax.Array, in_range: jax.Array) -> list:
        valid = in_range & (step_indices < len(mask))
        rows = jnp.where(valid, step_indices, indices[0])
        inputs = zip(operands, loop.per_step_inputs, strict=True)
        terms = jaxpr_as_fun(loop.body)(*(read_microbatch(x, rows) if per_step else x for x, per_step in inputs), valid)
        return [
            scatter_rows(output, term, jnp.where(valid, rows, len(mask)))
            if per_step
            else accumulate_tree(output, jnp.where(in_range[0], term, 0))  # under vmap, a member may have no valid step
            for output, term, per_step in zip(outputs, terms, loop.per_step_outputs, strict=True)
        ]

    def allocate_output(aval: Any, per_step: bool) -> jax.Array:
        zeros = jnp.zeros((len(mask), *aval.shape[1:]), aval.dtype) if per_step else make_accumulator(aval)
        varying = tuple(aval.manual_axis_type.varying)
        return jax.lax.pcast(zeros, varying, to="varying") if varying else zeros

    initial = list(map(allocate_output, loop.body.out_avals, loop.per_step_outputs, strict=True))
    max_count = jax.lax.pmax(count, mesh_axes) if mesh_axes else count
    outputs = fold_microbatches(add_microbatch, initial, indices, max_count, microbatch_size)
    return [output.astype(aval.dtype) for output, aval in zip(outputs, loop.body.out_avals, strict=True)]


def _evaluate(*args: jax.Array, **params: Any) -> list[jax.Array]:
    loop = Loop(**params)
    if not loop.batch_shape:
        run = compiler.optimize_function(functools.partial(_run_loop, loop))
        return vmap_sequentially(lambda _, *args: ((), run(*args)), (), *args)[1]
    size, evaluate = loop.batch_shape[0], functools.partial(_evaluate, **params | {"batch_shape": loop.batch_shape[1:]})
    in_axes = tuple(0 if len(x) == size else None for x in args)
    return jax.vmap(evaluate, in_axes, axis_size=size)(*(x if len(x) == size else x[0] for x in args))


@functools.lru_cache(maxsize=32)
def _get_programs(key: tuple) -> list[Callable]:
    """The cache entry for `key`: a list that the caller fills with one compiled program."""
    return []


def _evaluate_eagerly(*args: jax.Array, **params: Any) -> list[jax.Array]:
    """Each call traces a new body, so compiled programs are cached by its structure, with its scalars as operands."""
    loop = Loop(**params)
    body, literals = extract_literals(loop.body)
    loop = loop._replace(body=body, per_step_inputs=(*[False] * len(literals), *loop.per_step_inputs))
    args = (*(jnp.expand_dims(literal, range(len(loop.batch_shape))) for literal in literals), *args)
    programs = _get_programs((compute_structural_key(body), *loop[1:], *map(jnp.shape, args)))
    if not programs:
        programs.append(jax.jit(functools.partial(_evaluate, **loop._asdict())))
    return programs[0](*args)


def _infer_types(*avals: Any, **params: Any) -> tuple[list, Any]:
    loop = Loop(**params)

    def get_type(aval: Any, per_step: bool) -> Any:
        shape = (*loop.batch_shape, *((avals[-1].shape[-1], *aval.shape[1:]) if per_step else aval.shape))
        return aval.update(shape=shape, weak_type=False, sharding=aval.sharding.update(spec=jax.P()))

    return list(map(get_type, loop.body.out_avals, loop.per_step_outputs, strict=True)), loop.body.effects


def _restrict_body(body: Jaxpr, args: dict[int, Any], inputs: list[int], outputs: list[int]) -> Callable[..., list]:
    """`body` as a function from the arguments at `inputs` to the results at `outputs`. `args` holds the others."""

    def evaluate(*values: jax.Array) -> list[jax.Array]:
        merged = args | dict(zip(inputs, values, strict=True))
        results = jaxpr_as_fun(body)(*(merged[index] for index in sorted(merged)))
        return [results[index] for index in outputs]

    return evaluate


def _select_items(values: Sequence[Any], indices: list[int]) -> list:
    return [values[index] for index in indices]


def _differentiate(primals: list, tangents: list, **params: Any) -> tuple[list, list]:
    loop, results = Loop(**params), masked_sum_p.bind(*primals, **params)
    inputs = [i for i, x in enumerate(tangents) if not isinstance(x, Zero) and x.dtype != jax.dtypes.float0]
    outputs = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def body(*args: jax.Array) -> list:
        body_tangents, body_primals = args[: len(inputs)], args[len(inputs) :]
        function = _restrict_body(loop.body, dict(enumerate(body_primals)), inputs, outputs)
        return jax.linearize(function, *_select_items(body_primals, inputs))[1](*body_tangents)

    output_tangents = bind_loop(
        body,
        [*_select_items(loop.body.in_avals, inputs), *loop.body.in_avals],
        [*_select_items(tangents, inputs), *primals],
        [*_select_items(loop.per_step_inputs, inputs), *loop.per_step_inputs],
        _select_items(loop.per_step_outputs, outputs),
        loop.batch_shape,
    )
    by_index = dict(zip(outputs, output_tangents, strict=True))
    return results, [by_index.get(i, Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)]


def _transpose(cotangents: list, *args: Any, **params: Any) -> list:
    loop = Loop(**params)
    inputs = [i for i, x in enumerate(args) if is_undefined_primal(x)]
    constants = [i for i in range(len(args)) if i not in inputs]
    outputs = [i for i, x in enumerate(cotangents) if not isinstance(x, Zero)]

    def body(*args: jax.Array) -> list:
        body_constants = dict(zip(constants, args[len(outputs) :], strict=True))
        function = _restrict_body(loop.body, body_constants, inputs, outputs)
        return list(
            jax.linear_transpose(function, *_select_items(loop.body.in_avals, inputs))(list(args[: len(outputs)]))
        )

    results = bind_loop(
        body,
        [*_select_items(loop.body.out_avals, outputs), *_select_items(loop.body.in_avals, constants)],
        [*_select_items(cotangents, outputs), *_select_items(args, constants)],
        [*_select_items(loop.per_step_outputs, outputs), *_select_items(loop.per_step_inputs, constants[:-1])],
        _select_items(loop.per_step_inputs, inputs),
        loop.batch_shape,
    )
    by_index = {}
    for index, result in zip(inputs, results, strict=True):
        broadcast_axes = [axis for axis, size in enumerate(loop.batch_shape) if args[index].aval.shape[axis] != size]
        by_index[index] = result.sum(broadcast_axes, keepdims=True)
    return [by_index.get(index) for index in range(len(args))]


def _batch(axis: Any, args: list, in_axes: list[int | None], **params: Any) -> tuple[list, list]:
    count = len(params["per_step_outputs"])
    if any(getattr(effect, "name", ()) == axis.name for effect in params["body"].effects):
        evaluate = functools.partial(_evaluate, **params)  # the body names this axis, so it must be mapped here
        return jax.vmap(evaluate, tuple(in_axes), axis_name=axis.name, axis_size=axis.size)(*args), [0] * count
    if all(in_axis is None for in_axis in in_axes):
        return masked_sum_p.bind(*args, **params), [None] * count
    args = [jnp.expand_dims(x, 0) if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(args, in_axes, strict=True)]
    return masked_sum_p.bind(*args, **params | {"batch_shape": (axis.size, *params["batch_shape"])}), [0] * count


def _checkify(context: Any, error: Any, enabled: Any, *args: jax.Array, **params: Any) -> tuple:
    return checkify_jaxpr(context, jax.make_jaxpr(functools.partial(_evaluate, **params))(*args), enabled, error, *args)


masked_sum_p.def_impl(_evaluate_eagerly)
masked_sum_p.def_effectful_abstract_eval(_infer_types)
register_lowering(masked_sum_p, lower_fun(_evaluate))
primitive_jvps[masked_sum_p] = _differentiate
primitive_transposes[masked_sum_p] = _transpose
fancy_primitive_batchers[masked_sum_p] = _batch
error_checks[masked_sum_p] = _checkify
