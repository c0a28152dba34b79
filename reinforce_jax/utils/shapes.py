"""Comparison of the shapes and dtypes of two pytrees, leaf by leaf."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from reinforce_jax.utils.tree_paths import get_leaves_by_name


class ShapeDifference(NamedTuple):
    """One leaf that differs. Each side is a description such as `float32[4, 32]` or `[4, 32]`, or `absent`."""

    name: str  # dotted path
    actual: str
    expected: str


def find_shape_differences(
    actual: Any, expected: Any, prefix: str = "", *, compare_dtypes: bool = True, batch_axis_count: int = 0
) -> list[ShapeDifference]:
    """The leaves that differ, matched by dotted path, in the order of `expected` and then of `actual`.

    Args:
        actual, expected: pytrees of arrays, Python scalars or `jax.ShapeDtypeStruct`.
        prefix: the path of both trees' root.
        compare_dtypes: if false, only shapes are compared and described.
        batch_axis_count: the number of leading axes of each leaf of `actual` to ignore.
    """

    def describe_leaves(tree: Any, first_axis: int) -> dict[str, str]:
        descriptions = {}
        for name, leaf in get_leaves_by_name(tree).items():
            dtype = _get_dtype(leaf) if compare_dtypes else ""
            descriptions[f"{prefix}.{name}".strip(".")] = f"{dtype}{list(np.shape(leaf)[first_axis:])}"
        return descriptions

    actual, expected = describe_leaves(actual, batch_axis_count), describe_leaves(expected, 0)
    return [
        ShapeDifference(name, actual.get(name, "absent"), expected.get(name, "absent"))
        for name in expected | actual
        if actual.get(name) != expected.get(name)
    ]


def _get_dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
