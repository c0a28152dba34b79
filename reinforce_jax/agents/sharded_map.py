"""Independent runs, sharded over devices and processes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from reinforce_jax.utils import jax_internals
from reinforce_jax.utils.batching import is_tracing
from reinforce_jax.utils.indexing import round_up
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.xla_options import CompilerOptions, JitWithOptions

_barrier_ids = itertools.count()
_BARRIER_TIMEOUT_MS = 30 * 24 * 3600 * 1000


def spread(function: Callable, devices: Sequence[jax.Device] | None = None) -> Callable:
    """Apply `jit` and `vmap` to `function`, and shard the mapped axis over devices.

    On a CPU, call the result outside your own `jit`: inside one it uses a single device.

    Args:
        function: of one run's arguments, which are pytrees.
        devices: default: all.

    Returns:
        A function from arguments `[R, ...]` to results `[R, ...]`, for any R. Every process gets all the results.

    >>> spread(jnp.square)(jnp.arange(3)).tolist()
    [0, 1, 4]
    """
    return ShardedMap({}, function, devices)


def select_run(runs: Any, index: Any) -> Any:
    """Take one run out of a batch of runs.

    Args:
        runs: states, metrics or any other pytree with leaves `[R, ...]`.
        index: an int, or any other NumPy index.

    Returns:
        The same pytree, with `leaf[index]` for every leaf.
    """
    if isinstance(index, int) and not -(run_count := _count_runs(runs)) <= index < run_count:
        raise ValueError(f"There is no run {index} among {run_count}. Give an index from 0 to {run_count - 1}.")
    return jax.tree.map(lambda leaf: leaf[index], runs)


class ShardedMap:
    """`spread`, with compiler options."""

    def __init__(
        self, options: CompilerOptions, function: Callable, devices: Sequence[jax.Device] | None = None
    ) -> None:
        self._function, self._devices = function, devices
        self._unsharded = JitWithOptions(options, vmap_over_runs(function))
        self._sharded = JitWithOptions(options, self._map_shards, static_argnums=0)

    @ignore_ambient_mesh
    def __call__(self, *args: Any) -> Any:
        # XLA aborts when one CPU device has waited 40 s for another, and runs can differ by far more. So a second
        # program gathers the results once all are ready. That is not possible inside a single trace.
        if (mesh := self._select_mesh(args)) is None or (is_cpu_backend() and is_tracing(args)):
            return self._unsharded(*args)
        results = jax.block_until_ready(self._sharded(mesh, *args))
        if mesh.is_multi_process and not is_tracing(results):
            _wait_for_processes(mesh)
        return _gather_results(results, mesh, _count_runs(args))

    @ignore_ambient_mesh
    def lower(self, *args: Any) -> jax.stages.Lowered:
        mesh = self._select_mesh(args)
        return self._unsharded.lower(*args) if mesh is None else self._sharded.lower(mesh, *args)

    def _select_mesh(self, args: tuple) -> jax.sharding.Mesh | None:
        devices = list(jax.devices() if self._devices is None else self._devices)
        if jax.process_count() == 1:
            devices = devices[: _count_runs(args)]
        return None if len(devices) == 1 and self._devices is None else jax.sharding.Mesh(devices, ("runs",))

    def _map_shards(self, mesh: jax.sharding.Mesh, *args: Any) -> Any:
        run_count, spec = _count_runs(args), jax.P("runs")
        rows = jnp.minimum(jnp.arange(round_up(run_count, mesh.size)), run_count - 1)  # padding repeats the last run
        function = vmap_over_runs(self._function)
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(
            *select_run(args, rows)
        )


def vmap_over_runs(function: Callable) -> Callable:
    """`jax.vmap(function)`. A single run is not mapped, which saves tracing the program a second time."""

    def mapped(*args: Any) -> Any:
        if {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(args)} != {(1,)}:
            return jax.vmap(function)(*args)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*select_run(args, 0)))

    return mapped


def _count_runs(runs: Any) -> int:
    return len(jax.tree.leaves(runs)[0])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gather_results(results: Any, mesh: jax.sharding.Mesh, run_count: int) -> Any:
    """Replicate `results` with one collective per dtype, since on CPUs each collective waits for all devices."""
    leaves, structure = jax.tree.flatten(results)
    sharded, replicated = jax.NamedSharding(mesh, jax.P("runs")), jax.NamedSharding(mesh, jax.P())
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        indices = [index for index, leaf in enumerate(leaves) if leaf.dtype == dtype]
        matrices = [leaves[index].reshape(len(leaves[index]), -1) for index in indices]
        packed = jax.lax.with_sharding_constraint(jnp.concatenate(matrices, 1), sharded)
        packed = jax.lax.with_sharding_constraint(packed, replicated)[:run_count]
        for index, columns in zip(indices, jax.lax.split(packed, [x.shape[1] for x in matrices], 1), strict=True):
            leaves[index] = columns.reshape(run_count, *leaves[index].shape[1:])
    return jax.lax.with_sharding_constraint(jax.tree.unflatten(structure, leaves), replicated)


def _wait_for_processes(mesh: jax.sharding.Mesh) -> None:
    """JAX's public barriers are collectives with a fixed timeout. The coordinator's barrier takes any timeout."""
    if (client := jax_internals.distributed.global_state.client) is not None:
        processes = sorted({device.process_index for device in mesh.devices.flat})
        client.wait_at_barrier(f"reinforce_jax_spread_{next(_barrier_ids)}", _BARRIER_TIMEOUT_MS, processes)
