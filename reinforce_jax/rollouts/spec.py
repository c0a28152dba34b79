"""The definition of a batch of episodes, shared by all collectors: its keys, its initial states and one step.

Keys derive from the episode's index and the time, so an episode does not depend on where or when it runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.core.distributions import Joint
from reinforce_jax.core.hooks import RewardHook, RewardStep, call_hook, environment_reward
from reinforce_jax.environments.bound_environment import Transition
from reinforce_jax.networks.policy import Carry, Policy, PolicyOutput, PolicyVariables, vmap_over_slots
from reinforce_jax.rollouts.buffer import StepData
from reinforce_jax.rollouts.episode_statistics import TERMINATED, TRUNCATED, EpisodeStatistics, StepChunk
from reinforce_jax.rollouts.initial_states import InitialStates, select_initial_action
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.utils.indexing import arange_int32, gather_rows, make_zeros, repeat_rows, select_rows
from reinforce_jax.utils.prng import derive_threefry_key, wrap_threefry_key

type ForcedAction = tuple[jax.Array, Any]  # a condition, and the sample that replaces the policy's where it holds


class EpisodeState(NamedTuple):
    """What one step passes to the next."""

    recurrent_state: list[jax.Array]
    observation: list[jax.Array]  # packed
    env_state: Any


class InitialBatch(NamedTuple):
    """P = `layout.padded_episode_count` episodes before their first step."""

    keys: jax.Array  # [P, 2], raw data of each episode's step key
    is_valid: jax.Array  # [P], false in padding
    states: EpisodeState  # [P, ...]
    static_carry: list[jax.Array]  # one row per shared-carry group
    initial_actions: jax.Array | None  # [P], with multistart


def derive_episode_keys(
    key: jax.Array, episode: jax.Array, group_size: int, key_offset: int = 0
) -> tuple[jax.Array, jax.Array]:
    """An episode's reset key, which its group shares, and its step key, which is that of `episode + key_offset`."""
    key = derive_threefry_key(key)
    return jax.random.fold_in(key, 2 * (episode // group_size)), jax.random.fold_in(key, 2 * (episode + key_offset) + 1)


def derive_step_keys(key: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The policy's key and the environment's key at one step of an episode."""
    return jax.random.fold_in(key, 2 * time), jax.random.fold_in(key, 2 * time + 1)


def is_undefined(distribution: Joint, sample: Any) -> jax.Array:
    """Whether `sample` comes from a network that returned NaN. A discrete sample alone does not show it."""
    leaves = jax.tree.leaves(sample)
    if all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves):
        return jnp.stack([jnp.isnan(leaf).any() for leaf in leaves]).any()
    return jnp.isnan(distribution.log_prob(sample))


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutSpec:
    """The episodes that a collector is to run."""

    policy: Policy
    layout: BatchLayout
    greedy: bool = False  # take each distribution's mode
    bootstrap: bool = False  # compute V of each truncated episode's last observation
    reward: RewardHook = environment_reward
    starts: InitialStates | None = None  # one for each group, in order
    samples_starts: bool = False  # instead, each group draws one of `starts` uniformly
    multistart: bool = False  # the episodes of a group take different initial actions
    is_evaluation: bool = False  # report truncation, and give a NaN reward where the policy is undefined
    keeps_transitions: bool = False  # pass each `Transition` to the sink
    key_offset: int = 0  # step keys to skip, because another rollout from the same initial states uses them

    def make_empty_statistics(self, episode_count: int) -> EpisodeStatistics:
        floats, integers = jnp.zeros(episode_count, jnp.float32), jnp.zeros(episode_count, jnp.int32)
        return EpisodeStatistics(
            returns=floats,
            lengths=integers,
            env_steps=integers,
            absolute_reward_sums=floats,
            shaped_returns=None if self.reward is environment_reward else floats,
            bootstrap_values=floats if self.bootstrap else None,
            truncated=jnp.zeros(episode_count, bool) if self.is_evaluation else None,
            info=make_zeros(self.policy.environment.tracked, episode_count),
        )

    def reset_batch(self, weights: PolicyVariables, key: jax.Array) -> InitialBatch:
        layout, policy, stride = self.layout, self.policy, self.layout.shared_carry_group_size
        local_indices = arange_int32(layout.padded_episode_count)
        indices = local_indices + layout.get_episode_offset()
        reset_keys, keys = jax.vmap(lambda i: derive_episode_keys(key, i, layout.group_size, self.key_offset))(indices)
        # The initial state and carry are computed once for each shared-carry group.
        observations, states = jax.vmap(self._reset_group)(reset_keys[::stride], indices[::stride] // layout.group_size)
        carry = jax.lax.stop_gradient(jax.vmap(policy.init_carry, (None, 0))(weights, observations))
        packed = jax.vmap(policy.environment.pack_observation)(observations)
        return InitialBatch(
            jax.random.key_data(keys),
            (local_indices < layout.local_episode_count) & (indices < layout.global_episode_count),
            repeat_rows(EpisodeState(carry.recurrent_state, packed, states), stride),
            carry.static,
            self.select_initial_actions(weights, key, carry, observations, indices),
        )

    def _reset_group(self, key: jax.Array, group_index: jax.Array) -> tuple[Any, Any]:
        if self.starts is None:
            return self.policy.environment.reset(key)
        if self.samples_starts:
            group_index = jax.random.randint(key, (), 0, len(jax.tree.leaves(self.starts)[0]), jnp.int32)
        return self.policy.environment.reset_to_state(*gather_rows(self.starts, group_index))

    def select_initial_actions(
        self, weights: PolicyVariables, key: jax.Array, carry: Carry, observations: Any, episode_indices: jax.Array
    ) -> jax.Array | None:
        """The actions that `multistart` forces. `carry` and `observations` may have one row per shared-carry group."""
        if not self.multistart:
            return None
        policy, group_size = self.policy, self.layout.group_size

        def select_actions(carry: Carry, observation: Any, indices: jax.Array) -> jax.Array:
            key_index = jnp.uint32(2**31) + (indices[0] // group_size).astype(jnp.uint32)  # above every episode's
            order_key = jax.random.fold_in(derive_threefry_key(key), key_index)
            distribution = policy.apply_policy(weights, carry, observation).distribution
            action_count = policy.environment.action_space.n
            actions = select_initial_action(distribution, action_count, order_key, indices % group_size)
            return actions.astype(policy.sample.dtype)

        row_count = len(jax.tree.leaves(observations)[0])
        return jax.vmap(select_actions)(carry, observations, episode_indices.reshape(row_count, -1)).ravel()

    def apply_policy(self, weights: PolicyVariables, carry: Carry, packed_observation: list[jax.Array]) -> PolicyOutput:
        return self.policy.apply_policy(weights, carry, self.policy.environment.unpack_observation(packed_observation))

    def select_sample(self, distribution: Joint, noise: list, forced: Sequence[ForcedAction]) -> Any:
        """The sample or the mode, in the dtype that is stored, unless one of `forced` applies."""
        sample = distribution.mode() if self.greedy else distribution.sample_from(noise)
        sample = jax.tree.map(lambda leaf, template: leaf.astype(template.dtype), sample, self.policy.sample)
        for condition, replacement in forced:
            sample = select_rows(condition, replacement, sample)
        return sample

    def step(
        self,
        output: PolicyOutput,
        time: jax.Array,
        state: EpisodeState,
        noise: list,
        env_key: jax.Array,
        forced: Sequence[ForcedAction],
    ) -> tuple[EpisodeState, tuple[StepData, StepChunk, Transition | None]]:
        """One step of one episode, given the policy's `output` at `state`: the next state, and the data to record."""
        environment, distribution = self.policy.environment, output.distribution
        sample = self.select_sample(distribution, noise, forced)
        # A caller may differentiate a policy that closes over its weights.
        recurrent_state, sample, action = jax.lax.stop_gradient(
            (output.recurrent_state, sample, distribution.to_action(sample))
        )
        result = environment.step(wrap_threefry_key(env_key), state.env_state, action)
        reward, env_reward = result.reward, None  # one array serves for both, unless a hook makes them differ
        if self.is_evaluation:
            reward = jnp.where(is_undefined(distribution, sample), jnp.nan, reward)
        if self.reward is not environment_reward:
            log_prob, observation = distribution.log_prob(sample), environment.unpack_observation(state.observation)
            hook_step = RewardStep(observation, sample, log_prob, time, reward, result.info, *output.inputs)
            reward, env_reward = jax.lax.stop_gradient(call_hook("reward", self.reward, hook_step)), reward
        done_type = jnp.where(result.terminated, TERMINATED, jnp.where(result.truncated, TRUNCATED, 0))
        return EpisodeState(recurrent_state, environment.pack_observation(result.observation), result.state), (
            StepData(state.observation, sample, reward, output.value),
            StepChunk(env_reward, None, done_type, result.step_count, result.tracked),  # type: ignore[arg-type]
            result if self.keeps_transitions else None,
        )

    def complete_chunk(self, chunk: StepChunk, rewards: jax.Array, times: jax.Array) -> StepChunk:
        """The `[T, N]` chunk that `step` gave at `times` `[T]`, with the recorded `rewards` and the time limit."""
        at_limit = (chunk.done_types == 0) & (times[:, None] >= self.policy.environment.max_steps - 1)
        return chunk._replace(
            done_types=jnp.where(at_limit, TRUNCATED, chunk.done_types),
            rewards=rewards,
            env_rewards=rewards if chunk.env_rewards is None else chunk.env_rewards,
        )

    def compute_values(self, weights: PolicyVariables, static_carry: list, states: EpisodeState) -> jax.Array:
        """V of a batch of `states`."""
        carry = Carry(static_carry, states.recurrent_state)
        return vmap_over_slots(lambda *args: self.apply_policy(weights, *args).value, carry, states.observation)
