"""Replaces the PRNG keys that some suites store in their state.

Otherwise, episodes that share an initial state would also share all later randomness.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from reinforce_jax.environments.types import EnvState
from reinforce_jax.utils.tree_paths import format_path, get_leaves_by_name


def is_typed_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_key(name: str, leaf: Any) -> bool:
    is_key_data = getattr(leaf, "dtype", None) == jnp.uint32 and leaf.ndim == 1 and name.endswith(("key", "rng"))
    return is_key_data or (is_typed_key(leaf) and leaf.ndim == 0)


def replace_keys(state: EnvState, key: jax.Array) -> EnvState:
    """Derive each key in `state` from `key`."""
    names = [name for name, leaf in get_leaves_by_name(state).items() if is_key(name, leaf)]
    return _map_keys(lambda name: jax.random.fold_in(key, names.index(name)), state)


def restore_keys(state: EnvState, original: EnvState) -> EnvState:
    """Copy the keys of `original` into `state`, so that key derivation is dead code in a deterministic step."""
    return _map_keys(get_leaves_by_name(original).get, state)


def _map_keys(get_key: Callable[[str], jax.Array | None], state: EnvState) -> EnvState:
    def replace_leaf(path: tuple, leaf: Any) -> Any:
        name = format_path(path)
        return new_key if is_key(name, leaf) and (new_key := get_key(name)) is not None else leaf

    return jax.tree.map_with_path(replace_leaf, state)
