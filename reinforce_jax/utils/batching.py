"""Loops of data-dependent length that stay fast under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from reinforce_jax.utils.jaxpr_analysis import trace_function
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.typing import PyTree


@custom_vmap
def max_over_vmap(count: jax.Array) -> jax.Array:
    """Return `count`, or under `vmap` its maximum over the batch.

    A loop with a batched trip count passes its whole carry through a select in every iteration. Using this
    as the trip count avoids that, provided that the extra iterations have no effect.
    """
    return count


@max_over_vmap.def_vmap
def _batch_max_over_vmap(axis_size: int, in_batched: list[bool], count: jax.Array) -> tuple[jax.Array, bool]:
    return max_over_vmap(count.max(0) if in_batched[0] else count), False


def count_iterations(item_count: jax.Array, items_per_iteration: int) -> jax.Array:
    """The trip count of a loop that covers `item_count` items. Under `vmap`, it is the maximum over the batch."""
    return max_over_vmap((item_count + (items_per_iteration - 1)) // items_per_iteration)


@jax.jit
def _make_scalar() -> jax.Array:
    """Inside an enclosing `jit` the result is a tracer, although there are no arguments."""
    return jnp.zeros((), bool)


def is_tracing(arguments: PyTree) -> bool:
    """Whether the caller is inside `jit`, or inside another transformation of `arguments`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in [*jax.tree.leaves(arguments), _make_scalar()])


def vmap_sequentially(
    function: Callable[..., tuple[PyTree, PyTree]], scratch: PyTree, *args: PyTree, device_axis_name: str | None = None
) -> tuple[PyTree, PyTree]:
    """Call `function(scratch, *args) -> (scratch, result)` so that `vmap` becomes a loop that reuses `scratch`.

    On a CPU this is faster than vectorising: no run waits for another's longest episode, and memory does not grow
    with the batch. `vmap` is unchanged on other backends, and for a function with effects other than collectives
    over the device axis `device_axis_name`.
    """
    if not is_cpu_backend():
        return function(scratch, *args)
    jaxpr, output_structure = trace_function(function, scratch, *args)
    if any(getattr(effect, "name", ()) != device_axis_name for effect in jaxpr.effects):
        return function(scratch, *args)
    # checkify does not instrument the body of a custom_vmap, so it checks this copy, which is dead code otherwise.
    jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *jax.tree.leaves((scratch, args)))
    scratch_count = len(jax.tree.leaves(scratch))

    # The values that `function` closes over may be batched too, so they are passed as `consts`.
    @custom_vmap
    def call(scratch: list, consts: list, arguments: list) -> tuple[list, list]:
        outputs = jax.core.eval_jaxpr(jaxpr, consts, *scratch, *arguments)
        return outputs[:scratch_count], outputs[scratch_count:]

    @call.def_vmap
    def loop_over_batch(axis_size: int, in_batched: list, scratch: list, *inputs: list) -> tuple:
        def get_element(index: jax.Array | int, tree: PyTree, batched: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf, is_batched: leaf[index] if is_batched else leaf, tree, batched)

        def call_on_element(scratch: list, index: jax.Array) -> tuple[list, list]:
            return call(scratch, *get_element(index, list(inputs), list(in_batched[1:])))

        scratch, results = jax.lax.scan(call_on_element, get_element(0, scratch, in_batched[0]), jnp.arange(axis_size))
        return (scratch, results), ([False] * scratch_count, [True] * len(results))

    scratch, results = call(jax.tree.leaves(scratch), list(jaxpr.consts), jax.tree.leaves(args))
    return output_structure.unflatten([*scratch, *results])
