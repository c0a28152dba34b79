"""The encoding of observation entries as inputs of the built-in networks."""

import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.spaces import Box, Discrete

_COUNTER_NAME = re.compile(r"(^|_)(t|time|timer|timestep|clock|steps?|count|counter|ticks?|turns?|moves)($|_)")


def find_counters(spaces: Mapping[str, Discrete | Box]) -> list[str]:
    """The `Discrete` entries to encode as numbers, because their one-hot encoding would dominate the input.

    An observation with a single entry always stays one-hot, as in a tabular policy.
    """

    def is_counter(name: str, space: Discrete | Box) -> bool:
        max_one_hot_size = 32 if _COUNTER_NAME.search(name.rpartition(".")[2].lower()) else 1024
        return isinstance(space, Discrete) and space.n > max_one_hot_size

    return [name for name, space in spaces.items() if len(spaces) > 1 and is_counter(name, space)]


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether `shape` looks like `[C, H, W]`: the last two axes are equal, or the first is too short to be H."""
    if len(shape) != 3 or min(shape[1:]) < 5 or shape[0] == shape[1]:
        return False
    return shape[1] == shape[2] or shape[0] < 5 or min(shape[1:]) > max(shape[0], 32)


def encode_entry(leaf: jax.Array, space: Discrete | Box, *, is_counter: bool, is_mask: bool) -> jax.Array:
    """Convert one observation entry to float32. A `Discrete` entry is flattened, and one-hot unless `is_counter`."""
    if isinstance(space, Discrete):
        index = leaf.astype(jnp.int32) - space.start_values.astype(np.int32) if space.start != 0 else leaf
        if is_counter:
            return index.astype(jnp.float32).ravel() / space.n
        return jax.nn.one_hot(index, space.n, dtype=jnp.float32).ravel()
    if leaf.dtype == jnp.uint8:  # only outside an agent, which scales bytes by their running statistics
        return leaf.astype(jnp.float32) / 255
    if is_mask and leaf.dtype != bool:  # an additive mask holds −1e9 or −inf
        return jnp.maximum(leaf.astype(jnp.float32), -1)
    return leaf.astype(jnp.float32)
