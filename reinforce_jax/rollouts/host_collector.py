"""Complete episodes of an environment that runs in Python.

The episodes run in sub-batches of S, in a pool of S copies of the environment. Each step is one compiled call of the
policy for all S slots, whose shapes never change, and then one step of each copy whose episode is active.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from reinforce_jax import compiler
from reinforce_jax.core.hooks import RewardStep, call_hook, environment_reward
from reinforce_jax.core.spaces import convert_action
from reinforce_jax.environments.host import BoundHostEnvironment, Pool, reject_tracing
from reinforce_jax.environments.host_info import InfoEntry, InfoPath, find_hook_entries
from reinforce_jax.networks.policy import Carry, PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk, StepData, get_step_shapes
from reinforce_jax.rollouts.collector import RolloutSink
from reinforce_jax.rollouts.episode_statistics import (
    TERMINATED,
    TRUNCATED,
    EpisodeStatistics,
    StepChunk,
    accumulate_chunk,
)
from reinforce_jax.rollouts.size_heuristics import select_compiler_options
from reinforce_jax.rollouts.spec import RolloutSpec, derive_episode_keys, derive_step_keys, is_undefined
from reinforce_jax.utils.batching import count_iterations, is_tracing
from reinforce_jax.utils.indexing import arange_int32, round_up, update_rows
from reinforce_jax.utils.prng import wrap_threefry_key
from reinforce_jax.utils.xla_options import get_o0_options

# The arrays grow with the longest episode. They grow rarely, because the update compiles for each capacity.
_INITIAL_CAPACITY, _GROWTH_FACTOR = 1024, 4


class HostTrajectories(NamedTuple):
    """NumPy arrays `[T, N, ...]`, undefined after an episode's end. Fields that nothing will read are None."""

    steps: StepData  # with the environment's rewards
    recurrent_states: list[np.ndarray]  # [chunks, N, ...], before each chunk's first step
    done_types: np.ndarray
    env_steps: np.ndarray | None  # where actions repeat
    tracked: dict[str, np.ndarray]
    log_probs: np.ndarray | None  # for a reward hook
    info: dict[InfoPath, np.ndarray]  # the entries that the reward hook reads
    is_undefined: np.ndarray | None  # in an evaluation: the policy returned NaN
    bootstrap_values: np.ndarray | None  # [1, N]: V of each episode's last observation


class _RolloutConstants(NamedTuple):
    """The constant arguments of a sub-batch's policy calls. Flat lists make a compiled call cheaper."""

    weights: list[jax.Array]
    keys: jax.Array  # [S, 2]
    static_carry: list[jax.Array]  # [S, ...]
    initial_actions: jax.Array | None  # [S], with multistart


