"""Row operations on pytrees, and index arithmetic. Indices must be non-negative, which saves the sign handling."""

import jax
import jax.numpy as jnp

from reinforce_jax.utils.typing import PyTree


def gather_rows[Tree](tree: Tree, index: jax.Array) -> Tree:
    """The rows at `index` of every leaf. An out-of-range index is clamped."""
    return jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip", wrap_negative_indices=False), tree)


def update_rows[Tree](tree: Tree, rows: Tree, start: jax.Array) -> Tree:
    """Overwrite consecutive rows of every leaf, beginning at `start`."""
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0, allow_negative_indices=False),
        tree,
        rows,
    )


def scatter_rows[Tree](tree: Tree, rows: Tree, index: jax.Array | tuple[jax.Array, ...]) -> Tree:
    """Overwrite the rows at `index` of every leaf. A row whose index is out of range is dropped."""
    return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop", wrap_negative_indices=False), tree, rows)


def repeat_rows[Tree](tree: Tree, repeats: int) -> Tree:
    """`jnp.repeat` along axis 0 of every leaf."""
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, repeats, 0), tree) if repeats > 1 else tree


def make_zeros(shapes: PyTree, *leading_shape: int) -> PyTree:
    """Zero arrays for a pytree of shapes and dtypes, with `leading_shape` prepended to each shape."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading_shape, *leaf.shape), leaf.dtype), shapes)


def select_rows[Tree](mask: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
    """`jnp.where` on every leaf, with `mask` aligned to the leading axes."""

    def select_leaf(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, jnp.ndim(true_leaf))), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def arange_int32(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def divide_index(index: jax.Array, divisor: int) -> jax.Array:
    return jax.lax.div(index, jnp.asarray(divisor, index.dtype))


def mod_index(index: jax.Array, divisor: int) -> jax.Array:
    return jax.lax.rem(index, jnp.asarray(divisor, index.dtype))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
