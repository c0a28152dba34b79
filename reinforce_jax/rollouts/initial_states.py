"""User-supplied initial states (`starts`), and the forced initial actions of `multistart`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.distributions import Joint
from reinforce_jax.core.spaces import Discrete
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.networks.policy import Policy
from reinforce_jax.utils.indexing import arange_int32
from reinforce_jax.utils.shapes import find_shape_differences
from reinforce_jax.utils.tree_paths import get_leaves_by_name

type InitialStates = tuple[Any, Any]  # observations and environment states, with a leading axis

_MASKED_LOG_PROB = -1e4  # a lower log-probability comes from a mask, including one that is added to the logits
_HINT = "Pass (observations, env_states) with a leading axis, as jax.vmap(env.reset) gives them."


def validate_initial_states(
    starts: Any, environment: BoundEnvironment, expected_count: int | None = None
) -> InitialStates | None:
    """`starts` as arrays in the tree structure of the environment's reset. None stays None."""
    if starts is None:
        return None
    jax.eval_shape(environment.reset_to_state, *environment.initial_state)  # raises if the state cannot be set
    if not isinstance(starts, tuple | list) or len(starts) != 2:
        raise ValueError(f"starts is a {type(starts).__name__}, not a pair. {_HINT}")
    for kind, tree, template in zip(("observation", "state"), starts, environment.initial_state, strict=True):
        if (fields := list(get_leaves_by_name(tree))) != (expected_fields := list(get_leaves_by_name(template))):
            raise ValueError(
                f"Each {kind} in starts has the fields {fields}, but the environment's has {expected_fields}. {_HINT}"
            )
        differences = find_shape_differences(tree, template, kind, compare_dtypes=False, batch_axis_count=1)
        for name, actual, expected in differences:
            raise ValueError(
                f"In starts, each {name} has shape {actual}, but the environment's has {expected}. {_HINT}"
            )
        if not all(map(np.ndim, jax.tree.leaves(tree))):
            raise ValueError(f"In starts, a leaf of the {kind} has shape []. {_HINT}")
    counts = {np.shape(leaf)[0] for leaf in jax.tree.leaves(starts)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"The arrays in starts have {sorted(counts)} rows. Give them all one length, at least 1.")
    if expected_count is not None and counts != {expected_count}:
        raise ValueError(
            f"starts holds {counts.pop()} starts, but {expected_count} are needed: one for each episode, or for each "
            "group that shares a start. Give that many, or change num_episodes."
        )
    return jax.tree.unflatten(jax.tree.structure(environment.initial_state), map(jnp.asarray, jax.tree.leaves(starts)))


def check_multistart(policy: Policy, group_size: int, hint: str) -> None:
    space = policy.environment.action_space
    if not isinstance(space, Discrete) or space.shape:
        raise ValueError(
            "multistart gives each episode another first action, so an action must be one discrete choice, not "
            "continuous or made of several parts. Turn multistart off."
        )
    if group_size < 2:
        raise ValueError(f"multistart needs several episodes that share a start. {hint}")


def select_initial_action(distribution: Joint, num_actions: int, key: jax.Array, group_rank: jax.Array) -> jax.Array:
    """Entry `group_rank`, cyclically, of the permutation of the allowed actions that `key` gives."""
    allowed = jax.vmap(distribution.log_prob)(arange_int32(num_actions)) > _MASKED_LOG_PROB
    order = jnp.argsort(jnp.where(allowed, jax.random.uniform(key, (num_actions,)), 2))
    return order[group_rank % jnp.maximum(allowed.sum(dtype=jnp.int32), 1)]
