"""Isolation from the caller's mesh. The library's programs, and most environments, have no explicit sharding types."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def ignore_ambient_mesh[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, unaffected by `jax.set_mesh` and by arguments that are typed with explicit mesh axes.

    Outside a transformation it runs without the mesh, and its results are uncommitted, so that they are valid both
    inside and outside the mesh. Inside a transformation, it runs with automatic axes.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            meshes = (array.aval.sharding.mesh for array in arrays.values())  # type: ignore[attr-defined]
            mesh = next((candidate for candidate in meshes if not candidate.empty and candidate.explicit_axes), mesh)
        if mesh.empty or mesh.manual_axes:
            return function(*args, **kwargs)

        def call_with_arrays(arrays: dict[int, Any]) -> T:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        try:
            without_mesh = jax.set_mesh(None)
        except ValueError:  # JAX allows this only outside transformations
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(call_with_arrays, out_sharding=jax.P())(arrays)
        with without_mesh:
            return _uncommit(call_with_arrays(_uncommit(arrays)))

    return call


def _uncommit[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.device_put(jax.device_get(x)) if getattr(x, "committed", False) else x, tree)