class HostCollector:
    """A `RolloutCollector` that cannot be traced. `collect` is `run_episodes` and then `write`, which can be.

    Args:
        spec: the episodes. Actions are sampled with the same keys as on a JAX environment.
        pool_size: S.
        records_steps: store the observations and samples.
    """

    def __init__(self, spec: RolloutSpec, pool_size: int, records_steps: bool) -> None:
        self.spec, self.policy, self._pool_size = spec, spec.policy, pool_size
        self.environment = cast(BoundHostEnvironment, spec.policy.environment)
        self._has_hook, self._step_shapes = spec.reward is not environment_reward, get_step_shapes(self.policy)
        self._records_steps = records_steps or self._has_hook
        self._hook_entries = self._find_hook_entries() if self._has_hook else []
        self._entries = [*self._hook_entries, *self.environment.tracked_entries]
        self._shares_initial_states = spec.layout.group_size > 1 or spec.key_offset > 0
        if self._shares_initial_states:
            self.environment.env.check_groups()
        self._jitted_seeds = jax.jit(self._derive_seeds, compiler_options=get_o0_options())
        self._jitted_init = jax.jit(self._init_slots)
        self._jitted_policy = jax.jit(
            compiler.optimize_function(self._select_actions), compiler_options=select_compiler_options(self.policy)
        )

    def collect[Sink: RolloutSink | None](
        self, weights: PolicyVariables, key: jax.Array, sink: Sink
    ) -> tuple[EpisodeStatistics, Sink]:
        check_not_traced(weights, key)
        return self.write(self.run_episodes(weights, key, self.spec.layout.global_episode_count), sink, weights)

    def run_episodes(self, weights: PolicyVariables, key: jax.Array, episode_count: int) -> HostTrajectories:
        with self.environment.env.acquire_pool(self._pool_size, self.environment.env_limit) as pool:
            return self.run_in_pool(pool, weights, key, episode_count)

    def run_in_pool(self, pool: Pool, weights: PolicyVariables, key: jax.Array, episode_count: int) -> HostTrajectories:
        trajectories, leaves = self.allocate_trajectories(episode_count), jax.device_put(jax.tree.leaves(weights))
        for offset in range(0, episode_count, self._pool_size):
            initial = self._reset_pool(pool, leaves, key, offset, min(self._pool_size, episode_count - offset))
            trajectories = self._run_sub_batch(pool, trajectories, offset, *initial)
        return trajectories

    def write[Sink: RolloutSink | None](
        self, trajectories: HostTrajectories, sink: Sink, weights: PolicyVariables
    ) -> tuple[EpisodeStatistics, Sink]:
        """The pure part of `collect`."""
        data: Any = trajectories  # NumPy arrays, or tracers
        env_rewards, (capacity, episode_count) = data.steps.rewards, data.done_types.shape
        if data.is_undefined is not None:
            env_rewards = jnp.where(data.is_undefined, jnp.nan, env_rewards)
        rewards = self._compute_hook_rewards(data, weights) if self._has_hook else env_rewards
        next_values = jax.tree.map(lambda values: jnp.broadcast_to(values, rewards.shape), data.bootstrap_values)
        done_types = jnp.asarray(data.done_types, jnp.int32)
        steps = StepChunk(env_rewards, rewards, done_types, data.env_steps, data.tracked, next_values)
        statistics = self.spec.make_empty_statistics(episode_count)
        statistics, _ = accumulate_chunk(statistics, jnp.ones(episode_count, bool), steps, self.environment.track)
        if sink is None:
            return statistics, sink
        chunk = RolloutChunk.from_batch(data.steps._replace(rewards=rewards), data.recurrent_states, statistics.lengths)
        num_chunks = capacity // self.spec.layout.chunk_length
        layout = dataclasses.replace(self.spec.layout, local_episode_count=episode_count, num_chunks=num_chunks)
        return statistics, sink.write(layout, chunk)

    def allocate_trajectories(self, episode_count: int, step_count: int = _INITIAL_CAPACITY) -> HostTrajectories:
        chunk_length, step = self.spec.layout.chunk_length, self._step_shapes
        capacity = round_up(min(step_count, self.environment.max_steps), chunk_length)

        def allocate(template: Any, is_needed: bool = True, length: int = capacity) -> Any:
            template = template if is_needed else None
            return jax.tree.map(lambda x: np.zeros((length, episode_count, *x.shape), x.dtype), template)

        recurrent_state = self.policy.carry.recurrent_state if self._records_steps else []
        return HostTrajectories(
            steps=allocate(step if self._records_steps else StepData([], None, step.rewards, None)),
            recurrent_states=allocate(recurrent_state, length=capacity // chunk_length),
            done_types=allocate(np.int8(0)),
            env_steps=allocate(np.int32(0), self.environment.action_repeat > 1),
            tracked=allocate(self.environment.tracked),
            log_probs=allocate(step.rewards, self._has_hook),
            info={entry.path: allocate(entry.template) for entry in self._hook_entries if entry.known_paths is None},
            is_undefined=allocate(np.False_, self.spec.is_evaluation),
            bootstrap_values=allocate(step.rewards, self.spec.bootstrap, length=1),
        )

    def grow_trajectories(self, trajectories: HostTrajectories, step_count: int) -> HostTrajectories:
        """`trajectories` with a capacity of at least `step_count` steps, or of the time limit."""
        capacity, episode_count = trajectories.done_types.shape
        if min(step_count, self.environment.max_steps) <= capacity:
            return trajectories
        grown = self.allocate_trajectories(episode_count, step_count)
        jax.tree.map(lambda new, old: np.copyto(new[: len(old)], old), grown, trajectories)
        return grown

    def _find_hook_entries(self) -> list[InfoEntry]:
        def call_reward_hook(info: Any, observation: Any, sample: Any, scalar: jax.Array, time: jax.Array) -> None:
            inputs = self.policy.prepare_inputs(self.policy.normalizer.make_empty_stats(), observation)
            call_hook("reward", self.spec.reward, RewardStep(observation, sample, scalar, time, scalar, info, *inputs))

        arguments = (self.environment.observation, self.policy.sample, np.float32(0), np.int32(0))
        return find_hook_entries(call_reward_hook, self.environment.info, *arguments)

    def _compute_hook_rewards(self, trajectories: HostTrajectories, weights: PolicyVariables) -> jax.Array:
        """Chunk by chunk, up to the end of the longest episode."""
        length, steps = self.spec.layout.chunk_length, trajectories.steps
        arrays = (steps.observations, steps.samples, trajectories.log_probs, steps.rewards, trajectories.info)

        def compute_reward(time: jax.Array, step: tuple) -> jax.Array:
            packed, sample, log_prob, reward, info = step
            unread = {path: jnp.zeros_like(leaf) for path, leaf in flatten_dict(self.environment.info).items()}
            observation = self.environment.unpack_observation(packed)
            inputs = self.policy.prepare_inputs(weights.observation_stats, observation)
            hook_step = RewardStep(observation, sample, log_prob, time, reward, unflatten_dict(unread | info), *inputs)
            return call_hook("reward", self.spec.reward, hook_step)

        def write_chunk(index: jax.Array, rewards: jax.Array) -> jax.Array:
            chunk = jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, index * length, length), arrays)
            chunk_rewards = jax.vmap(jax.vmap(compute_reward, (None, 0)))(index * length + arange_int32(length), chunk)
            return update_rows(rewards, chunk_rewards, index * length)

        chunk_count = count_iterations(jnp.argmax(trajectories.done_types != 0, 0).max().astype(jnp.int32) + 1, length)
        return jax.lax.fori_loop(jnp.int32(0), chunk_count, write_chunk, jnp.zeros_like(steps.rewards))

    def _reset_pool(
        self, pool: Pool, weights: list, key: jax.Array, offset: int, episode_count: int
    ) -> tuple[_RolloutConstants, list[jax.Array]]:
        """Start `episode_count` episodes from index `offset`. Also returns their initial recurrent state."""
        seeds, keys = self._jitted_seeds(key, np.int32(offset))
        reset_seeds, step_seeds = np.asarray(seeds)[:, :episode_count].tolist()
        # An episode that shares no initial state is not seeded again, so `env.reset(seed=...)` reproduces it.
        pool.reset(reset_seeds, step_seeds if self._shares_initial_states else None)
        if (group_size := self.spec.layout.group_size) > 1:
            _check_equal_observations(pool, np.flatnonzero((offset + np.arange(1, episode_count)) % group_size))
        if not self.policy.is_recurrent and not self.spec.multistart:
            return _RolloutConstants(weights, keys, [], None), []
        carry, actions = self._jitted_init(weights, key, np.int32(offset), [rows.copy() for rows in pool.observations])
        return _RolloutConstants(weights, keys, carry.static, actions), carry.recurrent_state

    def _run_sub_batch(
        self, pool: Pool, trajectories: HostTrajectories, offset: int, constants: _RolloutConstants, state: list
    ) -> HostTrajectories:
        """Fill in the episodes from index `offset`. Returns `trajectories`, or a larger copy if they overflowed."""

        def get_views(trajectories: HostTrajectories) -> tuple[HostTrajectories, list[np.ndarray]]:
            view = jax.tree.map(lambda rows: rows[:, offset : offset + self._pool_size], trajectories)
            return view, jax.tree.leaves((view.steps.samples, view.steps.values, view.log_probs, view.is_undefined))

        view, output_views = get_views(trajectories)
        count, chunk_length = view.done_types.shape[1], self.spec.layout.chunk_length
        active_slots = np.arange(count)
        device_time = jax.device_put(np.int32(0))  # incremented on the device, which saves a transfer per step
        for time in range(self.environment.max_steps + 1):
            if not len(active_slots) and view.bootstrap_values is None:
                break
            if time == len(view.done_types) and len(active_slots):
                trajectories = self.grow_trajectories(trajectories, _GROWTH_FACTOR * time)
                view, output_views = get_views(trajectories)
            observations = [rows.copy() for rows in pool.observations]  # JAX may alias a NumPy argument
            if time % chunk_length == 0 and len(active_slots):
                for rows, leaf in zip(view.recurrent_states, state, strict=False):
                    rows[time // chunk_length] = np.asarray(leaf)[:count]
            device_time, state, actions, outputs, values = self._jitted_policy(
                *constants, device_time, state, observations
            )
            if view.bootstrap_values is not None and time:
                was_truncated = view.done_types[time - 1] == TRUNCATED
                np.copyto(view.bootstrap_values[0], np.asarray(values)[:count], where=was_truncated)
            if not len(active_slots):
                break
            for observation_rows, leaf in zip(view.steps.observations, observations, strict=False):
                observation_rows[time] = leaf[:count].reshape(count, -1)
            for rows, leaf in zip(output_views, outputs, strict=True):
                rows[time] = np.asarray(leaf)[:count]
            active_slots = self._step_pool(pool, view, time, active_slots, [np.asarray(leaf) for leaf in actions])
        return trajectories

    def _step_pool(
        self, pool: Pool, view: HostTrajectories, time: int, slots: np.ndarray, actions: list[np.ndarray]
    ) -> np.ndarray:
        """Apply `actions` in `slots`, with their repeats. Returns the slots that are still active."""
        repeats = self.environment.action_repeat
        remaining_steps = self.environment.env_limit - time * repeats
        for _ in range(min(repeats, remaining_steps)):
            rewards, terminated, truncated, info = pool.step(slots, [rows[slots] for rows in actions], self._entries)
            view.steps.rewards[time][slots] += rewards
            if view.env_steps is not None:
                view.env_steps[time][slots] += 1
            if info:
                self._record_info(view, (time, slots), info)
            if np.count_nonzero(is_done := terminated | truncated):
                view.done_types[time][slots[is_done]] = np.where(terminated[is_done], TERMINATED, TRUNCATED)
                if not len(slots := slots[~is_done]):
                    break
        if remaining_steps <= repeats:
            view.done_types[time][slots] = TRUNCATED
            return slots[:0]
        return slots

    def _record_info(self, view: HostTrajectories, index: tuple[int, np.ndarray], columns: list[np.ndarray]) -> None:
        """Sum each entry over the repeats of an action, unless it is tracked as "last"."""
        for position, (entry, column) in enumerate(zip(self._entries, columns, strict=True)):
            if entry.known_paths is None:
                rows = view.info[entry.path] if position < len(self._hook_entries) else view.tracked[entry.name]
                rows[index] = column if self.environment.track.get(entry.name) == "last" else rows[index] + column

    def _derive_seeds(self, key: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The reset and step seeds `[2, S]`, of 31 bits so that every library accepts them, and the episodes' keys."""

        def derive_episode_seeds(episode: jax.Array) -> tuple[jax.Array, jax.Array]:
            reset_key, step_key = derive_episode_keys(key, episode, self.spec.layout.group_size, self.spec.key_offset)
            _, env_key = derive_step_keys(step_key, jnp.int32(0))
            words = jnp.stack([jax.random.key_data(reset_key)[0], jax.random.key_data(env_key)[0]])
            return words >> 1, jax.random.key_data(step_key)

        return jax.vmap(derive_episode_seeds, out_axes=(1, 0))(offset + arange_int32(self._pool_size))

    def _unflatten_inputs(self, weights: list, observations: list) -> tuple[PolicyVariables, Any]:
        structure = jax.tree.structure((self.policy.shapes, self.environment.observation))
        return jax.tree.unflatten(structure, weights + observations)

    def _init_slots(
        self, weight_leaves: list, key: jax.Array, offset: jax.Array, observation_leaves: list
    ) -> tuple[Carry, jax.Array | None]:
        weights, observations = self._unflatten_inputs(weight_leaves, observation_leaves)
        carry = jax.vmap(self.policy.init_carry, (None, 0))(weights, observations)
        indices = offset + arange_int32(self._pool_size)
        return carry, self.spec.select_initial_actions(weights, key, carry, observations, indices)

    def _select_actions(
        self,
        weight_leaves: list,
        keys: jax.Array,
        static_carry: list,
        initial_actions: jax.Array | None,
        time: jax.Array,
        recurrent_state: list,
        observation_leaves: list,
    ) -> tuple:
        """The next time and recurrent state, the actions' leaves, the leaves to record, and the bootstrap values."""
        weights, observations = self._unflatten_inputs(weight_leaves, observation_leaves)

        def select_action(carry: Carry, observation: Any, key: jax.Array, initial_action: jax.Array | None) -> tuple:
            state, distribution, value, _ = self.policy.apply_policy(weights, carry, observation)
            noise = distribution.noise(derive_step_keys(wrap_threefry_key(key), time)[0])
            forced = [] if initial_action is None else [(time == 0, initial_action)]
            sample = self.spec.select_sample(distribution, noise, forced)
            action = convert_action(distribution.to_action(sample), self.environment.action_space)
            outputs = (
                (sample, value) if self._records_steps else None,
                distribution.log_prob(sample) if self._has_hook else None,
                is_undefined(distribution, sample) if self.spec.is_evaluation else None,
            )
            return state, jax.tree.leaves(action), jax.tree.leaves(outputs), value if self.spec.bootstrap else None

        carry = Carry(static_carry, recurrent_state)
        return time + 1, *jax.vmap(select_action)(carry, observations, keys, initial_actions)


def check_not_traced(*arguments: Any) -> None:
    if is_tracing(arguments):
        reject_tracing()


def _check_equal_observations(pool: Pool, slots: np.ndarray) -> None:
    """Each of `slots` was reset with the same seed as the next slot."""
    if not all(np.array_equal(rows[slots], rows[slots + 1], equal_nan=True) for rows in pool.observations):
        raise ValueError(
            "Episodes that must share a start got one seed, but began with different observations. In the "
            "environment's reset, call super().reset(seed=seed) and draw only from self.np_random. Neither the "
            "environment nor a wrapper may keep anything, such as running statistics, from one episode to the next."
        )
