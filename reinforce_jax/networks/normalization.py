"""Rescaling of observations by running statistics, before a network gets them."""

from typing import Any

import jax
import jax.numpy as jnp

from reinforce_jax import compiler
from reinforce_jax.core.moments import Moments, normalize_observation
from reinforce_jax.core.spaces import Box
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.utils.tree_paths import get_leaves_by_name, is_subpath

type ObservationStats = dict[str, Moments]  # the keys are stored in checkpoints


class ObservationNormalizer:
    """Standardizes every non-boolean `Box` leaf, or else with `scale_bytes` scales the uint8 ones. Never the mask."""

    def __init__(
        self, environment: BoundEnvironment, mask_name: str | None, standardize: bool, scale_bytes: bool
    ) -> None:
        self._environment = environment
        prefix, self._rescale = ("observation", normalize_observation) if standardize else ("bytes", _scale_bytes)
        leaves = zip(get_leaves_by_name(environment.observation), environment.observation_spaces, strict=True)
        self._leaf_indices = {
            f"{prefix}.{name}".rstrip("."): index
            for index, (name, space) in enumerate(leaves)
            if isinstance(space, Box)
            and (space.dtype != bool if standardize else scale_bytes and space.dtype == jnp.uint8)
            and not is_subpath(name, mask_name)
        }

    def make_empty_stats(self) -> ObservationStats:
        spaces = self._environment.observation_spaces
        return {name: Moments.empty(spaces[index].shape) for name, index in self._leaf_indices.items()}

    def compute_stats(self, observations: Any, mask: jax.Array) -> ObservationStats:
        leaves = jax.tree.leaves(observations)
        return {name: Moments.from_samples(leaves[index], mask) for name, index in self._leaf_indices.items()}

    def normalize(self, stats: ObservationStats, observation: Any) -> Any:
        """The network's input for one observation, with its sparse leaves marked for the compiler."""
        leaves, structure = jax.tree.flatten(observation)
        for index, is_sparse in enumerate(self._environment.sparse_leaves):
            if is_sparse:
                leaves[index] = compiler.mark_sparse(leaves[index])
        for name, index in self._leaf_indices.items():
            leaves[index] = self._rescale(leaves[index], stats[name])
        return jax.tree.unflatten(structure, leaves)


def _scale_bytes(observation: jax.Array, moments: Moments) -> jax.Array:
    """Divide by the largest root mean square so far: uint8 may hold pixels up to 255, or small category indices."""
    scale = jnp.hypot(moments.mean, moments.std).max()
    return observation.astype(jnp.float32) / jnp.where(moments.size > 0, jnp.maximum(scale, 1), 255)
