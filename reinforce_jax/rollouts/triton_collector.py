"""Whole episodes in one kernel: each lane runs one episode, with its state in registers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.compiler.triton.builder import UnsupportedProgramError
from reinforce_jax.compiler.triton.kernel import Kernel, LaneIndex
from reinforce_jax.compiler.triton.launch import LaunchConfig
from reinforce_jax.networks.policy import Carry, PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk, StepData, get_step_shapes
from reinforce_jax.rollouts.collector import RolloutSink
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics, accumulate_chunk
from reinforce_jax.rollouts.spec import EpisodeState, RolloutSpec, derive_step_keys
from reinforce_jax.rollouts.xla_collector import XlaCollector
from reinforce_jax.utils.indexing import divide_index, gather_rows, make_zeros, update_rows
from reinforce_jax.utils.prng import wrap_threefry_key


class RolloutBuffers(NamedTuple):
    """What the kernel writes. The episodes are on axis 1."""

    steps: StepData | None  # [T]
    recurrent_states: list[jax.Array]  # [num_chunks + 1], before each chunk's first step
    statistics: EpisodeStatistics  # [1]
    final_state: EpisodeState | None  # [1], without the environment's state, when bootstrapping


def select_rollout_config(episode_count: int) -> LaunchConfig:
    """Few episodes wait on each step's latency, so they are spread thinly over the multiprocessors."""
    return LaunchConfig(block_size=16 if episode_count <= 4096 else 64, warp_count=4)


@dataclasses.dataclass(frozen=True, eq=False)
class TritonCollector:
    """A `RolloutCollector` that writes the batch at once. Resets run on XLA, and so may be of any kind."""

    spec: RolloutSpec

    def collect[Sink: RolloutSink | None](
        self, weights: PolicyVariables, key: jax.Array, sink: Sink
    ) -> tuple[EpisodeStatistics, Sink]:
        spec, layout = self.spec, self.spec.layout
        kernel, run_episode, static = self.prepare_kernel(weights, key, layout.padded_step_count, sink is not None)
        try:
            buffers = kernel.run(run_episode, stop_gradient=True)[0]
        except UnsupportedProgramError:  # greedy actions and evaluations can need more than training does
            return XlaCollector(spec).collect(weights, key, sink)
        statistics, final = jax.tree.map(lambda rows: rows[0], (buffers.statistics, buffers.final_state))
        if spec.bootstrap:
            static = [leaf[: layout.local_episode_count // layout.shared_carry_group_size] for leaf in static]
            values = spec.compute_values(weights, static, final)
            statistics = statistics._replace(bootstrap_values=jnp.where(statistics.truncated, values, 0))
        statistics = statistics if spec.is_evaluation else statistics._replace(truncated=None)
        if sink is None:
            return statistics, sink
        states = [rows[:-1] for rows in buffers.recurrent_states]
        return statistics, sink.write(layout, RolloutChunk.from_batch(buffers.steps, states, statistics.lengths))

    def prepare_kernel(
        self, weights: PolicyVariables, key: jax.Array, row_count: int, records: bool = True
    ) -> tuple[Kernel, Callable, list[jax.Array]]:
        """The kernel for up to `row_count` steps, its function, and the static carry."""
        spec, layout, policy = self.spec, self.spec.layout, self.spec.policy
        batch = spec.reset_batch(weights, key)
        step_limits = jnp.where(batch.is_valid, row_count, 0).astype(jnp.int32)

        def make_statistics() -> EpisodeStatistics:
            return spec.make_empty_statistics(1)._replace(truncated=jnp.zeros(1, bool))

        def add_row_axis(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[None], tree)

        def run_episode(index: LaneIndex, buffers: RolloutBuffers, sums: Any) -> tuple[RolloutBuffers, Any]:
            key, initial_action, step_limit = gather_rows((batch.keys, batch.initial_actions, step_limits), index.lane)
            static = gather_rows(batch.static_carry, divide_index(index.lane, layout.shared_carry_group_size))

            def run_step(carry: tuple) -> tuple:
                time, _, state, statistics, buffers = carry
                output = spec.apply_policy(weights, Carry(static, state.recurrent_state), state.observation)
                policy_key, env_key = derive_step_keys(wrap_threefry_key(key), time)
                noise, env_key = output.distribution.noise(policy_key), jax.random.key_data(env_key)
                forced = [] if initial_action is None else [(time == 0, initial_action)]
                next_state, (step, chunk, _) = spec.step(output, time, state, noise, env_key, forced)
                chunk = spec.complete_chunk(add_row_axis(add_row_axis(chunk)), step.rewards[None, None], time[None])
                statistics, is_active = accumulate_chunk(statistics, jnp.ones(1, bool), chunk, policy.environment.track)
                if records:  # the last write to this row is that of the chunk's first step
                    row = divide_index(time + (layout.chunk_length - 1), layout.chunk_length)
                    buffers = buffers._replace(
                        steps=update_rows(buffers.steps, add_row_axis(step), time),
                        recurrent_states=update_rows(
                            buffers.recurrent_states, add_row_axis(state.recurrent_state), row
                        ),
                    )
                return time + 1, is_active[0] & (time + 1 < step_limit), next_state, statistics, buffers

            start = (jnp.int32(0), step_limit > 0, gather_rows(batch.states, index.lane), make_statistics(), buffers)
            *_, state, statistics, buffers = jax.lax.while_loop(lambda carry: carry[1], run_step, start)
            final_state = add_row_axis(state._replace(env_state=None)) if spec.bootstrap else None
            outputs = (buffers.statistics, buffers.final_state)
            statistics, final_state = update_rows(outputs, (statistics, final_state), jnp.int32(0))
            return buffers._replace(statistics=statistics, final_state=final_state), sums

        def make_buffers() -> RolloutBuffers:
            step, state = get_step_shapes(policy), policy.carry.recurrent_state
            return RolloutBuffers(
                make_zeros(step, row_count) if records else None,
                make_zeros(state, -(-row_count // layout.chunk_length) + 1) if records else [],
                make_statistics(),
                make_zeros(EpisodeState(state, step.observations, None), 1) if spec.bootstrap else None,
            )

        kernel = Kernel("rollout", layout.local_episode_count, select_rollout_config, jax.eval_shape(make_buffers))
        return kernel, run_episode, batch.static_carry
