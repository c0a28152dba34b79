"""The training state, and the metrics of an update."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from reinforce_jax.core.moments import Moments
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.utils.shapes import find_shape_differences


class State(struct.PyTreeNode):
    """Everything that a run depends on, as arrays."""

    params: Any  # as the network's init returned them, but with half-precision parameters in float32
    value_params: Any  # of a separate value network, or None
    observation_stats: dict[str, Moments]
    opt_state: Any
    key: jax.Array  # raw key data
    update: jax.Array  # updates so far, skipped ones included
    step_words: jax.Array  # `env_steps` as two uint32, low word first, since int32 overflows at 2³¹

    @property
    def weights(self) -> PolicyVariables:
        return PolicyVariables(self.params, self.value_params, self.observation_stats)

    @property
    def env_steps(self) -> Any:
        """Environment steps so far, as NumPy int64. Under a JAX transformation, which has no int64, as a float32."""
        if isinstance(self.step_words, jax.core.Tracer):
            return self.rounded_env_steps
        words = np.asarray(self.step_words, np.int64)
        return words[..., 0] + (words[..., 1] << 32)

    @property
    def rounded_env_steps(self) -> jax.Array:
        """Environment steps so far as a float32, for schedules inside `jit`."""
        words = self.step_words.astype(jnp.float32)
        return words[..., 0] + words[..., 1] * 2.0**32

    def is_within_budget(self, budget: jax.Array) -> jax.Array:
        """Whether `env_steps` is less than `budget`, which is given as `to_step_words` returns it."""
        low, high = self.step_words
        return (high < budget[1]) | ((high == budget[1]) & (low < budget[0]))

    def increment_counters(self, env_steps: jax.Array, is_active: jax.Array) -> State:
        """Add one update and `env_steps` steps, if `is_active`."""
        low = self.step_words[0] + jnp.where(is_active, env_steps, 0).astype(jnp.uint32)
        high = self.step_words[1] + (low < self.step_words[0]).astype(jnp.uint32)
        return self.replace(update=self.update + is_active.astype(jnp.int32), step_words=jnp.stack([low, high]))


class Metrics(struct.PyTreeNode):
    """Scalars for one update, or arrays `[num_updates]` for several."""

    episode_return: jax.Array  # undiscounted, mean over the batch
    episode_length: jax.Array  # mean over the batch
    env_steps: jax.Array  # environment steps in this update
    loss: jax.Array
    entropy: jax.Array  # mean over the batch's steps
    grad_norm: jax.Array  # before the optimiser
    explained_variance: jax.Array | None  # of the returns by V; None without a value function
    skipped: jax.Array  # a value was not finite, so the update changed nothing
    info: dict[str, jax.Array] = struct.field(default_factory=dict)  # the tracked entries, means over the batch

    @property
    def non_finite_source(self) -> str:
        """What was not finite in one update that was skipped. Read it outside `jit`."""
        if not math.isfinite(self.entropy):
            return "observation or network output"
        if not math.isfinite(self.episode_return):
            return "reward"
        if not math.isfinite(self.grad_norm):
            return "gradient, from an observation, a hook or a derivative"
        return "observation or optimiser step"


def to_step_words(count: int | np.ndarray) -> np.ndarray:
    """A step count in the format of `State.step_words`."""
    return np.array([int(count) % 2**32, int(count) >> 32], np.uint32)


_ARGUMENT_BY_FIELD = {
    "params": "network",
    "value_params": "baseline",
    "observation_stats": "normalize_observations",
    "opt_state": "optimizer and baseline",
}


def check_state_structure(actual: State | PolicyVariables, expected: State | PolicyVariables) -> None:
    """Reject a state whose shapes are not those of this agent, and name the first difference in each field."""
    compare_shapes = functools.partial(find_shape_differences, compare_dtypes=False)
    if compare_shapes(actual.params, expected.params) and not compare_shapes(
        actual.params, expected.params, batch_axis_count=1
    ):
        raise ValueError("This state holds several runs. Map the call with jax.vmap, or take one with select_run.")
    messages = [
        f"{name} is {in_state} in the state and {in_agent} in this agent (see {argument})"
        for field, argument in _ARGUMENT_BY_FIELD.items()
        for name, in_state, in_agent in compare_shapes(
            getattr(actual, field, None), getattr(expected, field, None), field
        )[:1]
    ]
    if messages:
        raise ValueError(
            f"This state belongs to another agent: {'; '.join(messages)}. Build the agent with the settings that "
            "made the state. To transfer weights, use agent.init(key).replace(params=..., observation_stats=...)."
        )


def validate_variables(actual: PolicyVariables, expected: PolicyVariables) -> PolicyVariables:
    """`actual`, validated for acting. A value network that this agent lacks is dropped: it affects no action."""
    actual = actual._replace(value_params=None) if expected.value_params is None else actual
    check_state_structure(actual, expected)
    return actual
