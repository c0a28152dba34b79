"""Action and observation spaces: a `Discrete`, a `Box`, or a tuple or dict of spaces."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.tree_paths import get_entry, get_leaves_by_name
from reinforce_jax.utils.typing import PyTree
from reinforce_jax.utils.validation import make_unknown_name_error

type SpaceTree = Any  # a `Discrete`, a `Box`, or a tuple or dict of `SpaceTree`s


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An integer array whose elements are each one of start, …, start + n − 1.

    A policy samples zero-based indices, and the environment receives `start` + index.

    Attributes:
        n: the number of values of an element. With `sizes`, the largest of those.
        shape: the shape of the array.
        dtype: the dtype of the array.
        start: the lowest value, or a flat tuple with that of each element.
        sizes: a flat tuple with each element's number of values, or None if all have `n`.
    """

    n: int
    shape: tuple[int, ...] = ()
    dtype: Any = jnp.int32
    start: int | tuple[int, ...] = 0
    sizes: tuple[int, ...] | None = None

    @property
    def start_values(self) -> np.ndarray:
        """`start` as an array of shape `shape`."""
        return np.reshape(self.start, self.shape) if np.ndim(self.start) else np.broadcast_to(self.start, self.shape)

    @property
    def index_mask(self) -> np.ndarray | None:
        """`[*shape, n]`, true for the valid indices of each element. None if all indices are valid."""
        return None if self.sizes is None else np.arange(self.n) < np.reshape(self.sizes, (*self.shape, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """An array whose elements lie between bounds.

    Attributes:
        low: the lower bounds, a scalar or an array that broadcasts to `shape`. −inf means unbounded.
        high: the upper bounds, likewise.
        shape: the shape of the array.
        dtype: the dtype of the array.
    """

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = jnp.float32


def read_space(space: Any) -> SpaceTree:
    """Convert a gymnax or Gymnasium space, or a `SpaceTree`, to a `SpaceTree`."""
    if isinstance(space, Discrete):
        return space
    class_names = {base.__name__ for base in type(space).__mro__}  # Gymnasium is optional, so it is not imported
    if "OneOf" in class_names:
        raise ValueError(f"{space!r} is not a space that a policy can use. Use a Tuple of its index and its subspaces.")
    if "MultiBinary" in class_names:  # its `n` is its shape
        return Discrete(2, tuple(space.shape), space.dtype)
    space = getattr(space, "spaces", space)
    if isinstance(space, Mapping):
        return {name: read_space(subspace) for name, subspace in space.items()}
    if isinstance(space, Sequence):
        return tuple(read_space(subspace) for subspace in space)
    if hasattr(space, "nvec") or hasattr(space, "n"):
        sizes = np.asarray(space.nvec if hasattr(space, "nvec") else space.n)
        starts = np.asarray(getattr(space, "start", 0))
        return Discrete(
            int(sizes.max()),
            tuple(space.shape if hasattr(space, "shape") else sizes.shape),
            getattr(space, "dtype", jnp.int32),
            start=int(starts.max()) if starts.min() == starts.max() else tuple(starts.ravel().tolist()),
            sizes=None if sizes.min() == sizes.max() else tuple(sizes.ravel().tolist()),
        )
    if hasattr(space, "low"):
        shape = space.shape if isinstance(space.shape, Sequence) else (space.shape,)
        return Box(space.low, space.high, tuple(map(int, shape)), space.dtype)
    raise ValueError(f"{space!r} is not a space that a policy can use. Use Discrete, Box, or a Tuple or Dict of those.")


def get_jax_dtype(space: Discrete | Box) -> np.dtype:
    """The dtype that holds a space's values in JAX: floating-point for a 64-bit integer `Box` that exceeds 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if dtype == space.dtype or dtype.kind not in "iu":
        return dtype
    if isinstance(space, Discrete):
        return convert_value("A Discrete space", [np.min(space.start), np.max(space.start) + space.n - 1], dtype).dtype
    bounds = (space.low, space.high)
    if not all(isinstance(bound, np.ndarray) and bound.dtype == space.dtype for bound in bounds):
        return dtype
    return convert_value("A Box space", np.append(*bounds)).dtype


def find_mask_path(observation: PyTree, name: str | None) -> str | None:
    """The dotted path of the action mask in `observation`, or None.

    The default name, "action_mask", is searched for at any depth and may be absent. Any other `name` must exist.
    """
    if name is None or get_entry(observation, name) is not None:
        return name
    leaf_names = list(get_leaves_by_name(observation))
    if name != "action_mask":
        raise make_unknown_name_error("observation entry", name, leaf_names)
    paths = [leaf_name.split(".") for leaf_name in leaf_names]
    matches = sorted({".".join(path[: path.index(name) + 1]) for path in paths if name in path})
    if len(matches) > 1:
        raise ValueError(
            f"The observation holds several masks: {', '.join(matches)}. "
            "Select one with action_mask= (--action-mask), or pass None to disable masking."
        )
    return matches[0] if matches else None


def convert_action(action: PyTree, space: SpaceTree) -> PyTree:
    """Convert an action for the environment: reshape it, clip it to its `Box` or add `start`, and cast it."""

    def convert_leaf(subspace: Discrete | Box, value: jax.Array) -> jax.Array:
        value = jnp.reshape(value, subspace.shape)
        if isinstance(subspace, Box):
            bounds = (subspace.low, subspace.high)
            value = jnp.clip(value, *(jnp.broadcast_to(jnp.asarray(x, value.dtype), subspace.shape) for x in bounds))
            if jnp.issubdtype(subspace.dtype, jnp.integer):
                value = jnp.round(value)
        elif subspace.start != 0:
            value = value.astype(jnp.int32) + subspace.start_values.astype(np.int32)
        return value.astype(get_jax_dtype(subspace))

    return jax.tree.map(convert_leaf, space, action)
