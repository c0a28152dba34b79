"""One episode as a list of environment states, for rendering."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.networks.policy import Policy, PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk, merge_leading_axes
from reinforce_jax.rollouts.layout import BatchLayout, make_layout
from reinforce_jax.rollouts.spec import RolloutSpec, derive_episode_keys
from reinforce_jax.rollouts.xla_collector import XlaCollector
from reinforce_jax.utils.indexing import make_zeros, update_rows


class _StateSink(NamedTuple):
    """The state after, and the reward of, each environment step of one episode: `[T, ...]`."""

    states: Any
    rewards: jax.Array

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> _StateSink:
        transitions = jax.tree.map(lambda x: x[:, 0], chunk.transitions)
        if transitions.substep_history is None:
            return update_rows(self, _StateSink(transitions.state, transitions.reward), chunk.times[0])
        substeps = _StateSink(*transitions.substep_history)
        return update_rows(self, merge_leading_axes(substeps), chunk.times[0] * substeps.rewards.shape[1])


def record_states(
    policy: Policy, weights: PolicyVariables, key: jax.Array, greedy: bool, max_steps: int
) -> tuple[list[Any], np.ndarray]:
    """The states of the first episode that `evaluate` runs with `key`, from its reset on, and the rewards between.

    It includes every repeat of an action, and stops after `max_steps` environment steps.
    """
    environment, policy = policy.environment, copy.copy(policy)
    action_count = max(min(environment.max_steps, -(-max_steps // environment.action_repeat)), 1)
    policy.environment = dataclasses.replace(environment, max_steps=action_count)
    spec = RolloutSpec(policy, make_layout(policy, 1), greedy, keeps_transitions=True)

    @jax.jit
    def run_episode(weights: PolicyVariables, key: jax.Array) -> tuple[Any, _StateSink, jax.Array]:
        initial_state = environment.get_env_state(environment.reset(derive_episode_keys(key, jnp.int32(0), 1)[0])[1])
        capacity = spec.layout.padded_step_count * environment.action_repeat
        sink = make_zeros(_StateSink(initial_state, jnp.float32(0)), capacity)
        statistics, sink = XlaCollector(spec).collect(weights, key, sink)
        return initial_state, sink, statistics.env_steps[0]

    initial_state, sink, length = jax.device_get(run_episode(weights, key))
    length = min(int(length), max_steps)
    states = [jax.tree.map(lambda x, time=time: x[time], sink.states) for time in range(length)]
    return [initial_state, *states], sink.rewards[:length]
