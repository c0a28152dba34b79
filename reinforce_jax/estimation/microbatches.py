"""Sums over the valid steps only, one microbatch at a time: the loop of `sum_over_steps` and of the gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from reinforce_jax import compiler
from reinforce_jax.core.arrays import convert_array
from reinforce_jax.rollouts.size_heuristics import select_microbatch_size
from reinforce_jax.utils.batching import count_iterations
from reinforce_jax.utils.indexing import arange_int32, gather_rows
from reinforce_jax.utils.jaxpr_analysis import trace_function
from reinforce_jax.utils.tree_paths import format_path


def fold_microbatches[Total](
    add: Callable[[Total, jax.Array, jax.Array], Total], initial: Total, indices: jax.Array, count: jax.Array, size: int
) -> Total:
    """`total = add(total, indices [size], mask [size])` over `indices[:count]`, which `size` more entries must follow.

    The last microbatch is padded with the first index, so that padding is as finite as a valid step.
    """

    def add_microbatch(iteration: jax.Array, total: Total) -> Total:
        mask = iteration * size + arange_int32(size) < count
        microbatch = jax.lax.dynamic_slice_in_dim(indices, iteration * size, size, allow_negative_indices=False)
        return add(total, jnp.where(mask, microbatch, indices[0]), mask)

    return jax.lax.fori_loop(jnp.int32(0), count_iterations(count, size), add_microbatch, initial)


def make_accumulator[Total](tree: Total) -> Total:
    """Zeros shaped as `tree`, of at least 32 bits: a half-precision sum stops growing after a few hundred terms."""

    def make_zeros(leaf: jax.Array) -> jax.Array:
        min_dtype = jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.inexact) else jnp.int32
        return jnp.zeros(leaf.shape, leaf.dtype if leaf.dtype.itemsize >= 4 else min_dtype)

    return jax.tree.map(make_zeros, tree)


def accumulate_tree[Total](total: Total, term: Total) -> Total:
    return jax.tree.map(lambda old, new: old + new.astype(old.dtype), total, term)


def sum_over_steps(function: Callable[..., Any], mask: ArrayLike, *arrays: Any) -> Any:
    """Σ function(*(one step of each array)) over the steps where `mask` is true.

    The other steps cost nothing, and may hold NaN. Derivatives of any order and mode reach the arrays and whatever
    `function` closes over.

    Args:
        function: maps one step of each of `arrays` to a scalar or a pytree of scalars.
        mask: `[T]` or `[T, N]`, true at the steps to sum, in any pattern.
        arrays: pytrees whose leaves have the shape of `mask` as their leading axes.

    Returns:
        Scalars in the structure of the result of `function`. Those of fewer than 32 bits are summed and returned as
        float32 or int32.

    >>> float(sum_over_steps(lambda x: x * x, jnp.array([True, False, True]), jnp.array([1.0, jnp.nan, 3.0])))
    10.0
    """
    from reinforce_jax.estimation.masked_sum import bind_loop  # registers a primitive through JAX internals

    # A list of numbers is an array, not a pytree.
    arrays = jax.tree.map(lambda x: np.asarray(x) if _is_number_list(x) else x, arrays, is_leaf=_is_number_list)
    _check_arrays(np.shape(mask), arrays)
    leaves, structure = jax.tree.flatten_with_path(arrays)
    converted = [convert_array(f"Array {format_path(path)}", leaf, mask=mask) for path, leaf in leaves]
    mask, converted = jax.tree.map(_replicate_array, (jnp.asarray(mask, bool), converted))
    rows = [leaf.reshape(mask.size, *leaf.shape[mask.ndim :]) for leaf in converted]
    step_avals = jax.eval_shape(lambda rows: [jnp.empty_like(x, shape=x.shape[1:]) for x in rows], rows)
    jaxpr, output_structure = trace_function(lambda *step: function(*jax.tree.unflatten(structure, step)), *step_avals)
    if shapes := [list(aval.shape) for aval in jaxpr.out_avals if aval.shape]:
        raise ValueError(
            f"The function returns an array of shape {shapes[0]}. It gets one step, and must return a scalar "
            "or a pytree of scalars: sum the array inside the function."
        )
    if not mask.size:
        return output_structure.unflatten(make_accumulator(list(jaxpr.out_avals)))
    weights = [aval for aval in map(jax.typeof, jaxpr.consts) if jnp.issubdtype(aval.dtype, jnp.inexact)]
    size = min(select_microbatch_size(weights, sum(leaf.size for leaf in step_avals), mask.size), mask.size)
    evaluate_step = compiler.optimize_before_autodiff(lambda *step: jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *step))

    def sum_microbatch(*args: jax.Array) -> list[jax.Array]:
        *steps, valid = args
        terms = zip(jax.vmap(evaluate_step)(*steps), make_accumulator(list(jaxpr.out_avals)), strict=True)
        return [jnp.where(valid, term.astype(zero.dtype), 0).sum(dtype=zero.dtype) for term, zero in terms]

    args = [*rows, mask.ravel()]
    body_avals = jax.eval_shape(lambda args: gather_rows(args, arange_int32(size)), args)
    totals = bind_loop(sum_microbatch, body_avals, args, [True] * len(rows), [False] * output_structure.num_leaves)
    return output_structure.unflatten(totals)


def _replicate_array(array: jax.Array) -> jax.Array:
    """A microbatch gathers steps from all shards of an explicitly sharded array."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, int | float) for x in jax.tree.leaves(value))


def _check_arrays(shape: tuple[int, ...], arrays: tuple) -> None:
    if len(shape) not in (1, 2) or not jax.tree.leaves(arrays):
        raise ValueError(f"mask has shape {list(shape)}. Pass a mask [T] or [T, N] and at least one array.")
    for path, leaf in jax.tree.leaves_with_path(arrays):
        if np.shape(leaf)[: len(shape)] != shape:
            raise ValueError(
                f"Array {format_path(path)} has shape {list(np.shape(leaf))}, which does not start with the mask's "
                f"{list(shape)}. Pass arrays with an entry for each step; let the function close over the rest."
            )
