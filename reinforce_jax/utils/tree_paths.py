"""Dotted paths into pytrees, such as `trajectory.0`."""

from collections.abc import Mapping
from typing import Any

import jax

from reinforce_jax.utils.typing import PyTree


def get_entry(tree: PyTree, path: str) -> PyTree:
    """The subtree at the dotted `path`, or None if there is none. The empty path is `tree` itself."""
    for name in path.split(".") if path else ():
        if isinstance(tree, Mapping):
            tree = tree.get(name)
        elif name.isdigit() and hasattr(tree, "__getitem__"):
            tree = tree[int(name)] if int(name) < len(tree) else None
        else:
            tree = getattr(tree, name, None)
    return tree


def format_path(path: tuple) -> str:
    """Convert a JAX key path to a dotted path."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def get_leaves_by_name(tree: PyTree) -> dict[str, Any]:
    return {format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_subpath(name: str, path: str | None) -> bool:
    """Whether the dotted path `name` is `path` or one of its descendants."""
    return path is not None and f"{name}.".startswith(f"{path}.")
