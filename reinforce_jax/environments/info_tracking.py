"""Selects the entries of a step's `info` that are reported per episode."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.tree_paths import get_leaves_by_name, is_subpath
from reinforce_jax.utils.validation import make_unknown_name_error

_TRACK_MODES = ("sum", "last")


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.dtype(value.dtype).kind in "biuf"
    return isinstance(value, int | float)


def filter_arrays(info: dict) -> dict:
    """Replace with None the leaves that a compiled function cannot return, such as strings."""

    def convert_leaf(leaf: Any) -> jax.Array | None:
        if isinstance(leaf, jax.Array):
            return leaf
        return jnp.asarray(convert_value("An entry of info", leaf)) if is_numeric(leaf) else None

    return jax.tree.map(convert_leaf, info)


def resolve_track_modes(track: Mapping[str, str], info: dict) -> dict[str, str]:
    """Return the mode of each leaf of `info` that `track` names, directly or through a parent dict."""
    if not isinstance(track, Mapping):
        raise ValueError(f'track is {track!r}. Pass a dict such as {{"cost": "sum", "success": "last"}}.')
    leaf_names = list(get_leaves_by_name(info))
    modes: dict[str, str] = {}
    for name in sorted(track, key=str):  # a parent sorts before its entries, so their modes take precedence
        if track[name] not in _TRACK_MODES:
            raise make_unknown_name_error(f"track mode for {name}:", str(track[name]), _TRACK_MODES)
        matches = [leaf_name for leaf_name in leaf_names if is_subpath(leaf_name, name)]
        if not matches:
            hint = "" if leaf_names else "The environment's step returns no numeric entries in info"
            raise make_unknown_name_error("entry of info", str(name), leaf_names, hint)
        modes |= dict.fromkeys(matches, track[name])
    return modes


def get_tracked_entries(info: dict, modes: Mapping[str, str]) -> dict[str, jax.Array]:
    leaves = get_leaves_by_name(info)
    return {name: leaves[name].astype(jnp.float32) for name in modes}
