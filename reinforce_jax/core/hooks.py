"""The `reward` and `loss` hooks for custom objectives. Each maps one step of one episode to a scalar."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.core.distributions import Distribution
from reinforce_jax.utils.typing import PyTree
from reinforce_jax.utils.validation import make_unknown_name_error


class RewardStep(NamedTuple):
    """The argument of a `reward` hook."""

    observation: PyTree  # s_t, as the environment returned it
    action: PyTree  # a_t as sampled, before any clipping or squashing
    log_prob: jax.Array  # log π(a_t | s_t)
    time: jax.Array  # t, the number of earlier actions in the episode
    reward: jax.Array  # the environment's reward
    info: dict[str, Any]  # the environment's info
    network_input: PyTree = None  # the observation after any scaling or normalisation
    action_mask: PyTree = None  # booleans in the structure of the action space, or None if nothing is masked


class LossStep(NamedTuple):
    """The argument of a `loss` hook. The gradient flows through `log_prob`, `distribution` and `value`.

    The fields that `RewardStep` also has mean the same here.
    """

    observation: PyTree
    action: PyTree
    log_prob: jax.Array
    time: jax.Array
    distribution: Distribution  # π(· | s_t)
    advantage: jax.Array  # A_t, after any scaling and any weighting by γ^t
    returns: jax.Array  # G_t
    value: jax.Array | None  # V(s_t), or None without a value function
    network_input: PyTree = None
    action_mask: PyTree = None


type RewardHook = Callable[[RewardStep], jax.Array]
type LossHook = Callable[[LossStep], jax.Array]


def environment_reward(step: RewardStep) -> jax.Array:
    """The default `reward` hook: the environment's reward, unchanged."""
    return step.reward


def symlog_reward(step: RewardStep) -> jax.Array:
    """A `reward` hook for environments in which rare large rewards dominate the gradient.

    It changes the objective, in favour of frequent rewards.

    Args:
        step: one step of one episode, with the reward r.

    Returns:
        The scalar sign(r)·log(1 + |r|).
    """
    return jnp.sign(step.reward) * jnp.log1p(jnp.abs(step.reward))


def reinforce_loss(step: LossStep) -> jax.Array:
    """The default `loss` hook: −log π(a | s)·A (Williams 1992)."""
    return -step.log_prob * step.advantage


def call_hook(name: str, hook: Callable[[Any], Any], step: RewardStep | LossStep) -> jax.Array:
    """Return `hook(step)` as a float32 scalar. Error messages refer to the hook as `name`."""
    if not callable(hook):
        raise ValueError(f"{name} is {hook!r}. Pass a function of one step that returns one number.")
    try:
        result = hook(step)
    except AttributeError as error:
        if error.obj is not step:
            raise
        raise make_unknown_name_error(f"field of the {name} hook's step", str(error.name), step._fields) from error
    if isinstance(result, str) or not (jnp.isscalar(result) or getattr(result, "size", None) == 1):
        actual = f"shape {list(result.shape)}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise ValueError(
            f"The {name} hook returns {actual}, not one number. It is called on one step of one episode: "
            "return a scalar, for example by summing."
        )
    return jnp.asarray(result).astype(jnp.float32).reshape(())
